"""A model as a list of steps, each with its state and its rate, from which streaming exports are written."""

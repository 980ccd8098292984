"""Linear layers of damped plane rotations, and deep stacks of them."""

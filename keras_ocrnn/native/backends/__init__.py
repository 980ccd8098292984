"""One `function.Backend` for each framework, and the ways by which their graphs call compiled code."""

"""Reading an optimizer state, and moving it from one optimizer to another."""

"""Reading a model from its loss, and carrying hyperparameters from a small model to a large one."""

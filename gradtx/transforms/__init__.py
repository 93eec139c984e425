"""The concepts that optimizers are made of, each a pair of its own."""

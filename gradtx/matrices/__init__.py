"""Parameters as matrices: which they are, what their axes mean, and their polar factors."""

"""Transformations that run another one in a special way."""

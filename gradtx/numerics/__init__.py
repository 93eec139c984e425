"""Arithmetic that is right at the ends of the float range, on any device."""

"""Pieces that treat a parameter as a matrix."""

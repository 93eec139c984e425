"""Updating each layer during the backward pass, so that the whole gradient never exists."""

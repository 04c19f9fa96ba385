"""Saving and loading an optimizer, and exporting its averaged model."""

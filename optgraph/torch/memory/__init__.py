"""Tensors as memory: their layouts, pages and addresses."""

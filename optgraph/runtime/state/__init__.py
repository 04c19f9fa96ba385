"""A program bound to parameters: its step, its settings, and its copies and checkpoints."""

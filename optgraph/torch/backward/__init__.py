"""Stepping each tensor during backward."""

"""Optimizers whose model is spread over several ranks."""

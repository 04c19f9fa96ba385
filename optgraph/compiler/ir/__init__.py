"""Primitives of the step graph, such as stochastic rounding and packing."""

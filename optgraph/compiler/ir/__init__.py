"""Symbols that trace arithmetic as ONNX, and primitives such as stochastic rounding."""

"""Fast forms of single operations, such as exp and stochastic rounding."""

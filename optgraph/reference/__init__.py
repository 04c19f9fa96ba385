"""The back end `reference`: float64 NumPy, which `verify` checks the others against."""

"""Run a step on real arrays, on each back end."""

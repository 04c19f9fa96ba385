"""Read a step graph's inputs and outputs, and cut the graph down to a sample."""

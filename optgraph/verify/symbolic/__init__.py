"""Turn a step graph into expressions, and prove two of them equal."""

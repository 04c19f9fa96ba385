"""One module for each benchmark. The harness finds them here."""

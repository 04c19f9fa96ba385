"""Running the compiled step on torch's tensors."""

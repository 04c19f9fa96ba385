"""Schedule kernels for a CPU, and link them."""

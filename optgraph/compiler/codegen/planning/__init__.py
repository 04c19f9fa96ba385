"""Read a step graph as a plan of kernels. Nothing here needs TVM."""

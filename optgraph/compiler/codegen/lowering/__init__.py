"""Write a kernel's work as TVM IR, in a form that the CPU and the GPU share."""

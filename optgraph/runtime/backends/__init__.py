"""What runs a step: kernels on a CPU or a GPU, or onnxruntime."""

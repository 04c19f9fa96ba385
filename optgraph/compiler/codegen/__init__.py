"""Lower a step graph to TVM IR and schedule it. Knows ONNX operators, and no optimizer."""

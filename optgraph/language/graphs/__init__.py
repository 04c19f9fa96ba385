"""Rules that come as ONNX graphs: running them on symbols and on arrays. This needs ONNX."""

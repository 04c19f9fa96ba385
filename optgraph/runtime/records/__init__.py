"""Records: state as one safetensors file, with checksums."""

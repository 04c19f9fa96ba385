"""The C runtime. `hatch_build.py` builds its Python front, and `optgraph embed` onnxruntime's."""

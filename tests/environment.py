"""Settings that libraries read when they are imported, so conftest.py imports this first."""

import os

# onnxruntime's telemetry thread would reach for the network, and hangs a forked child's exit.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The threads of torch and of NumPy's BLAS would spin after each small operation, on a core that
# another test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

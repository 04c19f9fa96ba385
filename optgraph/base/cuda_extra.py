"""The command that installs NVIDIA's packages, for errors that say that they are missing."""

import importlib.metadata
import runpy

#: What each of optgraph's extras for CUDA installs, as pyproject.toml lists it.
PACKAGES = {
    "cuda": ("cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<14"),
    "cuda12": ("cuda-bindings>=12.9.1,<13", "nvidia-cuda-nvrtc-cu12>=12.1,<13"),
}


def install_advice(extra: str | None = None) -> str:
    """Names an extra and its command. By default it is the one that suits the installed torch."""
    extra = extra or ("cuda12" if _cuda_of_torch().startswith(("11.", "12.")) else "cuda")
    # Double quotes work in every shell, on Windows too.
    packages = " ".join(f'"{package}"' for package in PACKAGES[extra])
    return f"optgraph's `{extra}` extra: pip install {packages}"


def _cuda_of_torch() -> str:
    """`torch.version.cuda`, without the seconds that importing torch takes, or else empty."""
    try:
        path = importlib.metadata.distribution("torch").locate_file("torch/version.py")
        return runpy.run_path(str(path)).get("cuda") or ""
    except (ImportError, OSError):
        return ""

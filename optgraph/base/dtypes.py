"""Element types, by the names that NumPy, TVM and manifests share."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

FLOATS: dict[str, np.dtype[Any]] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
}
# Only packed state has these.
PACKED: dict[str, np.dtype[Any]] = {x: np.dtype(x) for x in ("int8", "uint8", "int16", "int32")}
NUMPY = FLOATS | {x: np.dtype(x) for x in ("int64", "bool")} | PACKED
# A dtype's own `name` is computed in Python each time, which shows with thousands of tensors.
NAMES = {dtype: name for name, dtype in NUMPY.items()}
LIMITS = {name: ml_dtypes.finfo(dtype) for name, dtype in FLOATS.items()}
SAFETENSORS = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
}


def name_of(array: object) -> str:
    """The type of a NumPy array or a torch tensor, and "" for what has none."""
    return str(getattr(array, "dtype", "")).removeprefix("torch.")


def itemsize(dtype: str) -> int:
    return NUMPY[dtype].itemsize


def is_narrow(dtype: str) -> bool:
    """Whether a dtype is a 16-bit float."""
    return dtype in ("float16", "bfloat16")


def arithmetic_type(*dtypes: str) -> str:
    """The type in which values of these types are computed: float32 or wider."""
    return "float64" if "float64" in dtypes else "float32"

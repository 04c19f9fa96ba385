"""Read the data in a pickle without importing or running anything that it names."""

import collections
import pickle
import re
from collections.abc import Callable
from typing import Any, Self

import numpy as np


class Unread(dict[Any, Any]):
    """Stands for an object that only its own code could make. A mapping keeps its items."""

    name = ""
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> Self:
        return self

    def __setstate__(self, _: object) -> None:
        pass

    def extend(self, _: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"an object of {self.name}, which only running its code could load"


def _unread(name: str) -> type[Unread]:
    return type("Unread", (Unread,), {"name": name[:200]})


class _Dtype:
    """Stands for a NumPy dtype. NumPy's own would take an object dtype, and so pointers."""

    def __init__(self, code: Any, *_: object) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: Any) -> None:
        self.order = state[1]

    def numbers(self, data: Any) -> Any:
        """The array in these bytes, or None unless the dtype is one of plain numbers."""
        is_number = isinstance(self.code, str) and re.fullmatch(r"[biuf]\d+", self.code)
        if not is_number or not isinstance(data, bytes | bytearray):
            return None
        return np.frombuffer(data, np.dtype(self.code).newbyteorder(self.order))


def _scalar(dtype: Any, data: Any) -> Any:
    numbers = dtype.numbers(data) if isinstance(dtype, _Dtype) else None
    return _unread("numpy.generic")() if numbers is None else numbers[0]


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, *_: object) -> Any:
    numbers = dtype.numbers(data) if isinstance(dtype, _Dtype) else None
    return _unread("numpy.ndarray")() if numbers is None else numbers.reshape(shape, order=order)


class _Array(np.ndarray[Any, Any]):
    """An array that a pickle fills in place. One that is not of numbers stays empty."""

    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, is_fortran, data = state
        array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")
        if isinstance(array, np.ndarray):
            checked: Any = (1, array.shape, array.dtype, False, array.tobytes())
            super().__setstate__(checked)


def _fraction(top: Any, bottom: Any = 1) -> float:
    if isinstance(top, str) and "/" in top:  # as some versions of Python pickle one
        top, bottom = top.split("/")
    return int(top) / int(bottom)


_DATA: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
    "builtins.bytes": lambda: b"",
    "decimal.Decimal": float,
    "fractions.Fraction": _fraction,
    "numpy.dtype": _Dtype,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.multiarray._reconstruct": lambda *_: np.zeros(0).view(_Array),
    "numpy._core.numeric._frombuffer": _from_buffer,
}
# The names in Python 2, which torch's pickles use, and in NumPy 1.
_OLD_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}


class DataUnpickler(pickle.Unpickler):
    """Knows containers, numbers and NumPy's arrays of them. All else comes as an `Unread`."""

    # What stands for each function or class, by its full name.
    known = _DATA

    def find_class(self, module: str, name: str) -> Any:
        full = f"{_OLD_MODULES.get(module, module)}.{name}"
        make = self.known.get(full)
        if make is None:
            return _unread(full)
        # A new function, since a pickle can set attributes of whatever it is given.
        return lambda *arguments: make(*arguments)

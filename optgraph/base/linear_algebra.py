"""The decompositions that rules may call, in the host's own library: NumPy, CuPy or torch.

Each routine takes a stack of matrices. Libraries differ in the signs that they choose, and fail in
different ways on numbers that are not finite, so both are settled here. `language/graphs/
functions.py` says the same in standard ONNX.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

# An array of the library in use.
Stack: TypeAlias = Any


def qr(library: ModuleType, x: Stack) -> tuple[Stack]:
    """Q of the decomposition in which R's diagonal is not negative, in the shape of `x`.

    The columns beyond the number of rows are 0.
    """
    q, r = library.linalg.qr(_scaled(library, x)[0])
    q = library.where(library.diagonal(r, 0, -2, -1)[..., None, :] < 0, -q, q)
    if q.shape == x.shape:
        return (q,)
    padded = library.zeros_like(x)
    padded[..., : q.shape[-1]] = q
    return (padded,)


def eigh(library: ModuleType, x: Stack) -> tuple[Stack, Stack]:
    """The eigenvectors of the lower triangle of `x` as columns, and their rising values as a row.

    The largest entry of each vector is positive.
    """
    scaled, scale = _scaled(library, x)
    values, vectors = library.linalg.eigh(scaled)
    highest, lowest = (f(vectors, axis=-2, keepdims=True) for f in (library.amax, library.amin))
    return library.where(highest < -lowest, -vectors, vectors), scale * values[..., None, :]


def sort_columns(library: ModuleType, x: Stack, keys: Stack) -> tuple[Stack]:
    """The columns of `x`, in the falling order of a row of keys. A NaN counts as the lowest."""
    rising = library.where(library.isnan(keys), float("inf"), -keys)
    if library.__name__ == "torch":
        return (library.gather(x, -1, library.argsort(rising, stable=True).expand(x.shape)),)
    return (library.take_along_axis(x, library.argsort(rising, kind="stable"), -1),)


def _scaled(library: ModuleType, x: Stack) -> tuple[Stack, Stack]:
    """Each matrix divided by its largest entry, so that nothing overflows, and that entry.

    A matrix that is not finite becomes 0, whose decomposition is the identity.
    """
    largest = library.amax(abs(x), axis=(-2, -1), keepdims=True)
    is_usable = library.isfinite(largest) & (largest > 0)
    scale = library.where(is_usable, largest, 1)
    return library.where(is_usable, x / scale, 0), scale


class Signature(NamedTuple):
    """A routine, and for each input and result whether it is one row and not a whole matrix."""

    function: Callable[..., tuple[Stack, ...]]
    inputs: tuple[bool, ...]
    results: tuple[bool, ...]


ROUTINES = {
    "qr": Signature(qr, (False,), (False,)),
    "eigh": Signature(eigh, (False,), (False, True)),
    "sort_columns": Signature(sort_columns, (False, True), (False,)),
}

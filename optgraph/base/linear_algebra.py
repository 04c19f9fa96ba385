"""The decompositions that rules may call, in the host's own library: NumPy, CuPy or torch.

Each routine takes a stack of matrices. Libraries differ in the signs that they choose, and fail in
different ways on numbers that are not finite, so both are settled here. `language/graphs/
functions.py` says the same in standard ONNX.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

# An array of the library in use.
Stack: TypeAlias = Any
Stacks: TypeAlias = tuple[Stack, ...]
# From a routine's name, its inputs and its results, to the results that its caller gets.
Watcher: TypeAlias = Callable[[str, Stacks, Stacks], Stacks]
_Function: TypeAlias = Callable[..., Stacks]

_watcher = ContextVar[Watcher | None]("watcher", default=None)


class Signature(NamedTuple):
    """A routine, and for each input and result whether it is one row and not a whole matrix."""

    function: _Function
    inputs: tuple[bool, ...]
    results: tuple[bool, ...]


@contextlib.contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    """Pass this thread's calls of the routines through `watcher`, as `verify` must."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def reported(routine: str, inputs: Stacks, results: Stacks) -> Stacks:
    """The results of a call, after the watcher has seen them, if there is one."""
    watcher = _watcher.get()
    return watcher(routine, inputs, results) if watcher else results


def _watchable(function: _Function) -> _Function:
    @functools.wraps(function)
    def routine(library: ModuleType, *inputs: Stack) -> Stacks:
        return reported(function.__name__, inputs, function(library, *inputs))

    return routine


@_watchable
def qr(library: ModuleType, x: Stack) -> tuple[Stack]:
    """Q of the decomposition in which R's diagonal is not negative, in the shape of `x`.

    The columns beyond the number of rows are 0.
    """
    q, r = library.linalg.qr(_scaled(library, x)[0])
    q *= _signs(library, library.diagonal(r, 0, -2, -1)[..., None, :])
    if q.shape == x.shape:
        return (q,)
    padded = library.zeros_like(x)
    padded[..., : q.shape[-1]] = q
    return (padded,)


@_watchable
def eigh(library: ModuleType, x: Stack) -> tuple[Stack, Stack]:
    """The eigenvectors of the lower triangle of `x` as columns, and their rising values as a row.

    The largest entry of each vector is positive.
    """
    scaled, scale = _scaled(library, x)
    if library.__name__ == "cupy":
        # CuPy takes Jacobi's method for a stack, which is slow for all but tiny matrices.
        pairs = map(library.linalg.eigh, scaled)
        values, vectors = map(library.stack, zip(*pairs, strict=True))
    else:
        values, vectors = library.linalg.eigh(scaled)
    highest, lowest = (f(vectors, axis=-2, keepdims=True) for f in (library.amax, library.amin))
    vectors *= _signs(library, highest + lowest)
    return vectors, scale * values[..., None, :]


@_watchable
def sort_columns(library: ModuleType, x: Stack, keys: Stack) -> tuple[Stack]:
    """The columns of `x`, in the falling order of a row of keys. A NaN counts as the lowest."""
    rising = library.where(library.isnan(keys), float("inf"), -keys)
    if library.__name__ == "torch":
        return (library.gather(x, -1, library.argsort(rising, stable=True).expand(x.shape)),)
    return (library.take_along_axis(x, library.argsort(rising, kind="stable"), -1),)


def _signs(library: ModuleType, x: Stack) -> Stack:
    """-1 where `x` is negative, and 1 elsewhere."""
    ones = library.ones_like(x)
    return library.where(x < 0, -ones, ones)


def _scaled(library: ModuleType, x: Stack) -> tuple[Stack, Stack]:
    """Each matrix divided by its largest entry, so that nothing overflows, and that entry.

    A matrix that is not finite becomes 0, whose decomposition is the identity.
    """
    highest, lowest = (f(x, axis=(-2, -1), keepdims=True) for f in (library.amax, library.amin))
    largest = library.maximum(highest, -lowest)
    is_usable = library.isfinite(largest) & (largest > 0)
    scale = library.where(is_usable, largest, 1)
    scaled = library.where(is_usable, x, 0)
    scaled /= scale
    return scaled, scale


ROUTINES = {
    "qr": Signature(qr, (False,), (False,)),
    "eigh": Signature(eigh, (False,), (False, True)),
    "sort_columns": Signature(sort_columns, (False, True), (False,)),
}
# Those that a library may fail in.
DECOMPOSITIONS = ("qr", "eigh")

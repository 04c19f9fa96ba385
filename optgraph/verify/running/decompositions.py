"""Let two ways of taking a step share their decompositions, where there are many right ones.

A singular matrix leaves part of its basis arbitrary, and close eigenvalues or keys let rounding
choose. Two right steps may then differ in every digit. So one step runs first, and its calls are
recorded. The other then adopts each result that is also right for its own input, within the
tolerance of a product. In place of any other it keeps its own, and so the two come to differ.
"""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from optgraph.base.dtypes import LIMITS, Array
from optgraph.base.linear_algebra import Stacks, sort_columns, watched_by
from optgraph.verify.tolerances import tolerance

Result = TypeVar("Result")
_Matrices = tuple[Array, ...]

# A call's counterpart is sought among the few whose inputs are nearest in this many entries.
_MOST_CANDIDATES, _SAMPLED_ENTRIES = 4, 64


class _Call(NamedTuple):
    """One matrix's part in a call of a routine. The last input decides the result's order."""

    inputs: _Matrices
    results: _Matrices
    sample: Array


class Decompositions:
    """The calls of linear algebra that one step has made."""

    def __init__(self) -> None:
        self._calls = collections.defaultdict[tuple[str, tuple[int, ...]], list[_Call]](list)

    @property
    def routines(self) -> set[str]:
        return {routine for routine, _ in self._calls}

    def record(self, step: Callable[[], Result]) -> Result:
        """Take a step, and keep its calls."""
        with watched_by(self._keep):
            return step()

    def follow(self, step: Callable[[], Result]) -> Result:
        """Take a step that adopts the recorded results where they are right."""
        with watched_by(self._adopt):
            return step()

    def _keep(self, routine: str, inputs: Stacks, results: Stacks) -> Stacks:
        pairs = zip(_by_matrix(inputs), _by_matrix(results), strict=True)
        for own_inputs, own_results in pairs:
            deciding = own_inputs[-1]
            call = _Call(own_inputs, own_results, _sample(deciding, deciding.dtype.name))
            self._calls[routine, deciding.shape].append(call)
        return results

    def _adopt(self, routine: str, inputs: Stacks, results: Stacks) -> Stacks:
        found = [self._adopted(routine, own) for own in _by_matrix(inputs)]
        chosen = [x or own for x, own in zip(found, _by_matrix(results), strict=True)]
        return tuple(
            np.array([own[place] for own in chosen], result.dtype).reshape(result.shape)
            for place, result in enumerate(results)
        )

    @np.errstate(all="ignore")
    def _adopted(self, routine: str, inputs: _Matrices) -> _Matrices | None:
        """The results for one matrix that a recorded call gives, if any is right for it."""
        deciding, calls = inputs[-1], self._calls.get((routine, inputs[-1].shape), [])
        samples = {x: _sample(deciding, x) for x in ("float32", "float64")}

        def distance(call: _Call) -> float:
            return float(np.abs(call.sample - samples[call.inputs[-1].dtype.name]).max())

        for call in sorted(calls, key=distance)[:_MOST_CANDIDATES]:
            dtype = call.inputs[-1].dtype.name
            x, scale = _normalized(deciding, dtype)
            if routine == "sort_columns":
                with watched_by(None):
                    (ordered,) = sort_columns(np, x, call.inputs[-1])
                    results = sort_columns(np, inputs[0], call.inputs[-1])
                error = np.diff(ordered).max(initial=0)
            elif routine == "qr":
                results = call.results
                error = _qr_error(x, results[0].astype(np.float64))
            else:
                # A multiple of a matrix has the same vectors.
                vectors, values = (result.astype(np.float64) for result in call.results)
                values /= _normalized(call.inputs[0], dtype)[1]
                results, error = (vectors, scale * values), _eigh_error(x, vectors, values)
            if error <= tolerance(dtype, is_magnified=True):
                return results
        return None


def _qr_error(x: Array, q: Array) -> float:
    """How far `q` is from being the Q of `x`, with zeros beyond the number of rows."""
    count = min(x.shape)
    r = q[:, :count].T @ x
    return _largest(
        q[:, :count].T @ q[:, :count] - np.eye(count),
        q[:, count:],
        q[:, :count] @ np.triu(r) - x,
        np.minimum(np.diagonal(r), 0),
    )


def _eigh_error(x: Array, vectors: Array, values: Array) -> float:
    """How far these are from the vectors and the rising values of `x`."""
    return _largest(
        vectors.T @ vectors - np.eye(len(x)),
        np.tril(vectors * values @ vectors.T - x),
        np.minimum(np.diff(values), 0),
        np.minimum(vectors.max(0) + vectors.min(0), 0),
    )


def _largest(*errors: Array) -> float:
    """The largest size among these, which is NaN if any is."""
    return float(np.max([np.abs(error).max(initial=0) for error in errors]))


def _normalized(x: Array, dtype: str) -> tuple[Array, float]:
    """`x` in float64 and divided by its largest entry, and that entry.

    What is not finite counts as zeros. Underflow in `dtype` has an absolute error, so the divisor
    has a floor.
    """
    x = x.astype(np.float64) if np.isfinite(x).all() else np.zeros(x.shape)
    floor = float(LIMITS[dtype].smallest_normal) / tolerance(dtype, is_magnified=False)
    scale = float(np.abs(x).max(initial=floor))
    return x / scale, scale


def _sample(x: Array, dtype: str) -> Array:
    places = np.linspace(0, x.size - 1, _SAMPLED_ENTRIES).astype(np.intp)
    sample: Array = _normalized(x, dtype)[0].ravel()[places]
    return sample


def _by_matrix(stacks: Stacks) -> list[_Matrices]:
    """For each matrix of some stacks, a copy on the host of its part in each."""
    arrays = [np.array(_on_host(stack)) for stack in stacks]
    return list(zip(*(x.reshape(-1, *x.shape[-2:]) for x in arrays), strict=True))


def _on_host(stack: Any) -> Any:
    """An array of NumPy's, torch's or CuPy's as one of NumPy's."""
    if isinstance(stack, np.ndarray):
        return stack
    return stack.cpu().numpy() if hasattr(stack, "cpu") else stack.get()

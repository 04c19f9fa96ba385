"""How the reference reads and stores a state's tensors."""

import functools
from collections.abc import Mapping

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.compiler.ir.rounding import number_of, stream_of
from optgraph.format import codecs
from optgraph.format.contract import Count, Role, is_scales, tensor_name
from optgraph.format.spec import BLOCK, Parameter, Spec, Tensor
from optgraph.reference.stochastic import fractions, rounded

# With at least this eps, a subnormal moment is stored as 0. For Adam's m, its square is enough.
EPS_THAT_HIDES = {"float32": 2.0**-40, "float64": 2.0**-459}
# Under this eps, Adam's v is never rounded to 0 in 16 bits.
EPS_THAT_BOUNDS = 2.0**-60


class Values:
    """A state's tensors as float64 values, whatever their storage."""

    def __init__(self, spec: Spec, state: Mapping[str, Array]) -> None:
        self._state, self._storages = state, codecs.storages(spec)

    def read(self, slot: str, owner: Tensor) -> Array:
        codec, names = self._storages[tensor_name(slot, owner.name)]
        return codec.decode_array(*(self._state[name] for name in names)).astype(np.float64)

    def write(self, slot: str, owner: Tensor, value: Array, named: Array | None = None) -> None:
        """Store a value. With `named`, the elements outside that mask stay as they are stored."""
        codec, names = self._storages[tensor_name(slot, owner.name)]
        stochastic = functools.partial(self._round, slot, owner)
        old = self._state[names[0]]
        before = [old] if codec.reads_old else []
        parts = codec.encode_array(value, old.dtype.name, stochastic, *before)
        for name, part in zip(names, parts, strict=True):
            stored = self._state[name]
            if named is not None:
                part = np.where(named.ravel()[::BLOCK] if is_scales(name) else named, part, stored)
            stored[...] = part

    def _round(self, slot: str, parameter: Tensor, value: Array, grid: str) -> Array:
        """A slot's value, rounded stochastically with the bits that this step draws."""
        assert isinstance(parameter, Parameter), "a running state is never rounded so"
        step = self._state[Count.APPLIED] if parameter.grad_dtype else self._state[Count.EMA] + 1
        key = self._state[Role.HYPER.of("seed")], number_of(parameter.name), step
        rows = np.array([[stream_of(part, grid)] for part in parameter.parts(slot)])
        drawn = fractions(*key, rows, np.arange(parameter.size)).reshape(parameter.shape_of(slot))
        if grid == "float16":  # it overflows only where rounding to nearest does
            value = np.where(abs(value) < 65520, np.clip(value, -65504, 65504), value)
        return rounded(value, grid, drawn)


def flushed(holds: str, dtype: str, value: Array, eps: float) -> Array:
    """A moment as it is stored: 0 where it is subnormal and `eps` hides that.

    If `eps` is tiny, a square that is stored in fewer bits is instead raised above 0.
    """
    wide = np.array(value, dtypes.arithmetic_type(dtype))
    if eps >= EPS_THAT_HIDES[wide.dtype.name] ** (2 if holds == "mean" else 1):
        wide[np.abs(wide) < np.finfo(wide.dtype).smallest_normal] = 0
    if holds == "square" and eps < EPS_THAT_BOUNDS:
        np.maximum(wide, codecs.smallest_square(dtype), out=wide)
    return wide

"""Read and write values in any storage format, and so change their precision.

To store a float32 moment in 8 bits:

    old = StoredValue.found("m/w", {"m/w": Tensor("m/w", (4, 64), "float32")})
    new = StoredValue.planned("m/w", (4, 64), {"m/w": "int8", "slot/m.scales/w": "float32"})
    new.encode_into([codes, scales], old.widened([elements_of(moment)]))

The work goes a piece at a time, so no value is ever whole in float32. The blocks of an 8-bit value
follow memory. Where that is not row-major, the whole value passes through bfloat16.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format import codecs, contract
from optgraph.format.spec import BLOCK, Parameter, Tensor, scales_shape

# Gives a tensor's elements from a start to a stop, in row-major order.
Elements: TypeAlias = Callable[[int, int], Array]

_PIECE = 1024 * BLOCK
_STAGING_DTYPE = dtypes.NUMPY["bfloat16"]


def spans(size: int) -> Iterator[tuple[int, int]]:
    """The start and the stop of each piece of a tensor with this many elements."""
    return ((start, min(start + _PIECE, size)) for start in range(0, size, _PIECE))


def elements_of(array: Array) -> Elements:
    flat = _flat(np.asarray(array))
    return lambda start, stop: flat[start:stop]


def filled(target: Array, values: Elements) -> Array:
    """Write the values into an array on the host, and return that array."""
    flat = _flat(target)
    for start, stop in spans(target.size):
        flat[start:stop] = values(start, stop)
    return target


def types_of(parameter: Parameter) -> dict[str, str]:
    """The dtypes of a weight and of all its state, by their names in the graph."""
    types = {"param": parameter.dtype, **parameter.slots}
    return {contract.tensor_name(slot, parameter.name): dtype for slot, dtype in types.items()}


@dataclass(frozen=True)
class StoredValue:
    """The tensors that together hold one value, such as a moment's codes and their scales."""

    codec: codecs.Codec
    # The value's own tensor and then the codec's parts, under their names in the graph.
    tensors: tuple[Tensor, ...]
    # The axes from the slowest in the blocks to the fastest. Empty for row-major or no blocks.
    block_order: tuple[int, ...] = ()

    @staticmethod
    def found(
        name: str, among: Mapping[str, Tensor], block_order: Sequence[int] = ()
    ) -> "StoredValue":
        """The value whose own tensor is `name`. The tensors beside it show its codec."""
        codec, names = codecs.storage(name, among[name].dtype, among)
        is_row_major = list(block_order) == list(range(len(among[name].shape)))
        order = tuple(block_order) if codec.has_blocks and not is_row_major else ()
        return StoredValue(codec, tuple(among[part] for part in names), order)

    @staticmethod
    def planned(
        name: str, shape: tuple[int, ...], types: Mapping[str, str], block_order: Sequence[int] = ()
    ) -> "StoredValue":
        """A value of this shape in a state whose tensors have these dtypes, by their names."""
        names = codecs.storage(name, types[name], types).names
        tensors = {part: Tensor(part, _shape_of(part, shape), types[part]) for part in names}
        return StoredValue.found(name, tensors, block_order)

    @property
    def names(self) -> list[str]:
        return [tensor.name for tensor in self.tensors]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors[0].shape

    @property
    def is_consistent(self) -> bool:
        """Whether the parts' shapes and the order of the blocks fit the value's own tensor."""
        has_shapes = all(x.shape == _shape_of(x.name, self.shape) for x in self.tensors)
        return has_shapes and sorted(self.block_order) in ([], list(range(len(self.shape))))

    def decoded(self, parts: Sequence[Elements]) -> Elements:
        """The value as a step reads it. `parts` has the elements of each of `tensors`."""
        return self._read(self.codec.decode_array, parts)

    def widened(self, parts: Sequence[Elements]) -> Elements:
        """As `decoded`, for a change of precision: a master then still rounds to its weight."""
        return self._read(self.codec.widened, parts)

    @np.errstate(over="ignore", invalid="ignore")
    def encode_into(self, targets: Sequence[Array | None], values: Elements) -> None:
        """Round to nearest. Each of `tensors` has a target on any device, or None to skip it."""
        on_host = [x if x is None or isinstance(x, np.ndarray) else np.array(x) for x in targets]
        in_block_order = list(on_host)
        if self.block_order:
            staged = filled(np.empty(self.shape, _STAGING_DTYPE), values)
            values = elements_of(staged.transpose(self.block_order))
            if on_host[0] is not None:
                in_block_order[0] = on_host[0].transpose(self.block_order)
        flats = {place: _flat(x) for place, x in enumerate(in_block_order) if x is not None}
        for start, stop in spans(math.prod(self.shape)):
            pieces = self.codec.nearest(values(start, stop), self.tensors[0].dtype)
            for place, flat in flats.items():
                first = start // BLOCK if contract.is_scales(self.tensors[place].name) else start
                flat[first : first + len(pieces[place])] = pieces[place]
        for target, written in zip(targets, on_host, strict=True):
            if target is not None and target is not written:
                target[...] = written

    def _read(self, decode: Callable[..., Array], parts: Sequence[Elements]) -> Elements:
        if not self.codec.has_blocks:
            return lambda start, stop: decode(*(part(start, stop) for part in parts))
        codes, scales = parts
        if not self.block_order:
            return _decoded_blocks(decode, codes, scales)
        whole = codes(0, math.prod(self.shape)).reshape(self.shape)
        values = _decoded_blocks(decode, elements_of(whole.transpose(self.block_order)), scales)
        staged = np.empty(self.shape, _STAGING_DTYPE)
        filled(staged.transpose(self.block_order), values)
        return elements_of(staged)


def _decoded_blocks(decode: Callable[..., Array], codes: Elements, scales: Elements) -> Elements:
    def read(start: int, stop: int) -> Array:
        return decode(codes(start, stop), scales(start // BLOCK, math.ceil(stop / BLOCK)))

    return read


def _shape_of(name: str, value_shape: tuple[int, ...]) -> tuple[int, ...]:
    return scales_shape(value_shape) if contract.is_scales(name) else value_shape


def _flat(array: Array) -> "Array | np.flatiter[Array]":
    return array.reshape(-1) if array.flags.c_contiguous else array.flat

"""Read and write values in any storage format, a piece at a time, so that none is ever whole in
float32. Blocks follow memory, so where that is not row-major, a value passes through bfloat16.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.compiler.codecs.definition import Codec
from optgraph.format.spec import BLOCK

# Gives a tensor's elements from a start to a stop, in row-major order.
Elements: TypeAlias = Callable[[int, int], Array]

_PIECE = 1024 * BLOCK
_STAGED = dtypes.NUMPY["bfloat16"]


def spans(size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _PIECE, size)) for start in range(0, size, _PIECE))


def elements_of(array: Array) -> Elements:
    flat = _flat(np.asarray(array))
    return lambda start, stop: flat[start:stop]


def filled(target: Array, values: Elements) -> Array:
    flat = _flat(target)
    for start, stop in spans(target.size):
        flat[start:stop] = values(start, stop)
    return target


def decoding(
    decode: Callable[..., Array],
    codec: Codec,
    parts: Sequence[Elements],
    shape: tuple[int, ...],
    order: Sequence[int],
) -> Elements:
    """`decode` is one of the codec's methods, and `order` that of the axes in its blocks."""
    if not codec.has_blocks:
        return lambda start, stop: decode(*(part(start, stop) for part in parts))
    codes, scales = parts
    if not _is_row_major(order):
        codes = elements_of(codes(0, math.prod(shape)).reshape(shape).transpose(order))
        staged = np.empty(shape, _STAGED)
        filled(staged.transpose(order), decoding(decode, codec, [codes, scales], shape, ()))
        return elements_of(staged)
    return lambda start, stop: decode(codes(start, stop), scales(start // BLOCK, -(-stop // BLOCK)))


@np.errstate(over="ignore", invalid="ignore")
def encode_into(
    targets: Sequence[Array | None],
    codec: Codec,
    dtype: str,
    values: Elements,
    shape: tuple[int, ...],
    order: Sequence[int],
) -> None:
    """To nearest. `targets` are the codec's tensors, on any device, or None for one not wanted."""
    hosts = [x if x is None or isinstance(x, np.ndarray) else np.array(x) for x in targets]
    views = list(hosts)
    if codec.has_blocks and not _is_row_major(order):
        values = elements_of(filled(np.empty(shape, _STAGED), values).transpose(order))
        views[0] = None if views[0] is None else views[0].transpose(order)
    flats = {place: _flat(x) for place, x in enumerate(views) if x is not None}
    for start, stop in spans(math.prod(shape)):
        parts = codec.nearest(values(start, stop), dtype)
        for place, flat in flats.items():
            first = start // BLOCK if place and codec.has_blocks else start
            flat[first : first + len(parts[place])] = parts[place]
    for target, host in zip(targets, hosts, strict=True):
        if target is not None and target is not host:
            target[...] = host


def _flat(array: Array) -> "Array | np.flatiter[Array]":
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def _is_row_major(order: Sequence[int]) -> bool:
    return list(order) == sorted(order)

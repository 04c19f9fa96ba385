"""Numbers of 4 significant bits in one byte each, with a scale for each block of 64.

A scale holds two levels (see `bits.py`): the block's `top`, and the `second`, which is the largest
finite one below that. The codes count levels, and reach down from the second:

    base  = max(second - (LARGEST - 1), 0)
    code  = clamp(level - base, 0, LARGEST)
    level = top if code = LARGEST, else base + code

So one huge element, or any that are not finite, cost the others nothing. A signed code has its
number's sign, and 0 means 0. An unsigned 0 means the base, so a square is never stored too small.
"""

from optgraph.compiler.ir.bits import level_of, value_of, with_sign_of
from optgraph.format.codecs.blocks import TOP, infinite_level
from optgraph.format.codecs.eight_bit import DIGITS, LARGEST
from optgraph.format.spec import BLOCK
from optgraph.language.symbolic import (
    Symbol,
    apply,
    as_vector,
    clamp,
    concat,
    floor,
    gather,
    maximum,
    quotient,
    where,
)


def block_scales(digits: int, x: Symbol) -> Symbol:
    """The scale of each block of `x`, whose levels have this many digits."""
    levels = _in_blocks(level_of(x, digits))
    top = _largest(levels)
    second = _largest(where((levels < top) & (levels < infinite_level(digits)), levels, 0))
    return apply("Squeeze", top * TOP + second, x.constant([1], "int64")).astype("int32")


def block_codes(dtype: str, x: Symbol, scales: Symbol) -> Symbol:
    """The code of each element of `x`, as an int8 or a uint8."""
    _, base = _top_and_base(scales, x, dtype)
    code = clamp(level_of(x, DIGITS) - base, 0, LARGEST[dtype])
    return (with_sign_of(x, code) if dtype == "int8" else code).astype(dtype)


def block_values(codes: Symbol, scales: Symbol) -> Symbol:
    """The bfloat16 number that each code stands for."""
    top, base = _top_and_base(scales, codes, codes.dtype)
    code = abs(codes.astype("float64"))
    value = value_of(where(code >= LARGEST[codes.dtype], top, base + code), DIGITS)
    if codes.dtype == "int8":
        value = with_sign_of(codes, where(code > 0, value, 0))
    return value.astype("bfloat16")


def _top_and_base(scales: Symbol, x: Symbol, dtype: str) -> tuple[Symbol, Symbol]:
    top, second = top_and_second(scales, x)
    return top, maximum(second - (LARGEST[dtype] - 1), 0)


def top_and_second(scales: Symbol, x: Symbol) -> tuple[Symbol, Symbol]:
    """For each element of `x`, the two levels in the scale of its block."""
    count = _size(x)
    elements = apply("Range", count.constant(0), count, count.constant(1))
    blocks = _reshaped(quotient(elements, count.constant(BLOCK)), apply("Shape", x, dtype="int64"))
    scale = gather(scales.astype("float64"), blocks)
    top = floor(scale / TOP)
    return top, scale - top * TOP


def _in_blocks(x: Symbol) -> Symbol:
    """A row for each block, with zeros after the last element."""
    count = as_vector(_size(x))
    blocks = quotient(count + (BLOCK - 1), count.constant(BLOCK))
    padded = apply(
        "Pad", _reshaped(x, count), concat([count.constant([0]), blocks * BLOCK - count])
    )
    return _reshaped(padded, concat([blocks, count.constant([BLOCK])]))


def _largest(rows: Symbol) -> Symbol:
    return apply("ReduceMax", rows, rows.constant([1], "int64"))


def _size(x: Symbol) -> Symbol:
    """The number of elements. It casts first, since onnxruntime has no Size of a bfloat16."""
    return apply("Size", x.astype("float32"), dtype="int64")


def _reshaped(x: Symbol, shape: Symbol) -> Symbol:
    return apply("Reshape", x, shape, allowzero=1)

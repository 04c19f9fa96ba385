"""Stochastic rounding to fewer digits, as functions of standard ONNX operators.

    key = mix(mix(mix(seed) + tensor) + step)
    r   = the top 16 bits of scramble(key + STRIDE * element) xor mix(key + slot)
    y   = sign(x) * gap * floor(|x| / gap + r / 65536)

Words have 32 bits, and `gap` is the distance between the two neighbours of x. Each stage permutes
the words, so r is uniform and the mean of y is x. A tensor's slots share the scramble, which is
all the work for each element, and their own words make their draws independent.
"""

import math
import zlib
from typing import TYPE_CHECKING, NamedTuple

from optgraph.base import dtypes
from optgraph.format.contract import DOMAIN

if TYPE_CHECKING:
    import onnx


class Grid(NamedTuple):
    """The numbers that a value is rounded to, and the dtype that holds them."""

    # The binary digits after the point.
    digits: int
    least_exponent: int
    dtype: str


GRIDS = {
    "bfloat16": Grid(7, -126, "bfloat16"),
    "float16": Grid(10, -14, "float16"),
    "4_bits": Grid(3, -126, "bfloat16"),
    "16_bits": Grid(15, -126, "float32"),
    # For numbers under 256, where its gap is 1.
    "whole": Grid(7, 7, "float32"),
}
NAMES = {grid: f"stochastic_{grid}" for grid in GRIDS}
# The first opset with bitwise operators.
OPSET = 18
# Odd, and below 2^31 so that a product with a word fits the int64 that runtimes can multiply.
STRIDE = 0x61C88647
# Each round is: x ^= x >> shift; x *= factor.
MIX = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))
# One round, since it runs for each element. A second would remove the last correlation between
# elements, about 0.02 at a few large distances, which adds no bias.
SCRAMBLE = ((14, 0x735A2D97),)


def number_of(name: str) -> int:
    """The number that seeds a tensor's or a slot's draws.

    It is a hash of the name, so that the order of a manifest changes no bit.
    """
    return zlib.crc32(name.encode())


def stream_of(slot: str, grid: str) -> int:
    """The number of a slot's draws. A code is rounded after its value, and must not share them."""
    return number_of(f"{slot}.codes" if grid == "whole" else slot)


def _rounds(given: str, result: str, rounds: tuple[tuple[int, int], ...]) -> str:
    """ONNX text that computes the value `result` by hashing the value `given`."""
    calls = [f"Mod({given}, words)"]
    for shift, factor in rounds:
        x = f"{result}_{len(calls) - 1}"
        calls += [f"Div({x}, shift_{shift})", f"BitwiseXor({x}, {result}_{len(calls)})"]
        if factor > 1:
            calls.append(f"Mul({result}_{len(calls) - 1}, factor_{factor})")
            calls.append(f"Mod({result}_{len(calls) - 1}, words)")
    names = [*(f"{result}_{number}" for number in range(len(calls) - 1)), result]
    return "\n".join(map("{} = {}".format, names, calls))


def definition(grid: str) -> "onnx.FunctionProto":
    """The ONNX function that rounds stochastically to one of `GRIDS`."""
    import onnx

    digits, least_exponent, dtype = GRIDS[grid]
    whole = {"none": 0, "one": 1, "words": 2**32, "stride": STRIDE}
    whole |= {f"shift_{shift}": 2**shift for shift, _ in (*MIX, *SCRAMBLE)}
    whole |= {f"factor_{factor}": factor for _, factor in MIX if factor > 1}
    # The nudge keeps a power of two from falling short of its exponent.
    real = {"draws": 2**16, "two": 2, "ln2": math.log(2), "nudge": 1e-9, "digits": digits}
    real |= {"smallest": 2.0**least_exponent, "beyond": 2.0**128}
    constants = "\n".join(
        f"{name} = Constant<value = {kind} {{{number!r}}}>()"
        for kind, numbers in (("int64", whole), ("double", real))
        for name, number in numbers.items()
    )
    function: onnx.FunctionProto = onnx.parser.parse_function(f"""
        <domain: "{DOMAIN}", opset_import: ["": {OPSET}],
         doc_string: "To one of the two neighbours in {grid}, so that the mean is x">
        {NAMES[grid]} (x, seed, tensor, step, slot) => (y) {{
            {constants}
            {_rounds("seed", "run", MIX)}
            run_and_tensor = Add(run, tensor)
            {_rounds("run_and_tensor", "series", MIX)}
            series_and_step = Add(series, step)
            {_rounds("series_and_step", "key", MIX)}
            key_and_slot = Add(key, slot)
            {_rounds("key_and_slot", "mask", MIX)}

            count = Size(x)
            element = Range(none, count, one)
            element_word = Mod(element, words)
            offset = Mul(element_word, stride)
            counter = Add(key, offset)
            {_rounds("counter", "bits", SCRAMBLE)}
            own_bits = BitwiseXor(bits, mask)
            flat_draw = Div(own_bits, shift_16)
            shape = Shape(x)
            whole_draw = Reshape<allowzero = 1>(flat_draw, shape)
            draw = Cast<to = {onnx.TensorProto.DOUBLE}>(whole_draw)
            fraction = Div(draw, draws)

            wide = Cast<to = {onnx.TensorProto.DOUBLE}>(x)
            size = Abs(wide)
            not_subnormal = Max(size, smallest)
            normal = Min(not_subnormal, beyond)
            logarithm = Log(normal)
            logarithm2 = Div(logarithm, ln2)
            nudged = Add(logarithm2, nudge)
            exponent = Floor(nudged)
            last_place = Sub(exponent, digits)
            gap = Pow(two, last_place)
            gaps = Div(size, gap)
            raised = Add(gaps, fraction)
            whole_gaps = Floor(raised)
            rounded = Mul(whole_gaps, gap)
            sign = Sign(wide)
            signed = Mul(sign, rounded)
            single = Cast<to = {onnx.TensorProto.FLOAT}>(signed)
            y = Cast<to = {onnx.helper.np_dtype_to_tensor_dtype(dtypes.FLOATS[dtype])}>(single)
        }}
    """)
    return function

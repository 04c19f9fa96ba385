"""Conversions between dtypes. A 16-bit float is held as its bits, in a uint16."""

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.emitter import Emitter, Expr, Value, literal, machine_type


def cast(emitter: Emitter, value: Value, dtype: str) -> Value:
    """`value` in another dtype. A float is rounded to nearest."""
    lanes = value.lanes
    if value.dtype == dtype:
        return value
    if value.dtype == "bool":
        # TVM's analyser fails on a cast from a vector of booleans.
        kind = dtypes.arithmetic_type(dtype) if dtypes.is_narrow(dtype) else dtype
        one, zero = (literal(x, kind, lanes).expr for x in (1, 0))
        return cast(emitter, Value(tirx.Select(value.expr, one, zero), kind, lanes), dtype)
    if value.dtype == "bfloat16":
        bits = tirx.Cast(machine_type("uint32", lanes), value.expr)
        bits = tirx.LShift(bits, literal(16, "uint32", lanes).expr)
        wide = Value(tirx.reinterpret(machine_type("float32", lanes), bits), "float32", lanes)
        return cast(emitter, wide, dtype)
    if value.dtype == "float16":
        return cast(emitter, Value(emitter.math("widen_half", value.expr), "float32", lanes), dtype)
    if dtype == "float16":
        return Value(emitter.math("round_half", cast(emitter, value, "float32").expr), dtype, lanes)
    if dtype == "bfloat16":
        return _round_to_bfloat16(emitter, emitter.bind(cast(emitter, value, "float32")))
    widened = dtype == "float64" and value.dtype in dtypes.FLOATS
    return Value(tirx.Cast(machine_type(dtype, lanes), value.expr), dtype, lanes, widened)


def _round_to_bfloat16(emitter: Emitter, value: Value) -> Value:
    """Round a float32 to nearest, with ties to even.

    A NaN is handled apart, since the carry could turn it into infinity.
    """

    def word(number: int) -> Expr:
        return literal(number, "uint32", value.lanes).expr

    bits = emitter.let(tirx.reinterpret(machine_type("uint32", value.lanes), value.expr))
    odd = tirx.BitwiseAnd(tirx.RShift(bits, word(16)), word(1))
    raised = tirx.Add(bits, tirx.Add(odd, word(0x7FFF)))
    result = tirx.Select(tirx.isnan(value.expr), word(0x7FC00000), raised)
    return Value(emitter.high_halves(result, value.lanes), "bfloat16", value.lanes)

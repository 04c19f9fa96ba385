"""log, pow and sin of float32 numbers, as plain float64 arithmetic that fills a vector's lanes.

The C library's take one number at a time, and differ between machines. These are within 1 ulp, and
nearly always the nearest number.
"""

import math
import struct
from collections.abc import Sequence

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.emitter import Emitter, Expr, Value, literal, machine_type

# Adding this rounds a float64 to a whole number, which is left in the low bits.
ROUNDER = 1.5 * 2**52
# The bits of the float32 nearest to sqrt(1/2).
_ROOT_OF_A_HALF = struct.unpack("i", struct.pack("f", math.sqrt(0.5)))[0]
# They add up to pi. The first three are so short that a product with a count of turns is exact.
PI = [float.fromhex(x) for x in ("0x1.921fb54p1", "0x1.10b461p-29", "0x1.a62633p-57")]
PI.append(float.fromhex("0x1.45c06e0e68948p-85"))
_LARGEST_ANGLE = 2.0**24
QUIET_NAN = {"float32": 0x7FC << 20, "float64": 0x7FF8 << 48}
_LARGEST_FLOAT32 = float(dtypes.LIMITS["float32"].max)


def signed_power(emitter: Emitter, base: Value, y: Expr, size: Expr) -> Expr:
    """base^y with the special cases of C's `pow`, given `size`, which is exp(y log |base|)."""
    let, x, dtype, lanes = emitter.opaque, base.expr, base.dtype, base.lanes
    width = dtypes.LIMITS[dtype].bits
    words = machine_type(f"int{width}", lanes)
    zero, half, one, infinity = (literal(n, dtype, lanes).expr for n in (0, 0.5, 1, math.inf))
    no_bit, sign_bit, quiet_nan = (
        literal(n, f"int{width}", lanes).expr for n in (0, -(2 ** (width - 1)), QUIET_NAN[dtype])
    )
    # Their product would be 0 times infinity.
    is_unit = tirx.And(tirx.EQ(emitter.math("fabs", x), one), tirx.EQ(y, y))
    is_one = tirx.Or(tirx.Or(is_unit, tirx.EQ(x, one)), tirx.EQ(y, zero))
    size = let(tirx.Select(is_one, one, size))

    half_of_y = let(emitter.math("fence", tirx.Mul(y, half)))
    is_whole = tirx.EQ(emitter.math("floor", y), y)
    is_odd = tirx.And(is_whole, tirx.LT(emitter.math("floor", half_of_y), half_of_y))
    sign = tirx.BitwiseAnd(tirx.reinterpret(words, let(x)), sign_bit)
    signed = tirx.BitwiseOr(tirx.reinterpret(words, size), tirx.Select(is_odd, sign, no_bit))
    is_negative = tirx.And(tirx.LT(x, zero), tirx.LT(emitter.math("fabs", x), infinity))
    bits = tirx.Select(tirx.And(is_negative, tirx.Not(is_whole)), quiet_nan, signed)
    return tirx.reinterpret(machine_type(dtype, lanes), let(bits))


def sine_of_any_angle(emitter: Emitter, angle: Value, near: Expr) -> Expr:
    """The sine of a float64, given `near`, which is right unless the angle is huge.

    Such an angle would take hundreds of digits of pi, which the C library has.
    """
    result = emitter.register(machine_type("float64", angle.lanes), "sine")
    emitter.add(tirx.BufferStore(result, near, [0]))
    limit = literal(_LARGEST_ANGLE, "float64", angle.lanes).expr
    is_far = tirx.GT(emitter.math("fabs", angle.expr), limit)
    with emitter.when(emitter.any(is_far, angle.lanes)):
        exact = tirx.Select(is_far, emitter.opaque(emitter.math("sin", angle.expr)), near)
        emitter.add(tirx.BufferStore(result, exact, [0]))
    return tirx.BufferLoad(result, [0])


class Logarithms:
    """Emits these functions for vectors of `lanes` float32 numbers."""

    def __init__(self, emitter: Emitter, lanes: int) -> None:
        self._emitter, self._lanes, self._let = emitter, lanes, emitter.opaque

    def log(self, x: Expr) -> Expr:
        result = self._cast("float32", self._log_of_magnitude(x, terms=7))
        not_a_number = self._reinterpret("float32", self._int32(QUIET_NAN["float32"]))
        return tirx.Select(tirx.LT(x, self._float32(0)), not_a_number, result)

    def pow(self, x: Expr, y: Expr) -> Expr:
        """x to the power y, with the special cases of C's `pow`."""
        log = self._log_of_magnitude(x, terms=9)
        size = self._cast("float32", self._exp(self._times(self._cast("float64", y), log)))
        return signed_power(self._emitter, Value(x, "float32", self._lanes), y, self._let(size))

    def sin(self, given: Expr) -> Expr:
        let, number = self._let, self._float64
        x = rest = let(self._cast("float64", given))
        shifted, turns = self._rounded(self._times(x, number(1 / math.pi)))
        for part in PI:
            rest = let(tirx.Sub(rest, self._times(turns, number(part))))
        series = [(-1) ** (n // 2) / math.factorial(n) for n in range(1, 19, 2)]
        size = self._times(rest, self._polynomial(self._times(rest, rest), series))
        odd = tirx.BitwiseAnd(self._reinterpret("uint64", shifted), self._uint64(1))
        signed = tirx.BitwiseXor(
            self._reinterpret("uint64", size), tirx.LShift(odd, self._uint64(63))
        )
        near = let(self._reinterpret("float64", let(signed)))
        sine = sine_of_any_angle(self._emitter, Value(x, "float64", self._lanes), near)
        return self._cast("float32", sine)

    def _log_of_magnitude(self, x: Expr, terms: int) -> Expr:
        """log |x| in float64, with this many terms of the series.

        It writes |x| = 2^n m with m near 1, and then log m = 2 atanh((m - 1) / (m + 1)).
        """
        let, float32, int32, number = self._let, self._float32, self._int32, self._float64
        size = let(self._emitter.math("fabs", x))
        is_subnormal = tirx.LT(size, float32(2.0**-126))
        normal = let(tirx.Select(is_subnormal, self._times(size, float32(2.0**24)), size))
        above = let(tirx.Sub(self._reinterpret("int32", normal), int32(_ROOT_OF_A_HALF)))
        lifted = tirx.Select(is_subnormal, int32(24), int32(0))
        n = let(self._cast("float64", let(tirx.Sub(tirx.RShift(above, int32(23)), lifted))))
        fraction = tirx.Add(tirx.BitwiseAnd(above, int32(2**23 - 1)), int32(_ROOT_OF_A_HALF))
        m = let(self._cast("float64", self._reinterpret("float32", let(fraction))))
        s = let(tirx.Div(tirx.Sub(m, number(1)), tirx.Add(m, number(1))))
        series = self._polynomial(self._times(s, s), [2 / (2 * k + 1) for k in range(terms)])
        log = tirx.Add(self._times(n, number(math.log(2))), self._times(s, series))
        wide = let(self._cast("float64", size))
        log = let(tirx.Select(tirx.LE(wide, number(_LARGEST_FLOAT32)), log, wide))
        return let(tirx.Select(tirx.EQ(wide, number(0)), number(-math.inf), log))

    def _exp(self, x: Expr) -> Expr:
        """exp(x) in float64. It is accurate only where float32 gives neither 0 nor infinity."""
        let, number = self._let, self._float64
        x = let(tirx.Select(tirx.LT(x, number(-110)), number(-110), x))
        x = let(tirx.Select(tirx.GT(x, number(95)), number(95), x))
        shifted, n = self._rounded(self._times(x, number(1 / math.log(2))))
        rest = let(tirx.Sub(x, self._times(n, number(math.log(2)))))
        biased = let(tirx.Add(shifted, number(1023)))
        exponent = tirx.BitwiseAnd(self._reinterpret("uint64", biased), self._uint64(2047))
        scale = let(self._reinterpret("float64", let(tirx.LShift(exponent, self._uint64(52)))))
        return self._times(
            self._polynomial(rest, [1 / math.factorial(k) for k in range(11)]), scale
        )

    def _rounded(self, x: Expr) -> tuple[Expr, Expr]:
        """The nearest whole number, with `ROUNDER` added and without."""
        shifted = self._let(self._emitter.math("fence", tirx.Add(x, self._float64(ROUNDER))))
        return shifted, self._let(tirx.Sub(shifted, self._float64(ROUNDER)))

    def _polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        result = self._float64(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = tirx.Add(self._times(result, x), self._float64(coefficient))
        return result

    def _times(self, a: Expr, b: Expr) -> Expr:
        """A product that the compiler cannot fuse with a later addition."""
        return self._let(self._emitter.math("fence", tirx.Mul(a, b)))

    def _cast(self, dtype: str, x: Expr) -> Expr:
        return tirx.Cast(machine_type(dtype, self._lanes), x)

    def _reinterpret(self, dtype: str, x: Expr) -> Expr:
        return tirx.reinterpret(machine_type(dtype, self._lanes), self._let(x))

    def _float32(self, value: float) -> Expr:
        return literal(value, "float32", self._lanes).expr

    def _float64(self, value: float) -> Expr:
        return literal(value, "float64", self._lanes).expr

    def _int32(self, value: int) -> Expr:
        return literal(value, "int32", self._lanes).expr

    def _uint64(self, value: int) -> Expr:
        return literal(value, "uint64", self._lanes).expr

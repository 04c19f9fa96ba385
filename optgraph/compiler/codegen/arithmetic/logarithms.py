"""log, pow and sin, as plain float64 arithmetic that fills a vector's lanes.

The C library's take one number at a time, and differ between machines. In float32 these are within
1 ulp, and nearly always the nearest number. The sine in float64 is within 3 ulp.
"""

import math
import struct
from collections.abc import Sequence

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.emitter import Emitter, Expr, literal, machine_type

# Adding this rounds a float64 to a whole number, which is left in the low bits.
_ROUNDER = 1.5 * 2**52
# The bits of the float32 nearest to sqrt(1/2).
_ROOT_OF_A_HALF = struct.unpack("i", struct.pack("f", math.sqrt(0.5)))[0]
# They add up to pi. The first three are so short that a product with a count of turns is exact.
_PI = [float.fromhex(x) for x in ("0x1.921fb54p1", "0x1.10b461p-29", "0x1.a62633p-57")]
_PI.append(float.fromhex("0x1.45c06e0e68948p-85"))
_LARGEST_ANGLE = 2.0**24
_LARGEST_FLOAT32 = float(dtypes.LIMITS["float32"].max)


class Logarithms:
    """Emits these functions for vectors of `lanes` numbers. `log` and `pow` take float32."""

    def __init__(self, emitter: Emitter, lanes: int) -> None:
        self._emitter, self._lanes, self._let = emitter, lanes, emitter.opaque

    def log(self, x: Expr) -> Expr:
        result = self._cast("float32", self._log_of_magnitude(x, terms=7))
        return tirx.Select(tirx.LT(x, self._float32(0)), self._not_a_number(), result)

    def pow(self, x: Expr, y: Expr) -> Expr:
        """x to the power y, with the special cases of C's `pow`."""
        let, float32, math_of = self._let, self._float32, self._emitter.math
        log = self._log_of_magnitude(x, terms=9)
        size = let(self._cast("float32", self._exp(self._times(self._cast("float64", y), log))))
        # Their product would be 0 times infinity.
        is_unit = tirx.And(tirx.EQ(math_of("fabs", x), float32(1)), tirx.EQ(y, y))
        is_one = tirx.Or(tirx.Or(is_unit, tirx.EQ(x, float32(1))), tirx.EQ(y, float32(0)))
        size = let(tirx.Select(is_one, float32(1), size))

        half = self._times(y, float32(0.5))
        is_whole = tirx.EQ(math_of("floor", y), y)
        is_odd = tirx.And(is_whole, tirx.LT(math_of("floor", half), half))
        sign = tirx.BitwiseAnd(self._reinterpret("int32", x), self._int32(-(2**31)))
        signed = tirx.BitwiseOr(
            self._reinterpret("int32", size), tirx.Select(is_odd, sign, self._int32(0))
        )
        is_negative = tirx.And(tirx.LT(x, float32(0)), tirx.GE(x, float32(-_LARGEST_FLOAT32)))
        result = let(self._reinterpret("float32", let(signed)))
        return tirx.Select(tirx.And(is_negative, tirx.Not(is_whole)), self._not_a_number(), result)

    def sin(self, given: Expr, dtype: str) -> Expr:
        """The sine of a float32 or a float64, which `dtype` names."""
        emitter, let, number = self._emitter, self._let, self._float64
        x = rest = let(self._cast("float64", given))
        shifted, turns = self._rounded(self._times(x, number(1 / math.pi)))
        for part in _PI:
            rest = let(tirx.Sub(rest, self._times(turns, number(part))))
        orders = range(1, 19 if dtype == "float32" else 25, 2)
        series = [(-1) ** (n // 2) / math.factorial(n) for n in orders]
        size = self._times(rest, self._polynomial(self._times(rest, rest), series))
        odd = tirx.BitwiseAnd(self._reinterpret("uint64", shifted), self._uint64(1))
        signed = tirx.BitwiseXor(
            self._reinterpret("uint64", size), tirx.LShift(odd, self._uint64(63))
        )

        result = emitter.register(machine_type("float64", self._lanes), "sine")
        near = let(self._reinterpret("float64", let(signed)))
        emitter.add(tirx.BufferStore(result, near, [0]))
        # Beyond this it would take hundreds of digits of pi, which the C library has.
        is_far = tirx.GT(emitter.math("fabs", x), number(_LARGEST_ANGLE))
        with emitter.when(emitter.any(is_far, self._lanes)):
            exact = tirx.Select(is_far, let(emitter.math("sin", x)), near)
            emitter.add(tirx.BufferStore(result, exact, [0]))
        return self._cast(dtype, tirx.BufferLoad(result, [0]))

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
        """The nearest whole number, with `_ROUNDER` added and without."""
        shifted = self._let(self._emitter.math("fence", tirx.Add(x, self._float64(_ROUNDER))))
        return shifted, self._let(tirx.Sub(shifted, self._float64(_ROUNDER)))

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

    def _not_a_number(self) -> Expr:
        return self._reinterpret("float32", self._int32(0x7FC00000))

    def _float32(self, value: float) -> Expr:
        return literal(value, "float32", self._lanes).expr

    def _float64(self, value: float) -> Expr:
        return literal(value, "float64", self._lanes).expr

    def _int32(self, value: int) -> Expr:
        return literal(value, "int32", self._lanes).expr

    def _uint64(self, value: int) -> Expr:
        return literal(value, "uint64", self._lanes).expr

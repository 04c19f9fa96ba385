"""log, pow and sin, as plain float64 arithmetic that fills a vector's lanes.

The C library's take one number at a time, and differ between machines. In float32 these are within
1 ulp, and nearly always the nearest number. The sine in float64 is within 3 ulp.
"""

import math
import struct
from collections.abc import Sequence

from tvm import tirx

from optgraph.base import dtypes
from optgraph.compiler.codegen.lowering.emitter import Emitter, Expr, literal, machine_type

# Adding it leaves a whole number in the low bits.
_ROUNDER = 1.5 * 2**52
_ROOT_OF_A_HALF = struct.unpack("i", struct.pack("f", math.sqrt(0.5)))[0]
# They add up to pi. The first three are so short that a product with a count of turns is exact.
_PI = [float.fromhex(x) for x in ("0x1.921fb54p1", "0x1.10b461p-29", "0x1.a62633p-57")]
_PI.append(float.fromhex("0x1.45c06e0e68948p-85"))
_LARGEST_ANGLE = 2.0**24
_LARGEST_SINGLE = float(dtypes.LIMITS["float32"].max)


class Logarithms:
    def __init__(self, emitter: Emitter, lanes: int) -> None:
        self._emitter, self._lanes, self._let = emitter, lanes, emitter.opaque

    def log(self, x: Expr) -> Expr:
        result = self._as("float32", self._log_of_size(x, terms=7))
        return tirx.Select(tirx.LT(x, self._single(0)), self._not_a_number(), result)

    def pow(self, x: Expr, y: Expr) -> Expr:
        """With the special cases of C."""
        let, single, math_of = self._let, self._single, self._emitter.math
        log = self._log_of_size(x, terms=9)
        size = let(self._as("float32", self._exp(self._times(self._as("float64", y), log))))
        # Their product would be 0 times infinity.
        is_unit = tirx.And(tirx.EQ(math_of("fabs", x), single(1)), tirx.EQ(y, y))
        is_one = tirx.Or(tirx.Or(is_unit, tirx.EQ(x, single(1))), tirx.EQ(y, single(0)))
        size = let(tirx.Select(is_one, single(1), size))

        half = self._times(y, single(0.5))
        is_whole = tirx.EQ(math_of("floor", y), y)
        is_odd = tirx.And(is_whole, tirx.LT(math_of("floor", half), half))
        sign = tirx.BitwiseAnd(self._bits("int32", x), self._whole(-(2**31)))
        signed = tirx.BitwiseOr(
            self._bits("int32", size), tirx.Select(is_odd, sign, self._whole(0))
        )
        is_negative = tirx.And(tirx.LT(x, single(0)), tirx.GE(x, single(-_LARGEST_SINGLE)))
        result = let(self._bits("float32", let(signed)))
        return tirx.Select(tirx.And(is_negative, tirx.Not(is_whole)), self._not_a_number(), result)

    def sin(self, given: Expr, dtype: str) -> Expr:
        emitter, let, number = self._emitter, self._let, self._double
        x = rest = let(self._as("float64", given))
        shifted, turns = self._rounded(self._times(x, number(1 / math.pi)))
        for part in _PI:
            rest = let(tirx.Sub(rest, self._times(turns, number(part))))
        orders = range(1, 19 if dtype == "float32" else 25, 2)
        series = [(-1) ** (n // 2) / math.factorial(n) for n in orders]
        size = self._times(rest, self._polynomial(self._times(rest, rest), series))
        odd = tirx.BitwiseAnd(self._bits("uint64", shifted), self._word(1))
        signed = tirx.BitwiseXor(self._bits("uint64", size), tirx.LShift(odd, self._word(63)))

        result = emitter.register(machine_type("float64", self._lanes), "sine")
        emitter.add(tirx.BufferStore(result, near := let(self._bits("float64", let(signed))), [0]))
        # Beyond this it would take hundreds of digits of pi, which the C library has.
        is_far = tirx.GT(emitter.math("fabs", x), number(_LARGEST_ANGLE))
        with emitter.when(emitter.any(is_far, self._lanes)):
            exact = tirx.Select(is_far, let(emitter.math("sin", x)), near)
            emitter.add(tirx.BufferStore(result, exact, [0]))
        return self._as(dtype, tirx.BufferLoad(result, [0]))

    def _log_of_size(self, x: Expr, terms: int) -> Expr:
        """|x| = 2^n m with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
        let, single, whole, number = self._let, self._single, self._whole, self._double
        size = let(self._emitter.math("fabs", x))
        is_subnormal = tirx.LT(size, single(2.0**-126))
        normal = let(tirx.Select(is_subnormal, self._times(size, single(2.0**24)), size))
        above = let(tirx.Sub(self._bits("int32", normal), whole(_ROOT_OF_A_HALF)))
        lifted = tirx.Select(is_subnormal, whole(24), whole(0))
        n = let(self._as("float64", let(tirx.Sub(tirx.RShift(above, whole(23)), lifted))))
        fraction = tirx.Add(tirx.BitwiseAnd(above, whole(2**23 - 1)), whole(_ROOT_OF_A_HALF))
        m = let(self._as("float64", self._bits("float32", let(fraction))))
        s = let(tirx.Div(tirx.Sub(m, number(1)), tirx.Add(m, number(1))))
        series = self._polynomial(self._times(s, s), [2 / (2 * k + 1) for k in range(terms)])
        log = tirx.Add(self._times(n, number(math.log(2))), self._times(s, series))
        wide = let(self._as("float64", size))
        log = let(tirx.Select(tirx.LE(wide, number(_LARGEST_SINGLE)), log, wide))
        return let(tirx.Select(tirx.EQ(wide, number(0)), number(-math.inf), log))

    def _exp(self, x: Expr) -> Expr:
        """Only for results that float32 does not round to 0 or to infinity."""
        let, number = self._let, self._double
        x = let(tirx.Select(tirx.LT(x, number(-110)), number(-110), x))
        x = let(tirx.Select(tirx.GT(x, number(95)), number(95), x))
        shifted, n = self._rounded(self._times(x, number(1 / math.log(2))))
        rest = let(tirx.Sub(x, self._times(n, number(math.log(2)))))
        biased = let(tirx.Add(shifted, number(1023)))
        exponent = tirx.BitwiseAnd(self._bits("uint64", biased), self._word(2047))
        scale = let(self._bits("float64", let(tirx.LShift(exponent, self._word(52)))))
        return self._times(
            self._polynomial(rest, [1 / math.factorial(k) for k in range(11)]), scale
        )

    def _rounded(self, x: Expr) -> tuple[Expr, Expr]:
        """The nearest whole number, with `_ROUNDER` added and without."""
        shifted = self._let(self._emitter.math("fence", tirx.Add(x, self._double(_ROUNDER))))
        return shifted, self._let(tirx.Sub(shifted, self._double(_ROUNDER)))

    def _polynomial(self, x: Expr, coefficients: Sequence[float]) -> Expr:
        result = self._double(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = tirx.Add(self._times(result, x), self._double(coefficient))
        return result

    def _times(self, a: Expr, b: Expr) -> Expr:
        return self._let(self._emitter.math("fence", tirx.Mul(a, b)))

    def _as(self, dtype: str, x: Expr) -> Expr:
        return tirx.Cast(machine_type(dtype, self._lanes), x)

    def _bits(self, dtype: str, x: Expr) -> Expr:
        return tirx.reinterpret(machine_type(dtype, self._lanes), self._let(x))

    def _not_a_number(self) -> Expr:
        return self._bits("float32", self._whole(0x7FC00000))

    def _single(self, value: float) -> Expr:
        return literal(value, "float32", self._lanes).expr

    def _double(self, value: float) -> Expr:
        return literal(value, "float64", self._lanes).expr

    def _whole(self, value: int) -> Expr:
        return literal(value, "int32", self._lanes).expr

    def _word(self, value: int) -> Expr:
        return literal(value, "uint64", self._lanes).expr

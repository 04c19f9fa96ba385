"""exp, tanh and the sigmoid in float32, as plain arithmetic that fills a vector's lanes.

The C library's take one number at a time, and differ between machines. These are within 3 ulp.
"""

import math

from tvm import tirx

from optgraph.compiler.codegen.emitter import Emitter, Expr, literal, machine_type

# Adding this rounds a float32 to a whole number, which is left in the low bits.
_ROUNDER = 1.5 * 2**23
# The first digits of log(2), so few that a product with any exponent is exact.
_LN2_HIGH = 0.693359375


class Exponentials:
    """Emits these functions for vectors of `lanes` float32 numbers."""

    def __init__(self, emitter: Emitter, lanes: int) -> None:
        self._emitter, self._lanes = emitter, lanes

    def exp(self, x: Expr) -> Expr:
        n, rest = self._split(self._clamped(x, -104, 89))
        half = self._emitter.opaque(tirx.RShift(n, self._number(1, "int32")))
        # In two factors, so that each is normal and the result may be subnormal or infinite.
        first = self._times(tirx.Add(rest, self._number(1)), self._two_to(half))
        return self._times(first, self._two_to(tirx.Sub(n, half)))

    def sigmoid(self, x: Expr) -> Expr:
        one = self._number(1)
        return tirx.Div(one, tirx.Add(one, self.exp(self._times(x, self._number(-1)))))

    def tanh(self, x: Expr) -> Expr:
        x = self._clamped(x, -10, 10)
        n, rest = self._split(self._emitter.opaque(tirx.Add(x, x)))
        scale = self._two_to(n)
        # exp(2x) - 1, with no cancellation near 0.
        less_one = tirx.Add(self._times(scale, rest), tirx.Sub(scale, self._number(1)))
        less_one = self._emitter.opaque(less_one)
        return tirx.Div(less_one, tirx.Add(less_one, self._number(2)))

    def _split(self, x: Expr) -> tuple[Expr, Expr]:
        """A whole number n and a small r such that exp(x) = 2^n (1 + r)."""
        let, number, times = self._emitter.opaque, self._number, self._times
        shifted = let(
            self._emitter.math(
                "fence", tirx.Add(times(x, number(1 / math.log(2))), number(_ROUNDER))
            )
        )
        whole = let(tirx.Sub(shifted, number(_ROUNDER)))
        small = tirx.Sub(x, times(whole, number(_LN2_HIGH)))
        small = let(tirx.Sub(small, times(whole, number(math.log(2) - _LN2_HIGH))))
        series = number(1 / math.factorial(7))
        for order in range(6, 1, -1):
            series = tirx.Add(times(series, small), number(1 / math.factorial(order)))
        bits = tirx.reinterpret(machine_type("int32", self._lanes), shifted)
        n = let(
            tirx.Sub(tirx.BitwiseAnd(bits, number(0x7FFFFF, "int32")), number(1 << 22, "int32"))
        )
        return n, let(tirx.Add(small, times(times(series, small), small)))

    def _two_to(self, n: Expr) -> Expr:
        """2^n, built from its bits. It must be a normal number."""
        biased = tirx.Cast(
            machine_type("uint32", self._lanes), tirx.Add(n, self._number(127, "int32"))
        )
        bits = tirx.LShift(biased, self._number(23, "uint32"))
        return self._emitter.opaque(tirx.reinterpret(machine_type("float32", self._lanes), bits))

    def _clamped(self, x: Expr, low: float, high: float) -> Expr:
        x = self._emitter.opaque(tirx.Select(tirx.LT(x, self._number(low)), self._number(low), x))
        return self._emitter.opaque(
            tirx.Select(tirx.GT(x, self._number(high)), self._number(high), x)
        )

    def _times(self, a: Expr, b: Expr) -> Expr:
        """A product that the compiler cannot fuse with a later addition."""
        return self._emitter.let(self._emitter.math("fence", tirx.Mul(a, b)))

    def _number(self, value: float, dtype: str = "float32") -> Expr:
        return literal(value, dtype, self._lanes).expr

"""Float64 arithmetic in Python's operators, and the same with twice the digits.

A `Pair` is the unrounded sum of two float64 numbers. The second holds what rounding took from the
first, which a few more operations find (Dekker, 1971):

    third = Pair.of(one) / Pair.of(one * 3)    # high is 1/3 rounded, and low is 1.85e-17

No step uses a fused multiply-add, so every machine gives the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from tvm import tirx

from optgraph.compiler.codegen.emitter import Emitter, Expr, Value, literal, machine_type

# The bits of a float64 that hold its sign, its exponent and its first 26 digits.
_UPPER_HALF = -(2**27)


@dataclass(frozen=True)
class Real:
    """A float64 number or vector. Each operator emits one IEEE operation."""

    emitter: Emitter
    value: Value

    @property
    def expr(self) -> Expr:
        return self.value.expr

    def like(self, other: "Real | float") -> "Real":
        """A Python number as a `Real` with as many lanes as this."""
        if isinstance(other, Real):
            return other
        return Real(self.emitter, literal(other, "float64", self.value.lanes))

    def holding(self, expr: Expr) -> "Real":
        """Another float64 expression with as many lanes."""
        return Real(self.emitter, Value(self.emitter.opaque(expr), "float64", self.value.lanes))

    def bits(self) -> Expr:
        return tirx.reinterpret(machine_type("int64", self.value.lanes), self.expr)

    def from_bits(self, bits: Expr) -> "Real":
        return self.holding(tirx.reinterpret(self.expr.ty, self.emitter.let(bits)))

    def integer(self, number: int) -> Expr:
        """An int64 constant, for work on the bits."""
        return literal(number, "int64", self.value.lanes).expr

    def unless(self, condition: Expr, other: "Real | float") -> "Real":
        """This, but `other` in the lanes where the condition holds."""
        return self.holding(tirx.Select(condition, self.like(other).expr, self.expr))

    def __abs__(self) -> "Real":
        return self.holding(self.emitter.math("fabs", self.expr))

    def __lt__(self, other: float) -> Expr:
        return tirx.LT(self.expr, self.like(other).expr)

    def __gt__(self, other: float) -> Expr:
        return tirx.GT(self.expr, self.like(other).expr)

    def equals(self, other: float) -> Expr:
        return tirx.EQ(self.expr, self.like(other).expr)

    def __add__(self, other: "Real | float") -> "Real":
        return self._emit(tirx.Add, other)

    def __sub__(self, other: "Real | float") -> "Real":
        return self._emit(tirx.Sub, other)

    def __mul__(self, other: "Real | float") -> "Real":
        return self._emit(lambda a, b: self.emitter.math("fence", tirx.Mul(a, b)), other)

    def __truediv__(self, other: "Real | float") -> "Real":
        return self._emit(tirx.Div, other)

    def _emit(self, operation: Callable[[Expr, Expr], Expr], other: "Real | float") -> "Real":
        a, b = self.value, self.like(other).value
        result = Value(operation(a.expr, b.expr), "float64", a.lanes, size=1 + a.size + b.size)
        return Real(self.emitter, self.emitter.bind(result))


@dataclass(frozen=True)
class Pair:
    """The number `high + low`, where `low` is far smaller."""

    high: Real
    low: Real

    @staticmethod
    def of(x: Real) -> "Pair":
        return Pair(x, x.like(0))

    def rounded(self) -> Real:
        return self.high + self.low

    def __add__(self, other: "Pair | Real") -> "Pair":
        if isinstance(other, Real):
            total = exact_sum(self.high, other)
            return Pair(total.high, total.low + self.low)
        return Pair(self.high, self.low + other.low) + other.high

    def __mul__(self, other: "Pair | Real") -> "Pair":
        if isinstance(other, Real):
            product = exact_product(self.high, other)
            return Pair(product.high, product.low + self.low * other)
        product = self * other.high
        return Pair(product.high, product.low + self.high * other.low)

    def __truediv__(self, other: "Pair") -> "Pair":
        quotient = self.high / other.high
        back = other * quotient
        return Pair(quotient, (self.high - back.high + (self.low - back.low)) / other.high)

    def polynomial(self, coefficients: Sequence[Fraction], precise: int) -> "Pair":
        """The polynomial at this number. Only its first `precise` terms need twice the digits."""
        x = self.high
        tail = x * float(coefficients[-1])
        for coefficient in reversed(coefficients[precise:-1]):
            tail = (tail + float(coefficient)) * x
        result = self._constant(coefficients[precise - 1]) + tail
        for coefficient in reversed(coefficients[: precise - 1]):
            result = result * self + self._constant(coefficient)
        return result

    def _constant(self, number: Fraction) -> "Pair":
        high = float(number)
        return Pair(self.high.like(high), self.high.like(float(number - Fraction(high))))


def exact_sum(a: Real, b: Real) -> Pair:
    total = a + b
    part_of_b = total - a
    return Pair(total, (a - (total - part_of_b)) + (b - part_of_b))


def exact_product(a: Real, b: Real) -> Pair:
    """Each factor is cut in halves, whose products need no rounding but for the smallest."""
    (a_upper, a_lower), (b_upper, b_lower) = _halves(a), _halves(b)
    product = a * b
    error = a_upper * b_upper - product + a_lower * b_upper + a_upper * b_lower + a_lower * b_lower
    return Pair(product, error)


def _halves(x: Real) -> tuple[Real, Real]:
    upper = x.from_bits(tirx.BitwiseAnd(x.bits(), x.integer(_UPPER_HALF)))
    return upper, x - upper

"""exp, log, pow, sin, tanh and the sigmoid in float64, as plain arithmetic.

The last bits of a C library's differ between systems and even between CPUs, and the scalars of a
step would carry that into its state. These work with twice the digits and round once. So they are
within 1 ulp, nearly always the nearest number, and the same everywhere.
"""

import math
import struct
import sys
from collections.abc import Callable
from fractions import Fraction

from tvm import tirx

from optgraph.compiler.codegen.arithmetic import logarithms
from optgraph.compiler.codegen.arithmetic.logarithms import PI, QUIET_NAN, ROUNDER
from optgraph.compiler.codegen.arithmetic.pairs import Pair, Real, exact_sum
from optgraph.compiler.codegen.emitter import machine_type

# They add up to log(2). The first is so short that a product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42fefa38p-1"), float.fromhex("0x1.ef35793c7673p-45")
_ROOT_OF_A_HALF = struct.unpack("q", struct.pack("d", math.sqrt(0.5)))[0]
_DIGITS, _BIAS, _SIGN = 52, 1023, -(2**63)
# Beyond this, exp gives 0 or infinity.
_LARGEST_EXPONENT = 760
# Beyond this, tanh gives 1.
_FLAT = 20

_ATANH_SERIES = [Fraction(2, 2 * k + 1) for k in range(14)]
_EXPM1_SERIES = [Fraction(1, math.factorial(k + 1)) for k in range(15)]
_SINE_SERIES = [Fraction((-1) ** k, math.factorial(2 * k + 1)) for k in range(13)]


def _log(x: Real) -> Real:
    not_a_number = x.from_bits(x.integer(QUIET_NAN["float64"]))
    return _log_of_magnitude(x).rounded().unless(x < 0, not_a_number)


def _exp(x: Real) -> Real:
    return _exp_of_pair(Pair.of(x))


def _pow(x: Real, y: Real) -> Real:
    size = _exp_of_pair(_log_of_magnitude(x) * y)
    return x.holding(logarithms.signed_power(x.emitter, x.value, y.expr, size.expr))


def _sigmoid(x: Real) -> Real:
    return x.like(1) / (_exp(x * -1) + 1)


def _tanh(x: Real) -> Real:
    size = abs(x)
    n, rest = _split_exponential(Pair.of(size.unless(size > _FLAT, _FLAT) * 2))
    scale = _two_to(n)
    # exp(2x) - 1, with no cancellation near 0.
    less_one = Pair(rest.high * scale, rest.low * scale) + exact_sum(scale, x.like(-1))
    result = (less_one / (less_one + x.like(2))).rounded()
    sign = tirx.BitwiseAnd(x.bits(), x.integer(_SIGN))
    return x.from_bits(tirx.BitwiseOr(result.bits(), sign))


def _sin(x: Real) -> Real:
    shifted = x * (1 / math.pi) + ROUNDER
    turns = shifted - ROUNDER
    rest = Pair.of(x - turns * PI[0])
    for part in PI[1:]:
        rest += turns * -part
    rest = exact_sum(rest.high, rest.low)  # Near a multiple of pi, the high parts cancel.
    size = (rest * (rest * rest).polynomial(_SINE_SERIES, precise=3)).rounded()
    is_odd = tirx.EQ(tirx.BitwiseAnd(shifted.bits(), x.integer(1)), x.integer(1))
    near = size.unless(is_odd, size * -1).unless(x.equals(0), x)
    return x.holding(logarithms.sine_of_any_angle(x.emitter, x.value, near.expr))


def _log_of_magnitude(x: Real) -> Pair:
    """log |x|. It writes |x| = 2^n m with m near 1, and then log m = 2 atanh((m - 1) / (m + 1))."""
    size, integer = abs(x), x.integer
    is_subnormal = size < sys.float_info.min
    normal = size.unless(is_subnormal, size * 2.0**_DIGITS)
    above = x.emitter.opaque(tirx.Sub(normal.bits(), integer(_ROOT_OF_A_HALF)))
    exponent = tirx.Cast(machine_type("int32", x.value.lanes), tirx.RShift(above, integer(_DIGITS)))
    n = x.holding(tirx.Cast(x.expr.ty, x.emitter.opaque(exponent)))
    n = n.unless(is_subnormal, n - _DIGITS)
    fraction = tirx.BitwiseAnd(above, integer(2**_DIGITS - 1))
    m = x.from_bits(tirx.Add(fraction, integer(_ROOT_OF_A_HALF)))

    s = Pair.of(m - 1) / exact_sum(m, x.like(1))
    log = s * (s * s).polynomial(_ATANH_SERIES, precise=2) + Pair(n * _LN2_HIGH, n * _LN2_LOW)
    high = size.unless(size < math.inf, log.high).unless(size.equals(0), -math.inf)
    return Pair(high, log.low)


def _exp_of_pair(x: Pair) -> Real:
    high, limit = x.high, _LARGEST_EXPONENT
    clamped = high.unless(high > limit, limit).unless(high < -limit, -limit)
    n, rest = _split_exponential(Pair(clamped, x.low.unless(abs(high) > limit, 0)))
    half = n * 0.5 + ROUNDER - ROUNDER
    # In two factors, so that each is normal and the result may be subnormal or infinite.
    return (rest + n.like(1)).rounded() * _two_to(half) * _two_to(n - half)


def _split_exponential(x: Pair) -> tuple[Real, Pair]:
    """A whole number n and a small r such that exp(x) = 2^n (1 + r)."""
    n = x.high * (1 / _LN2_HIGH) + ROUNDER - ROUNDER
    small = exact_sum(x.high - n * _LN2_HIGH, x.low - n * _LN2_LOW)
    return n, small * small.polynomial(_EXPM1_SERIES, precise=2)


def _two_to(n: Real) -> Real:
    """2^n, built from its bits. It must be a normal number."""
    biased = tirx.BitwiseAnd((n + (ROUNDER + _BIAS)).bits(), n.integer(2 * _BIAS + 1))
    return n.from_bits(tirx.LShift(biased, n.integer(_DIGITS)))


#: By the names of ONNX's operators.
FUNCTIONS: dict[str, Callable[..., Real]] = {
    "Exp": _exp,
    "Log": _log,
    "Pow": _pow,
    "Sigmoid": _sigmoid,
    "Sin": _sin,
    "Tanh": _tanh,
}

"""Conversions between float32 and the bits of a float16, for an x86-64 that has no F16C.

LLVM would call a function for each element. TVM defines those functions in every object file, each
time for that object's CPU, so a program with kernels for several CPUs could get one that it cannot
run. These need no call, and work on whole vectors.
"""

from tvm import tirx

from optgraph.compiler.codegen.emitter import Emitter, Expr, literal, machine_type

# A float32 has 13 more bits of mantissa, and its exponent's bias is greater by 112.
_EXTRA_BITS, _EXTRA_BIAS = 13, 112 << 23
_SIGN, _MAGNITUDE, _INFINITY, _QUIET_NAN, _LEAST_NORMAL = 0x8000, 0x7FFF, 0x7C00, 0x7E00, 0x0400
# As the bits of a float32: infinity, 65536, float16's least normal number, and one half.
_WIDE_INFINITY, _WIDE_TOO_LARGE, _WIDE_LEAST_NORMAL = 0x7F800000, 0x47800000, 0x38800000
_WIDE_HALF = 0x3F000000


class SoftFloat16:
    """Emits the conversions for vectors of one length."""

    def __init__(self, emitter: Emitter, lanes: int) -> None:
        self._emitter, self._lanes = emitter, lanes
        self._words, self._floats = machine_type("uint32", lanes), machine_type("float32", lanes)

    def widen(self, half: Expr) -> Expr:
        word = self._word
        bits = self._emitter.opaque(tirx.Cast(self._words, half))
        size = self._emitter.opaque(tirx.BitwiseAnd(bits, word(_MAGNITUDE)))
        # Infinity and NaN have the largest exponent in both types.
        bias = tirx.Select(tirx.LT(size, word(_INFINITY)), word(_EXTRA_BIAS), word(2 * _EXTRA_BIAS))
        normal = tirx.Add(tirx.LShift(size, word(_EXTRA_BITS)), bias)
        subnormal = tirx.Mul(tirx.Cast(self._floats, size), self._float(2.0**-24))
        is_subnormal = tirx.LT(size, word(_LEAST_NORMAL))
        wide = tirx.Select(is_subnormal, tirx.reinterpret(self._words, subnormal), normal)
        sign = tirx.LShift(tirx.BitwiseAnd(bits, word(_SIGN)), word(16))
        return tirx.reinterpret(self._floats, self._emitter.opaque(tirx.BitwiseOr(wide, sign)))

    def round(self, x: Expr) -> Expr:
        """Round to nearest, ties to even."""
        word, opaque = self._word, self._emitter.opaque
        bits = opaque(tirx.reinterpret(self._words, x))
        size = opaque(tirx.BitwiseAnd(bits, word(0x7FFFFFFF)))
        kept = tirx.RShift(size, word(_EXTRA_BITS))

        rebiased = tirx.Sub(tirx.Max(size, word(_WIDE_LEAST_NORMAL)), word(_EXTRA_BIAS))
        almost_half_a_place = tirx.Add(tirx.BitwiseAnd(kept, word(1)), word(0xFFF))
        normal = tirx.RShift(tirx.Add(rebiased, almost_half_a_place), word(_EXTRA_BITS))
        # The last place of one half is float16's least number, so adding that does the rounding.
        shifted = tirx.Add(tirx.reinterpret(self._floats, size), self._float(0.5))
        subnormal = tirx.BitwiseXor(tirx.reinterpret(self._words, shifted), word(_WIDE_HALF))
        nan = tirx.BitwiseOr(tirx.BitwiseAnd(kept, word(0x1FF)), word(_QUIET_NAN))

        half = tirx.Select(tirx.LT(size, word(_WIDE_LEAST_NORMAL)), subnormal, normal)
        half = tirx.Select(tirx.LT(size, word(_WIDE_TOO_LARGE)), half, word(_INFINITY))
        half = tirx.Select(tirx.GT(size, word(_WIDE_INFINITY)), nan, half)
        sign = tirx.BitwiseAnd(tirx.RShift(bits, word(16)), word(_SIGN))
        return tirx.Cast(machine_type("uint16", self._lanes), opaque(tirx.BitwiseOr(half, sign)))

    def _word(self, number: int) -> Expr:
        return literal(number, "uint32", self._lanes).expr

    def _float(self, number: float) -> Expr:
        return literal(number, "float32", self._lanes).expr

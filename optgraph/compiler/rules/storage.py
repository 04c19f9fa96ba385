"""Which value a step stores: the old one if it is idle, and 0 for a subnormal moment."""

import math

from optgraph.base import dtypes
from optgraph.compiler.codecs import in_symbols
from optgraph.format.codecs.definition import Codec
from optgraph.language.symbolic import Operand, Symbol, clamp, where

# About 1e-18. At the usual betas, a gradient whose v is too small for bfloat16 is below this.
_BOUNDS_THE_UPDATE = 2.0**-60
# The largest float16, and the size from which rounding to nearest overflows.
_LARGEST, _OVERFLOW = 65504, 65520


def read_parameter(codec: Codec, dtype: str, **stored: Symbol) -> dict[str, Symbol]:
    """A weight in `dtype`, from the tensors that store it."""
    return {"p": in_symbols(codec).decode(*stored.values()).astype(dtype)}


def write_parameter(
    codec: Codec, *, active: Symbol, p: Symbol, new: Symbol, **stored: Symbol
) -> dict[str, Symbol]:
    """Store `new` by an exact codec, if `active`. Also gives the `value` from here on."""
    # Choices are made in the wider type, because onnxruntime has no bfloat16 Where.
    wide = {key: x.astype(dtypes.arithmetic_type(x.dtype)) for key, x in stored.items()}
    new = new.astype(wide["param"].dtype)
    encoded = in_symbols(codec).encode(new, stored["param"].dtype, Symbol.astype)
    parts = zip(stored, encoded, strict=True)
    kept = {key: where(active, x, wide[key]).astype(stored[key].dtype) for key, x in parts}
    value = where(active, new, p.astype(new.dtype)) if codec.parts else kept["param"]
    return kept | {"value": value.astype(new.dtype)}


def write_part(*, active: Symbol, new: Symbol, old: Symbol) -> dict[str, Symbol]:
    """One stored tensor of a codec: `new` if the tensor steps, and else `old`.

    An idle step must keep the old one, since encoding what was decoded need not give the same
    parts.
    """
    wide = "int32" if old.dtype in dtypes.PACKED else dtypes.arithmetic_type(old.dtype)
    return {"part": where(active, new.astype(wide), old.astype(wide)).astype(old.dtype)}


def within_float16(*, active: Symbol, x: Symbol) -> dict[str, Symbol]:
    """`x`, clamped to float16's range wherever rounding to nearest would not overflow.

    Stochastic rounding could otherwise make a mask of -65504 infinite, which no later step undoes.
    bfloat16 needs nothing like it: at the end of its range, float32 loses the update.
    """
    limited = where(abs(x) < _OVERFLOW, clamp(x, -_LARGEST, _LARGEST), x)
    # An idle tensor's value is a float16 already. This choice lets the code generator see that.
    return {"y": where(active, limited, x)}


def write_unflushed(*, active: Symbol, new: Symbol, old: Symbol) -> dict[str, Symbol]:
    """Store a moment as it is, for a rule that may magnify a subnormal one."""
    return {"moment": where(active, new.astype(old.dtype), old)}


def write_moment(
    *, active: Symbol, new: Symbol, old: Symbol, eps: Symbol | None = None
) -> dict[str, Symbol]:
    """Store a moment, with 0 for a subnormal number, which would slow later steps on many CPUs.

    It stays where `eps` is too small to hide its root, since a rule may divide by that.
    """
    new = new.astype(old.dtype)
    least = _least(old.dtype, eps, _hides_a_root(old.dtype))
    return {"moment": where(active, where(abs(new) < least, 0, new), old)}


def write_mean(
    *, active: Symbol, new: Symbol, old: Symbol, eps: Symbol | None = None
) -> dict[str, Symbol]:
    """Store a mean such as Adam's m, with 0 for a subnormal number.

    No root is taken of it, so a far smaller `eps` hides a subnormal one.
    """
    new = new.astype(old.dtype)
    least = _least(old.dtype, eps, _hides_a_root(old.dtype) ** 2)
    return {"moment": where(active, where(abs(new) < least, 0, new), old)}


def write_square(
    smallest: float, *, active: Symbol, new: Symbol, old: Symbol, eps: Symbol | None = None
) -> dict[str, Symbol]:
    """Store a square such as Adam's v, whose storage holds nothing under `smallest`."""
    new = new.astype(old.dtype)
    least = _least(old.dtype, eps, _hides_a_root(old.dtype))
    instead: Operand = 0
    if smallest and eps is not None:
        # Rounded to 0, v would leave m to be divided by eps alone.
        instead = where(eps < _BOUNDS_THE_UPDATE, smallest, 0)
        least = instead + least
    return {"moment": where(active, where(new < least, instead, new), old)}


def _hides_a_root(dtype: str) -> float:
    """The eps in whose last place the root of a subnormal number is lost: 9e-13 in float32."""
    limits = dtypes.LIMITS[dtype]
    return math.sqrt(limits.smallest_normal) / float(limits.eps)


def _least(dtype: str, eps: Symbol | None, enough: float) -> Operand:
    """The smallest size that is kept. It is a scalar, so the choice costs an element nothing."""
    normal = float(dtypes.LIMITS[dtype].smallest_normal)
    return normal if eps is None else where(eps >= enough, normal, 0)

"""The types in which a parameter's state is stored, and settings that those types cannot carry."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes

from optgraph import optimizers
from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, warn
from optgraph.format import codecs
from optgraph.format.contract import CUSTOM_SLOT
from optgraph.format.matrices import ELEMENT
from optgraph.format.spec import Group, Parameter, Rule, Spec, Tensor
from optgraph.language.declarations import Slot
from optgraph.manifest import schema
from optgraph.manifest.averages import ResolvedEma
from optgraph.manifest.document import Document, Location

_FLOAT32, _FLOAT16 = (ml_dtypes.finfo(dtypes.FLOATS[name]) for name in ("float32", "float16"))
# In float32, a change below this share of a value can be lost before any rounding to 16 bits.
_LOST = float(_FLOAT32.eps) / 2
# An average that may stop this far from its target is worse than one step of bfloat16.
_TOLERABLE_LAG = 2**-8


def precision_of(manifest: schema.Manifest, group: str) -> schema.Precision:
    """The precision of a group: the manifest's, with what the group overrides."""
    own: dict[str, Any] = {}
    for index, entry in enumerate(manifest.groups or ()):
        if entry.precision and (entry.name or f"group{index}") == group:
            own = entry.precision.given()
    return schema.Precision(**(manifest.precision or schema.Precision()).given() | own)


def with_state(
    tensor: Tensor,
    index: int,
    group: Group,
    precision: schema.Precision,
    averages: Sequence[ResolvedEma],
) -> Parameter:
    """The tensor as a parameter of the group with this index, with the dtype of each slot."""
    ema = {x.ema.slot: _stored_dtype(tensor, x.dtype or precision.ema) for x in averages}
    rule = group.rule
    if rule is None:
        return Parameter(tensor.name, tensor.shape, tensor.dtype, index, None, ema)

    optimizer = optimizers.of_rule(rule)
    try:
        matrices = optimizer.matrices(rule, tensor.shape)
    except ValueError as error:
        raise OptgraphError(f"split_rows does not fit {tensor.name!r}: {error}") from None
    allows_narrow_products = _has_narrow_products(rule, precision, group.name)
    grad_dtype = tensor.dtype if precision.grads == "same" else precision.grads
    slots = _master_slots(tensor, precision)
    buffer_rows = dict(zip(rule.slots, rule.rows, strict=False))
    rows: dict[str, int] = {}
    for key, slot in optimizer.slots_for(rule, tensor.shape).items():
        stored = _moment_slots(tensor, key, slot, precision.moments, group.name)
        slots |= stored
        if buffer_rows.get(key):
            rows |= dict.fromkeys(stored, buffer_rows[key])
    parameter = Parameter(
        tensor.name, tensor.shape, tensor.dtype, index, grad_dtype, slots | ema, rows, matrices
    )
    if allows_narrow_products and matrices and parameter.arithmetic_type(rule) == "float32":
        return replace(parameter, narrow_products=True)
    return parameter


def _stored_dtype(tensor: Tensor, wanted: str) -> str:
    """`wanted`, except that a float64 tensor's state is not stored as float32."""
    return wanted if dtypes.is_narrow(wanted) else dtypes.arithmetic_type(tensor.dtype, wanted)


def _master_slots(tensor: Tensor, precision: schema.Precision) -> dict[str, str]:
    """The slots that hold the further digits of a 16-bit weight, with their dtypes."""
    if not (precision.master and dtypes.is_narrow(tensor.dtype)):
        return {}
    codec = codecs.CODECS.get(str(precision.master), codecs.MASTER)
    if codec.dtype not in (None, tensor.dtype):
        found = f"{tensor.name!r} is {tensor.dtype}"
        raise OptgraphError(f"`master: {codec.name}` is for {codec.dtype}, and {found}")
    return dict(codec.beside("param"))


def _moment_slots(tensor: Tensor, key: str, slot: Slot, moments: str, group: str) -> dict[str, str]:
    """The slots that store one state of a rule under `precision.moments`, with their dtypes."""
    # There is little to save on a state of rows or columns, and a decomposition needs its digits.
    if slot.is_weight or slot.extent != ELEMENT:
        return {key: _stored_dtype(tensor, "float64" if moments == "float64" else "float32")}
    named = codecs.CODECS.get(moments, codecs.PLAIN)
    codec = codecs.suiting(named, slot.holds)
    if slot.needs_float32 and (codec.is_coarse or dtypes.is_narrow(moments)):
        raise OptgraphError(
            f"`moments: {moments}` cannot hold {key!r} in the group "
            f"{group!r}: {slot.needs_float32}; float32 is the smallest type for it"
        )
    if codec.is_coarse and not slot.fits_a_byte:
        raise _too_coarse(named.name, key, slot, group)
    if tensor.size < codec.least_size:
        return {key: _stored_dtype(tensor, "float32")}
    if codec.is_packed and tensor.dtype == "float64":
        found = f"{tensor.name!r} is float64"
        raise OptgraphError(f"`moments: {named.name}` has float32's range, and {found}")
    dtype = codec.dtype_for(slot.holds) or _stored_dtype(tensor, moments)
    return {key: dtype} | codec.beside(key)


def _has_narrow_products(rule: Rule, precision: schema.Precision, group: str) -> bool:
    """Whether a GPU may compute the rule's matrix products in 16 bits."""
    fits = optimizers.of_rule(rule).products_fit_16_bits
    if precision.products == "16bit" and rule.is_matrix and not fits:
        raise OptgraphError(
            f"`products: 16bit` cannot serve the custom rule of the group {group!r}: its factors "
            "may lie outside float16's range; give that group `products: float32`"
        )
    return fits and precision.products != "float32"


def _too_coarse(codec: str, key: str, slot: Slot, group: str) -> OptgraphError:
    """The error for a slot that 8 bits cannot hold."""
    why = "its rule may not bear an error of 12%, or a small value stored as 0"
    if slot.needs:
        why = f"{slot.needs}'s state would keep the rounding's noise, where an average forgets it"
    elif slot.holds == "moment":
        why += ", and it is not declared as an average, by holds="
    return OptgraphError(
        f"`moments: {codec}` cannot hold {key.removeprefix(CUSTOM_SLOT)!r} in the group "
        f"{group!r}: {why}; bfloat16 is the smallest type for it"
    )


def idle_master(precisions: Iterable[Mapping[str, Any]], types: set[str]) -> str | None:
    """A warning's text if a split master is asked for, and no dtype in `types` can have one."""
    for precision in precisions:
        codec = codecs.CODECS.get(str(precision.get("master")).lower())
        if codec and codec.dtype and types and codec.dtype not in types:
            return (
                f"`master: {codec.name}` has no effect, since no parameter is {codec.dtype}; "
                f"convert the model to {codec.dtype}, or leave it out"
            )
    return None


def warn_of_lost_updates(document: Document, spec: Spec, averages: Sequence[ResolvedEma]) -> None:
    """Warn of settings whose effect would be lost to rounding or underflow."""
    for location, problem in dict(_problems(spec, averages)).items():
        warn(document.describe(list(location), problem))


def _problems(spec: Spec, averages: Sequence[ResolvedEma]) -> Iterator[tuple[Location, str]]:
    """Each such setting's place in the manifest, and what would go wrong."""
    kinds = {(p.group, p.dtype, *p.slots.items()): p for p in spec.parameters}
    for parameter in kinds.values():
        group = spec.groups[parameter.group]
        if group.rule and any(
            optimizers.of_group(group).slot(slot).holds == "square" and dtype != "float64"
            for slot, dtype in parameter.slots.items()
        ):
            for key, problem in _adaptive_rule_problems(group.hyper):
                yield key, f"in the group {group.name!r}, {problem}"
        for average in averages:
            yield from _average_problems(parameter, average)


def _average_problems(parameter: Parameter, average: ResolvedEma) -> Iterator[tuple[Location, str]]:
    """The `_problems` of one average of a parameter."""
    dtype, decay = parameter.slots[average.ema.slot], average.hyper[average.ema.key("ema_decay")]
    if dtype == "float16" and parameter.dtype != "float16":
        yield (
            (*average.place, "precision") if average.dtype else ("precision", "ema"),
            f"a float16 EMA can underflow: it loses digits under "
            f"{_FLOAT16.smallest_normal:.2g} and is infinite over {_FLOAT16.max:.0f}; "
            "bfloat16 has the weights' range",
        )
    if dtype != "float64" and 0 < 1 - decay < _LOST / _TOLERABLE_LAG:
        remedy = "its `precision: float64`" if average.dtype else "`precision.ema: float64`"
        yield (*average.place, "decay"), f"the EMA can stall: {_lag(decay)}; set {remedy}"


def _adaptive_rule_problems(hyper: Mapping[str, float]) -> Iterator[tuple[tuple[str, ...], str]]:
    """The `_problems` of a rule that divides by a second moment in float32 or less."""
    beta = max(hyper.get(key, 0) for key in ("beta1", "beta2", "beta3"))
    if 1 - beta < _LOST / _TOLERABLE_LAG:
        yield (
            ("optimizer", "betas"),
            f"a moment can stall: {_lag(beta)}; set `precision.moments: float64`",
        )
    if 0 < hyper["lr"] < _LOST:
        yield (
            ("optimizer", "lr"),
            f"training can stall: a step is about lr = {hyper['lr']:g}, and float32 loses a change "
            f"under {_LOST:.2g} of a weight, so those over {hyper['lr'] / _LOST:.2g} may not move",
        )
    if 0 < hyper.get("eps", 0) < float(_FLOAT32.smallest_normal):
        yield (
            ("optimizer", "eps"),
            f"eps = {hyper['eps']:g} underflows: float32's smallest normal number is "
            f"{float(_FLOAT32.smallest_normal):.2g}, so a zero gradient can give 0/0",
        )


def _lag(decay: float) -> str:
    """Words on how far short of its target an average with this decay may stop."""
    return (
        f"it moves 1 - {decay!r} of its distance a step, and float32 arithmetic loses a change "
        f"under {_LOST:.2g} of a value, so it may stop {_LOST / (1 - decay):.2%} short"
    )

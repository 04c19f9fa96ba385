"""Say in words why two steps differ, where that can be told."""

import zlib
from collections.abc import Iterator

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import codecs, contract
from optgraph.format.averages import is_average
from optgraph.format.contract import NEXT, Role, owner_of, role_of, tensor_name
from optgraph.format.spec import Rule
from optgraph.format.torch_optim import NAMES
from optgraph.language.declarations import Switch
from optgraph.optimizers import OPTIMIZERS, is_square
from optgraph.verify.search.phrases import phrase_for
from optgraph.verify.symbolic.expressions import Expr, Leaf
from optgraph.verify.symbolic.intervals import Evaluation
from optgraph.verify.symbolic.tracing import Trace
from optgraph.verify.tolerances import TOLERANCES

# The hyperparameters with which a graph's rule is recognised. They are large enough that every
# switch shows, even in a 16-bit parameter.
_PROBE = {"lr": 0.5, "beta1": 0.75, "beta2": 0.875, "eps": 0.25, "weight_decay": 0.375}
_PROBE |= {"momentum": 0.5, "dampening": 0.25, "clip_norm": 1e30, "clip_value": 1e30}
_PROBE |= {"beta3": 0.625, "alpha": 0.625, "rho": 0.625}
_STEP = 2


def rule_differences(a: Trace, b: Trace, tensor: str) -> Iterator[str]:
    """Sentences on the switches that differ, if both graphs act like built-in rules."""
    first, second = _recognise(a, tensor), _recognise(b, tensor)
    if not (first and second):
        return
    mine, theirs = OPTIMIZERS[first.kind], OPTIMIZERS[second.kind]
    if mine is not theirs:
        one, other = (NAMES[x.kind].ours if x.kind in NAMES else x.kind for x in (mine, theirs))
        yield f"the rule is {one} in {a.label}, and {other} in {b.label}"
        return
    for key, switch in mine.settings.items():
        if isinstance(switch, Switch) and first[key] != second[key]:
            old, new = phrase_for(key, first[key]), phrase_for(key, second[key])
            yield f"{new} in {b.label}; {old} in {a.label}"


def _probe_values(name: str) -> Array:
    """Fixed values for a tensor, exact in 16 bits. A master copy gets those of its weight."""
    slot, owner = contract.split_name(name)
    rng = np.random.default_rng(
        zlib.crc32(f"{'param' if codecs.is_copy(slot) else slot}{owner}".encode())
    )
    values = rng.integers(-31, 32, (64, 1, 1)) / 16
    return values**2 if is_square(slot) else values


def _draw_probe(expr: Expr) -> Array:
    leaf: Leaf = expr.payload
    if contract.is_tensor(leaf.input):
        return _probe_values(leaf.input)
    number = _STEP - 1 if role_of(leaf.input) is Role.COUNT else _PROBE.get(owner_of(leaf.input), 1)
    return np.full((1, 1, 1), number)


@np.errstate(invalid="ignore")  # the probe is no state that every rule could have
def _recognise(trace: Trace, tensor: str) -> Rule | None:
    """The built-in rule whose reference gives this tensor's update on the probe, if any."""
    outputs = {name.removeprefix(NEXT): x for (name, _), x in trace.outputs.items()}
    found = {
        contract.slot_of(n): x
        for n, x in outputs.items()
        if contract.is_tensor(n) and owner_of(n) == tensor
    }
    if "param" not in found:
        return None
    result = found[next(filter(codecs.is_copy, found), "param")]
    seen = Evaluation(_draw_probe, "float32")([result])[0].middle
    moments = {x for x in found if not (codecs.is_copy(x) or is_average(x))} - {"param"}
    p, g = _probe_values(Role.PARAM.of(tensor)), _probe_values(Role.GRAD.of(tensor))
    for rule, numbers in (variant for x in OPTIMIZERS.values() for variant in x.variants()):
        slots = {slot.removeprefix(contract.CUSTOM_SLOT): slot for slot in rule.slots}
        if slots.keys() != moments or OPTIMIZERS[rule.kind].sums_tensors:
            continue
        state = {word: _probe_values(tensor_name(slot, tensor)) for word, slot in slots.items()}
        state |= {word: np.array(_PROBE.get(word, 1)) for word in rule.scalars}
        hyper = dict.fromkeys(numbers, 1.0) | _PROBE | {"step": _STEP}
        expected = OPTIMIZERS[rule.kind].reference(rule, p, g, state, hyper)
        if np.abs(seen - expected).max() <= TOLERANCES[result.dtype] * np.abs(expected).max():
            return rule
    return None


def single_difference(a: Trace, b: Trace, x: Expr, y: Expr) -> str | None:
    """A sentence on the one place in which the expressions `x` of `a` and `y` of `b` differ.

    It is None if they differ in several places.
    """
    places: list[tuple[Expr, Expr]] = []
    seen, waiting = set(), [(x, y)]
    while waiting and len(places) < 2:
        if (pair := waiting.pop()) in seen:
            continue
        seen.add(pair)
        x, y = pair
        mine = [arg for arg in x.args if arg not in y.args]
        theirs = [arg for arg in y.args if arg not in x.args]
        is_alike = (x.op, x.dtype, x.payload) == (y.op, y.dtype, y.payload)
        if is_alike and mine and len(mine) == len(theirs):
            waiting += zip(mine, theirs, strict=True)
        else:
            places.append(pair)
    if len(places) != 1:
        return None
    x, y = places[0]
    if {x.op, y.op} == {"Stochastic", "Cast"}:
        stochastic, nearest = (a, b) if x.op == "Stochastic" else (b, a)
        return f"{stochastic.label} rounds stochastically, and {nearest.label} to nearest"
    if x.op == y.op and x.args:
        first, second = f"{a.origins[x]} in {a.label}", f"{b.origins[y]} in {b.label}"
        return f"the {second} has other operands than the {first}"
    return f"{b.label} has {_described(b, y)} where {a.label} has {_described(a, x)}"


def _described(trace: Trace, expr: Expr) -> str:
    if expr.op == "Constant":
        return f"the constant {expr.payload:.9g}"
    return repr(str(expr.payload)) if expr.op == "Leaf" else f"the {trace.origins[expr]}"

"""Say in words why two steps differ, where that can be told."""

import itertools
import zlib
from collections.abc import Iterator

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import contract
from optgraph.format.contract import NEXT, Role, owner_of, role_of, tensor_name
from optgraph.format.spec import Rule
from optgraph.verify.expressions import Expr, Leaf
from optgraph.verify.intervals import Evaluation
from optgraph.verify.reference import apply_rule
from optgraph.verify.tolerances import TOLERANCES
from optgraph.verify.tracing import Trace

# Large enough that every switch shows, even in a 16-bit parameter.
_PROBE = {"lr": 0.5, "beta1": 0.75, "beta2": 0.875, "eps": 0.25, "weight_decay": 0.375}
_PROBE |= {"momentum": 0.5, "dampening": 0.25, "clip_norm": 1e30, "clip_value": 1e30}
_STEP = 2
_PHRASES: dict[str, dict[object, str]] = {
    "kind": {"adam": "the rule is Adam", "sgd": "the rule is SGD"},
    "decay": {
        "none": "there is no weight decay",
        "l2": "the weight decay is added to the gradient",
        "before": "the weight decay comes before the update",
        "after": "the weight decay comes after the update",
    },
    "eps_mode": {
        "corrected": "eps is added after the bias correction",
        "raw": "eps is added before the bias correction",
    },
    "amsgrad": {
        "off": "amsgrad is off",
        "raw": "amsgrad keeps the maximum of v",
        "corrected": "amsgrad keeps the maximum of the corrected v",
    },
    "cautious": {False: "the weight decay is not cautious", True: "the weight decay is cautious"},
    "bias_correction": {True: "the bias is corrected", False: "the bias is not corrected"},
    "decay_scaled_by_lr": {
        True: "the weight decay is multiplied by the rate",
        False: "the weight decay is not multiplied by the rate",
    },
    "maximize": {False: "the loss is minimised", True: "the loss is maximised"},
    "nesterov": {False: "the momentum is plain", True: "the momentum is Nesterov's"},
}
_SWITCHES = {
    "adam": [key for key in _PHRASES if key not in ("kind", "nesterov")],
    "sgd": ["maximize", "nesterov"],
}


def rule_differences(a: Trace, b: Trace, tensor: str) -> Iterator[str]:
    """The switches in which the known rules that behave like A and like B differ."""
    first, second = _recognise(a, tensor), _recognise(b, tensor)
    if first and second:
        for key in _SWITCHES[first.kind] if first.kind == second.kind else ["kind"]:
            mine, theirs = (_PHRASES[key][getattr(rule, key)] for rule in (first, second))
            if mine != theirs:
                yield f"{theirs} in B; {mine} in A"


def _probe(name: str) -> Array:
    slot, owner = contract.split_name(name)
    rng = np.random.default_rng(
        zlib.crc32(f"{'param' if slot == 'master' else slot}{owner}".encode())
    )
    values = rng.integers(-31, 32, (64, 1, 1)) / 16
    return values**2 if slot in ("v", "vmax") else values


def _draw(expr: Expr) -> Array:
    leaf: Leaf = expr.payload
    if contract.is_tensor(leaf.input):
        return _probe(leaf.input)
    number = _STEP - 1 if role_of(leaf.input) is Role.COUNT else _PROBE.get(owner_of(leaf.input), 1)
    return np.full((1, 1, 1), number)


def _recognise(trace: Trace, tensor: str) -> Rule | None:
    slots = ("m", "v", "vmax", "master", "param")
    found = {s: x for s in slots if (x := trace.outputs.get((NEXT + tensor_name(s, tensor), None)))}
    if "param" not in found or any(
        name.startswith(NEXT + contract.CUSTOM_SLOT) for name, _ in trace.outputs
    ):
        return None
    result = found.get("master", found["param"])
    seen = Evaluation(_draw, "float32")([result])[0].middle
    moments = tuple(slot for slot in found if slot not in ("master", "param"))
    p, g = _probe(Role.PARAM.of(tensor)), _probe(Role.GRAD.of(tensor))
    kind = "adam" if "v" in moments else "sgd"
    for choices in itertools.product(*(_PHRASES[key] for key in _SWITCHES[kind])):
        switches = {"decay": "l2"} | dict(zip(_SWITCHES[kind], choices, strict=True))
        rule = Rule(kind, moments, **switches)  # type: ignore[arg-type]
        if (rule.amsgrad != "off") != ("vmax" in moments) or (
            kind == "adam" and "m" not in moments
        ):
            continue
        state = {slot: _probe(tensor_name(slot, tensor)) for slot in moments}
        expected = apply_rule(rule, p, g, state, _PROBE | {"step": _STEP})
        if np.abs(seen - expected).max() <= TOLERANCES[result.dtype] * np.abs(expected).max():
            return rule
    return None


def parting(a: Trace, b: Trace, x: Expr, y: Expr) -> str | None:
    """The one place in which two expressions differ, if there is just one."""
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
        stochastic, nearest = "AB" if x.op == "Stochastic" else "BA"
        return f"{stochastic} rounds stochastically, and {nearest} to nearest"
    if x.op == y.op and x.args:
        return f"the {b.origins[y]} in B has other operands than the {a.origins[x]} in A"
    return f"B has {_described(b, y)} where A has {_described(a, x)}"


def _described(trace: Trace, expr: Expr) -> str:
    if expr.op == "Constant":
        return f"the constant {expr.payload:.9g}"
    return repr(str(expr.payload)) if expr.op == "Leaf" else f"the {trace.origins[expr]}"

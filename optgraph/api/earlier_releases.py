"""What it takes to open the files that earlier releases stored.

Most files need nothing from here, because every field that was added later has a default with the
old meaning. `tests/test_stored_files.py` opens the stored files of each release.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from optgraph import optimizers
from optgraph.format import codecs
from optgraph.format.contract import CUSTOM_SLOT
from optgraph.format.matrices import Matrices
from optgraph.format.spec import Group, Parameter, Rule, Running, Spec, Tensor
from optgraph.language import signature
from optgraph.language.declarations import Scalar, Slot
from optgraph.language.definition import Definition


def upgraded_spec(stored: Spec) -> Spec:
    """The manifest of a compiled folder, with each slot in the format that it gets today.

    Muon's 8-bit momentum once had the code of Adam's moments, and now has the linear one.
    """
    spec = with_described_rules(stored)
    parameters = tuple(_with_todays_codecs(spec, parameter) for parameter in spec.parameters)
    return replace(spec, parameters=parameters)


def with_described_rules(stored: Spec) -> Spec:
    """A stored spec in which each rule has its traits, and each graph its signature."""
    return replace(stored, groups=tuple(map(_with_described_rule, stored.groups)))


def _with_described_rule(group: Group) -> Group:
    rule = group.rule
    if rule is None:
        return group
    if rule.graph and not rule.signature:
        rule = replace(rule, signature=signature.as_text(_declarations_of(rule, group.hyper)))
    traits = optimizers.of_rule(rule).traits(rule, group.hyper)
    return replace(group, rule=replace(rule, traits=traits))


def _declarations_of(rule: Rule, hyper: Mapping[str, float]) -> Definition:
    """What its manifest declared of a bare graph."""
    view = Matrices(0, rule.row_states, rule.column_states)
    slots = {}
    for key, rows in zip(rule.slots, rule.rows, strict=True):
        is_weight = key in rule.param_states
        slots[key.removeprefix(CUSTOM_SLOT)] = Slot(
            start="param" if is_weight else 0,
            is_weight=is_weight,
            extent=view.extent_of(key),
            rows=rows,
        )
    scalars = {word: Scalar(word in rule.overall) for word in (*rule.scalars, *rule.overall)}
    return signature.of_bare_graph(slots, scalars, hyper, rule.is_matrix)


def _with_todays_codecs(spec: Spec, parameter: Parameter) -> Parameter:
    group = spec.groups[parameter.group]
    if group.rule is None:
        return parameter
    new_names: dict[str, str] = {}
    for slot in parameter.moments(group.rule):
        codec = codecs.suiting(codecs.EIGHT_BIT, optimizers.of_group(group).slot(slot).holds)
        new_names.update(zip(codecs.EIGHT_BIT.beside(slot), codec.beside(slot), strict=True))
    slots = {new_names.get(slot, slot): dtype for slot, dtype in parameter.slots.items()}
    return replace(parameter, slots=slots)


class FirstReleaseRule(Rule):
    """A `Rule` from a pickle of the first release, in which each switch was a field."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = {key: value for key, value in state.items() if key in Rule.__annotations__}
        switches = {key: value for key, value in state.items() if key not in fields}
        vars(self).update({"switches": switches, "scalars": ()} | fields)


def move_labels_aside(group: dict[str, Any]) -> None:
    """In a pickled parameter group, rename a `kind` or a `precision` that is the program's own.

    0.1 let a group keep any label under those keys.
    """
    kind, precision = group.get("kind"), group.get("precision")
    if kind is not None and str(kind).lower() not in optimizers.OPTIMIZERS:
        group["kind_label"] = group.pop("kind")
    if precision is not None and not isinstance(precision, Mapping):
        group["precision_label"] = group.pop("precision")


def register_pickled_modules(torch_package: ModuleType) -> None:
    """Let `pickle` find an old optimizer's classes under the names of their former modules.

    `optgraph.torch` calls this with itself. `pickle` imports that package on its way to the
    optimizer's class, and so before it looks for any of these modules.
    """
    sys.modules["optgraph.torch._drop_in"] = torch_package
    sys.modules["optgraph.torch._from_manifest"] = torch_package

    old_spec = ModuleType("optgraph.manifest.spec")
    vars(old_spec).update({cls.__name__: cls for cls in (Group, Parameter, Running, Spec, Tensor)})
    vars(old_spec).update(Rule=FirstReleaseRule)
    sys.modules[old_spec.__name__] = old_spec

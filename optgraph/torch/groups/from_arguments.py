"""The recipe of a class such as `AdamW`, whose groups hold all of their own settings.

Each group is put to the manifest's resolver as a manifest of one tensor. So the checks, the
defaults and the choice of storage are a manifest's.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, checked
from optgraph.format import codecs, values
from optgraph.format.spec import Group, Parameter, Rule, Spec
from optgraph.manifest.arguments import Arguments
from optgraph.manifest.resolve import read_manifest
from optgraph.optimizers.prodigy import SAMPLED
from optgraph.torch.algorithm import Algorithm, find_kind, is_users_kind
from optgraph.torch.aliases import ParamGroup
from optgraph.torch.checkpoint.saved_settings import NO_LIMIT
from optgraph.torch.groups import hyperparameters, kinds
from optgraph.torch.groups.description import merged_precision
from optgraph.torch.groups.members import parameter_names
from optgraph.torch.groups.recipe import Recipe, ResolvedGroups
from optgraph.torch.memory.tensors import has_values, needs_state

# The arguments that stand for one key of a section.
_SHORT_FORMS = {"max_grad_norm": ("clip", "norm"), "ema_decay": ("ema", "decay")}


class _Choices(NamedTuple):
    """All of a group that decides how its parameters are stepped and stored."""

    optimizer: tuple[tuple[str, Hashable], ...]
    precision: tuple[tuple[str, Hashable], ...]
    # For each average, those of its keys that decide its slot.
    averages: tuple[tuple[tuple[str, Hashable], ...], ...]


# The spec of one tensor, by a group's choices, a dtype and a `_smallest_alike` shape.
_samples: dict[tuple[_Choices, str, tuple[int, ...]], Spec] = {}


def _overall_settings(algorithm: Algorithm, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that no group holds, as the keys of a manifest."""
    settings: dict[str, Any] = {"optimizer": {"kind": algorithm.as_manifest_kind}}
    for key in kinds.SECTIONS:
        if given.get(key) is not None and given[key] is not False:
            settings[key] = _plain_copy(given[key])
    settings = with_long_forms(settings | {short: given[short] for short in _SHORT_FORMS})
    if (skip_nonfinite := given["skip_nonfinite"]) is not None:
        settings["skip_nonfinite"] = checked(
            "skip_nonfinite", skip_nonfinite, lambda x: values.word_or(x, ["tensor"], values.flag)
        )
    return settings


def with_long_forms(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with a manifest's section in the place of each such as `max_grad_norm`."""
    settings = dict(arguments)
    for short, (section, key) in _SHORT_FORMS.items():
        if (number := settings.pop(short, None)) is None:
            continue
        if section in settings:
            raise OptgraphError(f"give either {short} or {section}; {section} has the key {key!r}")
        if section == "clip" and number == math.inf:
            number = NO_LIMIT
        settings[section] = {key: hyperparameters.checked_number(short, number, values.number)}
    return settings


def _plain_copy(value: object) -> object:
    """A section in the containers that a manifest has, which its giver can no longer change."""
    if isinstance(value, Mapping):
        return {key: _plain_copy(x) for key, x in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_plain_copy, value))
    return value


class ArgumentsRecipe(Recipe):
    has_manifest = False
    identifying_keys = ("param_names", "precision", "kind")

    def __init__(
        self, algorithm: Algorithm, settings: dict[str, Any], short_forms: Iterable[str] = ()
    ) -> None:
        """`algorithm` is that of the class. Errors name the `short_forms` that were given."""
        self._algorithm, self._settings = algorithm, settings
        self._rules_seen = {algorithm.kind: algorithm}
        names = {".".join(_SHORT_FORMS[short]): short for short in short_forms}
        arguments = Arguments(settings | {"parameters": {"any": [1]}}, names=names)
        self.spec = read_manifest(arguments, is_part=True)
        ema = [] if settings.get("ema") is None else settings["ema"]
        sections = ema if isinstance(ema, list) else [ema]
        self._averages = tuple(
            tuple((key, x[key]) for key in ("name", "precision") if key in x) for x in sections
        )

    @staticmethod
    def of_arguments(algorithm: Algorithm, arguments: Mapping[str, Any]) -> "ArgumentsRecipe":
        """The recipe for all the arguments of a constructor, by their names."""
        given = {key: arguments[key] for key in kinds.optimizer_arguments(algorithm)}
        short_forms = [short for short in _SHORT_FORMS if given[short] is not None]
        return ArgumentsRecipe(algorithm, _overall_settings(algorithm, given), short_forms)

    @staticmethod
    def unpickled(algorithm: Algorithm, settings: dict[str, Any]) -> "ArgumentsRecipe":
        keys = settings.keys() & {"optimizer", "skip_nonfinite", *kinds.SECTIONS}
        return ArgumentsRecipe(algorithm, {key: settings[key] for key in keys})

    def pickled(self) -> dict[str, Any]:
        return dict(self._settings)

    def algorithm_of(self, group: ParamGroup) -> Algorithm:
        kind = group.get("kind")
        if kind is None:
            return self._algorithm
        # Some trainers copy a saved group's keys into the live group. Two rules may be saved under
        # one name, so that name means the rule that this optimizer has had.
        if isinstance(kind, str) and kind in self._rules_seen:
            return self._rules_seen[kind]
        algorithm = kinds.named_by(group)
        assert algorithm
        self._rules_seen[algorithm.kind] = algorithm
        return algorithm

    def prepare_group(
        self, group: ParamGroup, groups: Sequence[ParamGroup], defaults: ParamGroup
    ) -> set[str]:
        algorithm = self.algorithm_of(group)
        if algorithm is self._algorithm:
            kinds.warn_of_foreign_keys(algorithm, group)
            return set()
        group |= kinds.with_own_defaults(algorithm, group)
        return defaults.keys() - group.keys() - {"precision"}

    def settle_group(self, group: ParamGroup, place: int, defaults: ParamGroup) -> None:
        algorithm = self.algorithm_of(group)
        _refuse_optimizer_arguments(group, algorithm)
        hyperparameters.make_plain(group, algorithm)
        algorithm.settle_group(group)
        algorithm.sampling(group)  # It refuses a wrong `slice_p`.
        if group.get("precision") is not None:
            # A copy, since torch gives every group the one dict that is in `defaults`.
            group["precision"] = merged_precision(group["precision"])
        choices = self._choices(group, defaults)
        rule = _sample_spec(choices, place).groups[0].rule
        for index, parameter in enumerate(group["params"]):
            if _is_float("a parameter", parameter) and has_values(parameter):
                shape = _smallest_alike(parameter.shape, algorithm, rule)
                _sample_spec(choices, place, index, dtypes.name_of(parameter), shape)

    def restore_group(self, group: ParamGroup, is_unpickled: bool) -> None:
        # As in torch, AdamW's decay is decoupled whatever the optimizer that was saved.
        kind = group.get("kind")
        if not is_users_kind(kind):
            group |= (find_kind(kind) or self._algorithm).fixed

    def fingerprint(self, groups: Sequence[ParamGroup]) -> list[object]:
        summary: list[object] = []
        for group in groups:
            algorithm = self.algorithm_of(group)
            misplaced = [group.get(key) is not None for key in kinds.OPTIMIZER_ARGUMENTS]
            summary += (
                algorithm,
                algorithm.shaping_settings(group),
                algorithm.sampling(group),
                misplaced,
            )
        return summary

    def resolve(self, groups: Sequence[ParamGroup], defaults: ParamGroup) -> ResolvedGroups:
        tensors: dict[str, torch.Tensor] = {}
        parameters: list[Parameter] = []
        resolved: list[Group] = []
        hyper, seen = dict(self.spec.hyper), set[int]()
        names = iter(parameter_names(groups))
        for place, group in enumerate(groups):
            _refuse_optimizer_arguments(group, self.algorithm_of(group))
            choices = self._choices(group, defaults)
            resolved.append(self._resolve_group(group, place, choices))
            algorithm, rule = self.algorithm_of(group), resolved[-1].rule
            for index, tensor in enumerate(group["params"]):
                name = next(names)
                if id(tensor) in seen or not has_values(tensor):
                    continue
                if not _is_float(f"the parameter {name!r}", tensor):
                    continue
                seen.add(id(tensor))
                if name in tensors:  # Two models' parameters may have one name.
                    name = f"{name} ({len(tensors)})"
                tensors[name] = tensor
                shape = tuple(tensor.shape)
                alike = _smallest_alike(shape, algorithm, rule)
                sample = _sample_spec(choices, place, index, dtypes.name_of(tensor), alike)
                parameters.append(
                    replace(sample.parameters[0], name=name, shape=shape, group=place)
                )
                if "seed" in sample.hyper:
                    hyper["seed"] = sample.hyper["seed"]
        # The spec's last group is `default`, which has no place among torch's.
        all_groups = (*resolved, *self.spec.groups)
        spec = replace(self.spec, parameters=tuple(parameters), groups=all_groups, hyper=hyper)
        return ResolvedGroups(spec, tensors, [*range(len(groups)), None])

    def _resolve_group(self, group: ParamGroup, place: int, choices: _Choices) -> Group:
        resolved = replace(_sample_spec(choices, place).groups[0], name=f"group{place}")
        every = self.algorithm_of(group).sampling(group)
        if every > 1 and resolved.rule:
            rule = replace(resolved.rule, switches=resolved.rule.switches | {SAMPLED: every})
            return replace(resolved, rule=rule)
        return resolved

    def _choices(self, group: ParamGroup, defaults: ParamGroup) -> _Choices:
        algorithm = self.algorithm_of(group)
        kinds.refuse_unsupported(algorithm, group)
        overall = merged_precision(defaults.get("precision"))
        precision = merged_precision(overall, group.get("precision"))
        if precision.get("seed") != overall.get("seed"):
            raise OptgraphError("precision.seed is for all groups; give it to the optimizer itself")
        return _Choices(
            optimizer=tuple(
                ({"kind": algorithm.as_manifest_kind} | algorithm.shaping_settings(group)).items()
            ),
            # The resolver refuses a value that cannot be hashed, and so it does that value's text.
            precision=tuple(
                (key, x if isinstance(x, Hashable) else repr(x)) for key, x in precision.items()
            ),
            averages=self._averages,
        )


def _sample_spec(
    choices: _Choices,
    place: int,
    index: int = 0,
    dtype: str = "float32",
    shape: tuple[int, ...] = (),
) -> Spec:
    """The spec of one tensor in a group of these choices.

    `place` and `index` say where it is in `param_groups`, and serve only to name it in an error.
    """
    if (choices, dtype, shape) not in _samples:
        manifest: dict[str, Any] = {
            "optimizer": dict(choices.optimizer),
            "precision": dict(choices.precision),
            "parameters": {f"params[{index}]": {"shape": list(shape), "dtype": dtype}},
            "groups": [{"name": f"param_groups[{place}]", "match": "*"}],
        }
        if choices.averages:
            manifest["ema"] = list(map(dict, choices.averages))
        _samples[choices, dtype, shape] = read_manifest(Arguments(manifest), is_part=True)
    return _samples[choices, dtype, shape]


def _smallest_alike(
    shape: Sequence[int], algorithm: Algorithm, rule: Rule | None
) -> tuple[int, ...]:
    """The smallest shape that a group with this rule steps and stores as it does this one."""
    if rule is not None and algorithm.definition.depends_on_lengths(rule):
        return tuple(shape)
    size = math.prod(shape)
    least = max(x.least_size for x in codecs.CODECS.values() if x.least_size <= size)
    return (least, *[1] * (len(shape) - 1))


def _refuse_optimizer_arguments(group: ParamGroup, algorithm: Algorithm) -> None:
    for key in kinds.optimizer_arguments(algorithm):
        if group.get(key) is not None:
            raise OptgraphError(
                f"{key} is for all of a model's parameters together, so neither a "
                "group nor ZeroRedundancyOptimizer can take it; give it to the optimizer itself. "
                f"If the group's key {key!r} is your program's own, rename it"
            )


def _is_float(what: str, parameter: torch.Tensor) -> bool:
    """Whether it has a dtype that a step supports. If not, and it is to be trained, this raises."""
    is_float = dtypes.name_of(parameter) in dtypes.FLOATS
    if not is_float and needs_state(parameter):
        raise OptgraphError(f"{what} is {parameter.dtype}, which is not supported")
    return is_float

"""The recipe of `Optimizer(model, manifest)`, whose groups hold only numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from optgraph.api.earlier_releases import with_described_rules
from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.format.spec import Group, Spec
from optgraph.language.declarations import Number
from optgraph.manifest.document import Document
from optgraph.manifest.host import host_tensors
from optgraph.manifest.resolve import read_manifest
from optgraph.manifest.torch_names import match_names
from optgraph.torch.algorithm import Algorithm, algorithm_of, identity_of
from optgraph.torch.aliases import ParamGroup
from optgraph.torch.checkpoint.saved_settings import DECAY_SWITCHES, KEEP_SETTINGS
from optgraph.torch.groups import hyperparameters, kinds, members
from optgraph.torch.groups.recipe import Recipe, ResolvedGroups
from optgraph.torch.memory.tensors import refuse_lazy

_BETAS = ("beta1", "beta2")


class ManifestRecipe(Recipe):
    has_manifest = True
    identifying_keys = ("name", "param_names", "precision", "kind")

    def __init__(
        self,
        model: torch.nn.Module,
        manifest: Document,
        spec: Spec,
        joined_betas: Mapping[str, list[float]] | None = None,
    ) -> None:
        """`spec` is the manifest resolved for the model. `joined_betas` come from a pickle."""
        self._model, self._manifest, self.spec = model, manifest, spec
        # By a group's name, the betas on which its two forms last agreed.
        self._joined_betas = dict(joined_betas or {})
        self._running_places: dict[str, members.BufferPlace] = {}
        # By a group's name, the keys that a step must watch for edits.
        self._switch_keys = {x.name: ("kind", *_fixed_switches(x)) for x in spec.groups}

    @staticmethod
    def unpickled(settings: Mapping[str, Any]) -> "ManifestRecipe":
        model, manifest, spec = settings["model"], settings["manifest"], settings["spec"]
        return ManifestRecipe(model, manifest, with_described_rules(spec), settings.get("betas"))

    def pickled(self) -> dict[str, Any]:
        return {
            "model": self._model,
            "manifest": self._manifest,
            "spec": self.spec,
            "betas": self._joined_betas,
        }

    def first_groups(self) -> list[ParamGroup]:
        """A parameter group for each of the manifest's that has parameters."""
        tensors = members.tensors_of(self._model)
        # torch's states have no names, so a group must list its members in the model's order.
        places = {id(tensor): place for place, tensor in enumerate(self._model.parameters())}
        in_order = sorted(
            self.spec.parameters, key=lambda p: places.get(id(tensors[p.name]), len(places))
        )
        groups = []
        for index, group in enumerate(self.spec.groups):
            named = [(p.name, tensors[p.name]) for p in in_order if p.group == index]
            if named:
                groups.append({"params": named, "name": group.name, **_numbers_as_in_torch(group)})
        return groups

    def algorithm_of(self, group: ParamGroup) -> Algorithm:
        return algorithm_of(self._declared(group))

    def prepare_group(
        self, group: ParamGroup, groups: Sequence[ParamGroup], defaults: ParamGroup
    ) -> set[str]:
        # torch's constructor adds the manifest's own groups through here.
        used = sorted({p.group for p in self.spec.parameters})
        if len(groups) >= len(used):
            raise OptgraphError(
                "the manifest decides the groups, so add_param_group is not supported"
            )
        # The defaults are the last group's numbers, and that group may be of another kind.
        if self.algorithm_of(group) is not algorithm_of(self.spec.groups[used[-1]]):
            return defaults.keys() - group.keys()
        left_off = _numbers_left_off(self._declared(group))
        group |= {key: value for key, value in left_off.items() if key in defaults}
        return set()

    def settle_group(self, group: ParamGroup, place: int, defaults: ParamGroup) -> None:
        """The manifest has checked a new group, and `resolve` checks a loaded one."""

    def restore_group(self, group: ParamGroup, is_unpickled: bool) -> None:
        if is_unpickled:
            self._turn_off_foreign_numbers(group)

    def adapt_loaded(self, group: ParamGroup, is_own: bool, keep_settings: bool) -> None:
        if is_own:
            self._turn_off_foreign_numbers(group)
        elif self.spec.schedule and "initial_lr" in group:
            # The manifest's schedule takes over from the scheduler that had set the rate.
            group["lr"] = group.pop("initial_lr")
        if keep_settings:
            for key in _fixed_switches(self._declared(group)):
                group.pop(key, None)

    def switches_to_save(self, group: ParamGroup) -> dict[str, object]:
        rule = self._declared(group).rule
        assert rule
        return self.algorithm_of(group).group_switches(rule)

    def running_buffers(self) -> list[torch.Tensor | None]:
        return [getattr(module, key, None) for module, key in self._running_places.values()]

    def fingerprint(self, groups: Sequence[ParamGroup]) -> list[object]:
        keys = self._switch_keys
        return [[*map(group.get, keys.get(group.get("name", ""), ()))] for group in groups]

    def before_step(self, groups: Sequence[ParamGroup]) -> None:
        if self.spec.optimizer == "custom":
            for group in groups:
                if "betas" in group and self.algorithm_of(group).kind == "custom":
                    self._join_betas(group)

    def resolve(self, groups: Sequence[ParamGroup], defaults: ParamGroup) -> ResolvedGroups:
        self._refuse_other_groups(groups)
        for group in groups:
            self._refuse_other_switches(group)
        tensors = members.tensors_of(self._model)
        # The parameters are those of the groups, even while a model has swapped them. Only one
        # that was on the meta device is taken from the model again.
        for group in groups:
            named = zip(group["param_names"], group["params"], strict=True)
            group["params"][:] = [tensors.get(name, x) if x.is_meta else x for name, x in named]
            tensors |= zip(group["param_names"], group["params"], strict=True)
        if self._was_cast_or_resized(tensors):
            ids = map(id, members.parameters_of(groups))
            first_names = dict(zip(ids, members.parameter_names(groups), strict=True))
            self.spec = resolve_for_model(self._model, self._manifest, first_names)
        self.before_step(groups)

        running = match_names(
            (x.name for x in self.spec.running), dict(self._model.named_buffers())
        )
        self._running_places = {
            name: members.place_of_buffer(self._model, path) for name, path in running.items()
        }
        tensors |= {n: getattr(module, key) for n, (module, key) in self._running_places.items()}
        places = {group["name"]: place for place, group in enumerate(groups)}
        return ResolvedGroups(self.spec, tensors, [places.get(x.name) for x in self.spec.groups])

    def _declared(self, group: ParamGroup) -> Group:
        """The manifest's group of the same name."""
        groups = self.spec.groups
        return next((x for x in groups if x.name == group.get("name")), groups[-1])

    def _was_cast_or_resized(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        return any(
            (dtypes.name_of(tensors[x.name]), tensors[x.name].shape) != (x.dtype, x.shape)
            for x in (*self.spec.parameters, *self.spec.frozen)
            if x.name in tensors
        )

    def _turn_off_foreign_numbers(self, group: ParamGroup) -> None:
        """A stored group may hold numbers of another that torch filled in, such as a momentum."""
        left_off = _numbers_left_off(self._declared(group))
        group |= {key: value for key, value in left_off.items() if key in group}

    def _join_betas(self, group: ParamGroup) -> None:
        """Keep a custom rule's `beta1` and `beta2` equal to the `betas` that schedulers cycle."""

        def read_betas() -> list[float]:
            given = hyperparameters.given_numbers(group, _BETAS, {"betas": _BETAS})
            return list(hyperparameters.as_floats(given).values())

        first = [self._declared(group).hyper[key] for key in _BETAS]
        betas = read_betas()
        has_tuple_changed = betas != self._joined_betas.get(group["name"], first)
        newer = betas if has_tuple_changed else [group[key] for key in _BETAS]
        group |= {"betas": tuple(newer), **dict(zip(_BETAS, newer, strict=True))}
        self._joined_betas[group["name"]] = read_betas()

    def _refuse_other_switches(self, group: ParamGroup) -> None:
        """Refuse a switch that differs from the manifest's, since it would have no effect."""
        declared = self._declared(group)
        for key, fixed in _fixed_switches(declared).items():
            value = group.get(key)
            is_idle = key in DECAY_SWITCHES and not group.get("weight_decay")
            # None stands for the default, and a number is off at 0 too.
            if is_idle or value is None or value == fixed or (not value and fixed in (None, 0)):
                continue
            raise OptgraphError(
                f"the group {declared.name!r} has {key}={value!r}, but its manifest decides "
                f"that it is {fixed!r}; change the manifest. If that came with a loaded "
                f"state, do the same, {KEEP_SETTINGS}"
            )

    def _refuse_other_groups(self, groups: Sequence[ParamGroup]) -> None:
        """Refuse edits of the groups' kinds, precisions and members."""
        for group in groups:
            named, own = kinds.named_by(group), self.algorithm_of(group)
            if named and identity_of(named.formula) != identity_of(own.formula):
                raise OptgraphError("the manifest decides the groups; give a group's kind there")
            if group.get("precision"):
                raise OptgraphError(
                    "the manifest decides the groups; give a group's precision there"
                )
        wanted = {(self.spec.groups[p.group].name, p.name) for p in self.spec.parameters}
        live = {(x.get("name"), name) for x in groups for name in x.get("param_names", ())}
        if live != wanted or len(members.parameters_of(groups)) != len(wanted):
            raise OptgraphError(
                "the manifest decides the groups, but their members have changed; freeze "
                "parameters with requires_grad_, or make a new optimizer"
            )


def resolve_for_model(
    model: torch.nn.Module, manifest: Document, first_names: Mapping[int, str]
) -> Spec:
    """The manifest's spec for the model as it is now.

    `first_names` has, by `id`, the names that parameters keep. Pruning for instance renames them.
    """
    tensors = members.tensors_of(model)
    for name, tensor in tensors.items():
        refuse_lazy(name, tensor)
    owners = {first_names.get(id(p), name): p for name, p in model.named_parameters()}
    trained = {name: p for name, p in owners.items() if p.requires_grad}
    if not trained:
        raise OptgraphError("the model has no parameter that requires a gradient")
    names = {id(parameter): name for name, parameter in owners.items()}
    ties = {n: names[id(x)] for n, x in tensors.items() if id(x) in names and n not in owners}
    persistent = set(map(id, model.state_dict(keep_vars=True).values()))
    buffers = {name: buffer for name, buffer in model.named_buffers() if id(buffer) in persistent}
    host = host_tensors(trained, buffers, ties)
    idle = host_tensors({}, {name: p for name, p in owners.items() if name not in trained})
    return read_manifest(manifest, replace(host, idle=idle.frozen, is_loaded=True))


def _numbers_as_in_torch(group: Group) -> dict[str, object]:
    """A manifest's numbers with tuples such as `betas`. A custom rule keeps their parts too."""
    algorithm = algorithm_of(group)
    numbers: dict[str, object] = dict(group.hyper)
    for key, parts in algorithm.definition.tuples(group.hyper).items():
        numbers[key] = tuple(group.hyper.get(part) for part in parts)
        if algorithm.kind != "custom":
            numbers = {name: value for name, value in numbers.items() if name not in parts}
    return numbers


def _numbers_left_off(group: Group) -> dict[str, object]:
    """The numbers that its rule could have and has not, such as SGD's momentum, as they are off."""
    definition = algorithm_of(group).definition
    optional = {key: definition.settings[key] for key in definition.choices()}
    return {
        key: setting.default
        for key, setting in optional.items()
        if isinstance(setting, Number) and not setting.parts and key not in group.hyper
    }


def _fixed_switches(group: Group) -> dict[str, object]:
    """The keys by which a class's groups choose what this manifest has chosen, with its values."""
    algorithm = algorithm_of(group)
    assert group.rule
    sampling = {key: x for key, x in algorithm.arguments.items() if key == "slice_p"}
    # A saved group does not always name this switch.
    caution = {key: x for key, x in group.rule.switches.items() if key == "cautious"}
    return caution | algorithm.group_switches(group.rule) | _numbers_left_off(group) | sampling

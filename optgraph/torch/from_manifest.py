"""`optgraph.torch.Optimizer`."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.compiler import optimizers
from optgraph.compiler.optimizers import definition
from optgraph.format.spec import Group, Spec
from optgraph.manifest.document import Document
from optgraph.manifest.host import host_tensors
from optgraph.manifest.resolve import ManifestSource, read_document, read_manifest
from optgraph.manifest.torch_names import match_names
from optgraph.torch.checkpoint.model_export import require_module
from optgraph.torch.checkpoint.saved_settings import KEEP_SETTINGS, OF_DECAY
from optgraph.torch.groups import hyperparameters as _numbers
from optgraph.torch.groups import kinds as _kinds
from optgraph.torch.groups.description import Description, describe, merged_precision, own_precision
from optgraph.torch.memory.tensors import refuse_lazy
from optgraph.torch.optimizer import Base
from optgraph.torch.stepping.binding import Binding

_BETAS = ("beta1", "beta2")
_JOINED = {"betas": _BETAS}


class Optimizer(Base):
    """All that a manifest can say, for a model. The manifest may leave the tensors to the model.

    It has a parameter group for each of the manifest's, and takes a scheduler only if the manifest
    has no schedule. The keys of `precision` override the manifest's.
    """

    # Pickles then name the public module, which stays where it is.
    __module__ = "optgraph.torch"
    _OWN = ("name", "param_names", "precision", "kind")

    def __init__(
        self,
        model: torch.nn.Module,
        manifest: ManifestSource,
        *,
        precision: Mapping[str, Any] | None = None,
        in_backward: bool = False,
        norm_group: Any = None,
    ) -> None:
        require_module(model)
        # Read once, since a cast resolves it again.
        document = read_document(manifest)
        if precision is not None and isinstance(content := document.content, dict):
            merged = merged_precision(content.get("precision"), precision)
            document = replace(document, content=content | {"precision": merged})
        spec, tensors = _resolve(model, document, {}), _tensors(model)
        if not spec.optimizer:
            raise OptgraphError("the manifest has no `optimizer`")
        # torch's states have no names, so a group must list its members in the model's order.
        places = {id(tensor): place for place, tensor in enumerate(model.parameters())}
        listed = sorted(spec.parameters, key=lambda p: places.get(id(tensors[p.name]), len(places)))
        groups = []
        for index, group in enumerate(spec.groups):
            members = [(p.name, tensors[p.name]) for p in listed if p.group == index]
            numbers: dict[str, Any] = dict(group.hyper)
            rule = optimizers.of_group(group)
            for key, parts in rule.tuples(group.hyper).items():
                take = numbers.get if rule.kind == "custom" else numbers.pop
                numbers[key] = tuple(take(part, None) for part in parts)
            groups += [{"params": members, "name": group.name, **numbers}] * bool(members)
        defaults = {
            key: value for key, value in groups[-1].items() if key not in ("params", "name")
        }
        settings = {"model": model, "manifest": document, "spec": spec}
        lacking = [defaults.keys() - group.keys() for group in groups]
        super().__init__(groups, defaults, settings, in_backward, norm_group)
        # torch has filled each group from the last, which may be of another kind.
        for filled, keys in zip(self.param_groups, lacking, strict=True):
            for key in keys if self._record_of(filled) is not self._record_of(groups[-1]) else ():
                del filled[key]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups if "_settings" in state else ():
            self._turn_off(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # torch's constructor adds the manifest's own groups through here.
        names = {self._overall_spec.groups[p.group].name for p in self._overall_spec.parameters}
        if len(self.param_groups) >= len(names):
            raise OptgraphError(
                "the manifest decides the groups, so add_param_group is not supported"
            )
        super().add_param_group(param_group)
        self._turn_off(param_group)

    @property
    def _overall_spec(self) -> Spec:
        spec: Spec = self._settings["spec"]
        return spec

    def _fixed_switches(self) -> list[dict[str, bool]]:
        rules = {group.name: group.rule for group in self._overall_spec.groups if group.rule}
        return [self._record_of(x).to_torch(rules[x["name"]]) for x in self.param_groups]

    def _record_of(self, group: dict[str, Any]) -> definition.Optimizer:
        return optimizers.of_group(self._declared(group))

    def _declared(self, group: dict[str, Any]) -> Group:
        groups = self._overall_spec.groups
        return next((x for x in groups if x.name == group.get("name")), groups[-1])

    def _turn_off(self, group: dict[str, Any]) -> None:
        """torch fills a group with the numbers of another, such as a momentum that it lacks."""
        off = _numbers_left_off(self._declared(group))
        group |= {key: x for key, x in off.items() if key in group}

    def _fit_loaded(self, group: dict[str, Any], is_manifests: bool, keep_settings: bool) -> None:
        if is_manifests:
            self._turn_off(group)
        elif self._overall_spec.schedule and "initial_lr" in group:
            # The manifest's schedule takes over from the scheduler that had set the rate.
            group["lr"] = group.pop("initial_lr")
        for key in _fixed_keys(self._declared(group)) if keep_settings else ():
            group.pop(key, None)

    def _refuse_other_switches(self, group: dict[str, Any]) -> None:
        """They shape the step that the manifest describes, so a group's would have no effect."""
        declared = self._declared(group)
        own = _fixed_keys(declared)
        idle = () if group.get("weight_decay") else OF_DECAY
        for key in (key for key in own if key in group and key not in idle):
            # A number is off at 0 too, and Muon's scaling has its default for None.
            value = group[key]
            if value is not None and value != own[key] and (value or own[key] not in (None, 0)):
                raise OptgraphError(
                    f"the group {declared.name!r} has {key}={value!r}, but its manifest decides "
                    f"that it is {own[key]!r}; change the manifest. If that came with a loaded "
                    f"state, do the same, {KEEP_SETTINGS}"
                )

    @functools.cached_property
    def _switch_keys(self) -> dict[str | None, tuple[str, ...]]:
        """By a group's name."""
        return {x.name: ("kind", *_fixed_keys(x)) for x in self._overall_spec.groups}

    def _outline(self, members: list[Any]) -> list[Any]:
        keys = self._switch_keys
        switches = [[*map(x.get, keys.get(x.get("name"), ()))] for x in self.param_groups]
        return [*super()._outline(members), switches]

    def _members(self) -> list[Any]:
        homes = self._settings.get("statistics", {}).values()
        return super()._members() + [getattr(module, key, None) for module, key in homes]

    def _ready(self) -> tuple[Binding, list[Any]] | None:
        self._join_betas()
        return super()._ready()

    def _join_betas(self) -> None:
        """A custom rule's `beta1` and `beta2` are also `betas`, which schedulers cycle."""
        for group in self.param_groups if self._overall_spec.optimizer == "custom" else ():
            if "betas" in group and self._record_of(group).kind == "custom":
                joined = self._settings.setdefault("betas", {})
                betas, own = _numbers.read(group, _BETAS, _JOINED), [group[key] for key in _BETAS]
                newer = (
                    own if betas == joined.get(group["name"], self._first_betas(group)) else betas
                )
                group |= {"betas": tuple(newer), **dict(zip(_BETAS, newer, strict=True))}
                joined[group["name"]] = _numbers.read(group, _BETAS, _JOINED)

    def _first_betas(self, group: dict[str, Any]) -> list[float]:
        hyper = next(x.hyper for x in self._overall_spec.groups if x.name == group["name"])
        return [hyper[key] for key in _BETAS]

    def _describe(self) -> Description | None:
        model, spec = self._settings["model"], self._overall_spec
        self._refuse_other_members()
        for group in self.param_groups:
            self._refuse_other_switches(group)
        tensors = _tensors(model)
        # The parameters are those of the groups, even while a model has swapped them. Only one
        # that was on the meta device is taken from the model again.
        for group in self.param_groups:
            pairs = zip(group["param_names"], group["params"], strict=True)
            group["params"][:] = [tensors.get(name, x) if x.is_meta else x for name, x in pairs]
            tensors |= zip(group["param_names"], group["params"], strict=True)
        listed = (
            (t, tensors[t.name]) for t in (*spec.parameters, *spec.frozen) if t.name in tensors
        )
        if any((dtypes.name_of(x), x.shape) != (t.dtype, t.shape) for t, x in listed):
            names = dict(zip(map(id, self._parameters()), self._parameter_names(), strict=True))
            spec = self._settings["spec"] = _resolve(model, self._settings["manifest"], names)
        self._join_betas()
        homes = self._settings["statistics"] = _statistics(model, spec)
        tensors |= {name: getattr(module, key) for name, (module, key) in homes.items()}
        places = {group["name"]: place for place, group in enumerate(self.param_groups)}
        groups = [places.get(group.name) for group in spec.groups]
        return describe(spec, tensors, self._averaged_buffers(), self._is_dormant, groups)

    def _refuse_other_members(self) -> None:
        wanted = {
            (self._overall_spec.groups[p.group].name, p.name) for p in self._overall_spec.parameters
        }
        live = {
            (x.get("name"), name) for x in self.param_groups for name in x.get("param_names", ())
        }
        named = ((_kinds.named_by(x), self._record_of(x)) for x in self.param_groups)
        if any(given and given.formula != own.formula for given, own in named):
            raise OptgraphError("the manifest decides the groups; give a group's kind there")
        if any(map(own_precision, self.param_groups)):
            raise OptgraphError("the manifest decides the groups; give a group's precision there")
        if live != wanted or len(self._parameters()) != len(wanted):
            raise OptgraphError(
                "the manifest decides the groups, but their members have changed; freeze "
                "parameters with requires_grad_, or make a new optimizer"
            )


def _numbers_left_off(group: Group) -> dict[str, Any]:
    """Those that its rule could have and has not, such as SGD's momentum, with their off values."""
    rule = optimizers.of_group(group)
    optional = {key: rule.settings[key] for key in rule.choices()}
    numbers = {key: x for key, x in optional.items() if isinstance(x, definition.Number)}
    return {k: x.default for k, x in numbers.items() if not x.parts and k not in group.hyper}


def _fixed_keys(group: Group) -> dict[str, Any]:
    """The keys of a parameter group by which the classes choose what a manifest has chosen."""
    rule = optimizers.of_group(group)
    assert group.rule
    sampling = {key: x for key, x in rule.torch_defaults.items() if key == "slice_p"}
    return rule.to_torch(group.rule) | _numbers_left_off(group) | sampling


def _tensors(model: Any) -> dict[str, Any]:
    return dict(model.named_buffers()) | dict(model.named_parameters(remove_duplicate=False))


def _statistics(model: Any, spec: Spec) -> dict[str, tuple[Any, str]]:
    """The module and key of each running state that is a buffer of the model."""
    names = match_names((running.name for running in spec.running), dict(model.named_buffers()))
    paths = {name: path.rpartition(".") for name, path in names.items()}
    return {name: (model.get_submodule(path), key) for name, (path, _, key) in paths.items()}


def _resolve(model: Any, manifest: Document, first_names: dict[int, str]) -> Spec:
    """By `id`, parameters keep their `first_names`, which pruning for instance changes."""
    tensors = _tensors(model)
    owners = {first_names.get(id(p), name): p for name, p in model.named_parameters()}
    for name, tensor in tensors.items():
        refuse_lazy(name, tensor)
    if not any(parameter.requires_grad for parameter in owners.values()):
        raise OptgraphError("the model has no parameter that requires a gradient")
    names = {id(parameter): name for name, parameter in owners.items()}
    ties = {n: names[id(x)] for n, x in tensors.items() if id(x) in names and n not in owners}
    persistent = set(map(id, model.state_dict(keep_vars=True).values()))
    buffers = {name: buffer for name, buffer in model.named_buffers() if id(buffer) in persistent}
    host = host_tensors({n: p for n, p in owners.items() if p.requires_grad}, buffers, ties)
    idle = host_tensors({}, {name: p for name, p in owners.items() if not p.requires_grad})
    return read_manifest(manifest, replace(host, idle=idle.frozen, is_loaded=True))

"""The optimizer for `attach(trainer, manifest)`, in which the trainer fills what is left out.

The trainer's numbers differ between its groups, as its weight decay does. So each of the manifest's
groups is cut into a piece for each of the trainer's, which lists its tensors by name:

    {match: "head.*", lr: 0.01}     {match: [head.weight], lr: 0.01, weight_decay: 0.1, ...}
                                    {match: [head.bias], lr: 0.01, weight_decay: 0, ...}
"""

import collections
import glob
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import TrainingArguments

from optgraph import optimizers
from optgraph.base.errors import OptgraphError, listing
from optgraph.format.spec import DEFAULT_GROUP, Spec
from optgraph.language.definition import Definition
from optgraph.manifest import schema
from optgraph.manifest.resolve import ManifestSource, read_document
from optgraph.manifest.stored_layers import is_for_hidden_layers
from optgraph.torch.aliases import ParamGroup
from optgraph.torch.from_manifest import Optimizer
from optgraph.torch.groups import kinds, members
from optgraph.torch.groups.from_arguments import with_long_forms
from optgraph.torch.groups.from_manifest import resolve_for_model
from optgraph.torch.groups.layers import hidden_matrices
from optgraph.torch.optimizer import FusedOptimizer
from optgraph.torch.trainers.attach import numbers
from optgraph.torch.trainers.attach.numbers import AS_ADAMW, RATE_RULE

_ARGUMENTS_OF_OPTIMIZER = ("precision", "in_backward", "norm_group")


class _Piece(NamedTuple):
    """What the tensors of one new group share. The groups are in the order of these fields."""

    # The index of the manifest's group, among those that are not frozen.
    group: int
    is_left_to_adamw: bool
    batch_axes: int
    # The index of the trainer's group.
    stock: int


class FromManifest:
    """Makes an `Optimizer`. Whatever the manifest says keeps the meaning that it has elsewhere."""

    def __init__(self, manifest: ManifestSource, given: Mapping[str, Any]) -> None:
        if own := [key for key in given if key not in (*kinds.OPTIMIZER_ARGUMENTS, "precision")]:
            raise OptgraphError(f"attach: with a manifest, give {listing(own)} in the manifest")
        document = read_document(manifest)
        content = document.content
        if isinstance(content, dict) and "optimizer" not in content:
            document = replace(document, content=content | {"optimizer": "adamw"})
        self._document, self._manifest = document, schema.validate(document)
        #: The manifest's own keys, such as `clip`, with their values.
        self.sections = self._manifest.given()
        self.replaced_numbers: dict[str, float] = {}

    def make(
        self,
        stock: torch.optim.Optimizer,
        model: nn.Module,
        args: TrainingArguments,
        settings: Mapping[str, Any],
    ) -> FusedOptimizer:
        """Returns the optimizer in the place of the trainer's. `settings` win over the manifest."""
        if has_others(stock.param_groups, model):
            raise OptgraphError(
                "the trainer has parameters outside its model, such as a loss's, and a manifest "
                "covers only the model; give attach a kind and its settings instead"
            )
        spec = resolve_for_model(model, self._document, first_names={})
        # The file's tensors have been checked against the model's, which now take their place.
        content = dict(self._document.content)
        for key in ("model", "parameters"):
            content.pop(key, None)
        content["optimizer"] = self._with_full_path(content["optimizer"])
        content["groups"] = self._groups(spec, stock.param_groups, model, args)
        arguments = {key: settings[key] for key in _ARGUMENTS_OF_OPTIMIZER if key in settings}
        sections = {key: x for key, x in settings.items() if key not in arguments}
        return Optimizer(model, _with_sections(content, sections), **arguments)

    def _groups(
        self, spec: Spec, stock: list[ParamGroup], model: nn.Module, args: TrainingArguments
    ) -> list[dict[str, Any]]:
        """Returns the manifest's new groups. What the trainer would not train is frozen."""
        tensors = members.tensors_of(model)
        stock_of = {id(p): place for place, group in enumerate(stock) for p in group["params"]}
        trained = [p for p in spec.parameters if id(tensors[p.name]) in stock_of]
        is_split = is_for_hidden_layers(optimizers.of_group(spec.groups[-1]))
        hidden = hidden_matrices(model) if is_split else {}
        pieces = collections.defaultdict[_Piece, list[str]](list)
        for parameter in trained:
            key = id(tensors[parameter.name])
            # A tensor that one of the manifest's own groups has chosen keeps that group's rule.
            is_free = is_split and parameter.group == spec.default_group
            is_left_to_adamw = is_free and key not in hidden
            batch_axes = hidden.get(key, 0) if is_free else 0
            piece = _Piece(parameter.group, is_left_to_adamw, batch_axes, stock_of[key])
            pieces[piece].append(glob.escape(parameter.name))

        groups = _frozen_groups(model, stepped_ids={id(tensors[p.name]) for p in trained})
        counts = collections.Counter[int]()
        for piece in sorted(pieces):
            counts[piece.group] += 1
            name = spec.groups[piece.group].name
            if counts[piece.group] > 1 or name == DEFAULT_GROUP:
                name += f"/{counts[piece.group]}"
            settings = self._settings_of(piece, spec, stock[piece.stock], args)
            groups.append(settings | {"name": name, "match": pieces[piece]})
        return groups

    def _settings_of(
        self, piece: _Piece, spec: Spec, stock: ParamGroup, args: TrainingArguments
    ) -> dict[str, Any]:
        """Returns a new group's keys: the manifest's own, and the trainer's for the rest."""
        rule = optimizers.of_group(spec.groups[piece.group])
        filled = numbers.numbers_for(rule, stock, args)
        if piece.is_left_to_adamw:
            adamw = numbers.numbers_for(optimizers.find("adamw"), stock, args)
            return {"kind": "adamw"} | adamw | self._shared_with_adamw(rule, filled.keys())
        written, given = self._written(piece.group)
        if RATE_RULE in rule.settings and "lr" not in given:
            filled[RATE_RULE] = AS_ADAMW
        if piece.batch_axes:
            filled["batch_axes"] = piece.batch_axes
        return {key: value for key, value in filled.items() if key not in given} | written

    def _shared_with_adamw(self, rule: Definition, common: Iterable[str]) -> dict[str, Any]:
        """Returns what the manifest gives its matrix rule, and what holds for AdamW's part too.

        `common` names the rule's numbers that mean the same as AdamW's.
        """
        usual = self._manifest.optimizer
        assert usual
        given = usual.settings() | (usual.hyperparameters or {})
        keys = {*common, *numbers.SHARED_SWITCHES} & optimizers.find("adamw").settings.keys()
        if RATE_RULE in rule.settings and given.get(RATE_RULE) != AS_ADAMW:
            keys.discard("lr")  # Muon's original rate is no rate for AdamW.
        return {key: value for key, value in given.items() if key in keys}

    def _written(self, place: int) -> tuple[dict[str, Any], set[str]]:
        """Returns a group as the manifest has it, and the settings that it has or inherits."""
        usual = self._manifest.optimizer
        assert usual
        sections, texts = self._manifest.groups or (), self._document.content.get("groups") or ()
        pairs = zip(sections, texts, strict=True)
        entries = [(section, text) for section, text in pairs if not section.frozen]
        if place == len(entries):
            return {}, _keys_of(usual)
        section, text = entries[place]
        inherits = section.graph is None and section.kind in (None, usual.kind)
        written = {key: value for key, value in text.items() if key != "ndim"}
        given = _keys_of(section) | (_keys_of(usual) if inherits else set())
        return self._with_full_path(written), given

    def _with_full_path(self, section: Any) -> Any:
        """A rule's file is relative to the manifest's, and the new manifest is in no folder."""
        if isinstance(section, dict) and isinstance(section.get("graph"), str):
            return section | {"graph": self._document.folder / section["graph"]}
        return section


def has_others(groups: Sequence[ParamGroup], model: nn.Module) -> bool:
    """Whether the groups have parameters that lie outside the model."""
    return not set(map(id, members.parameters_of(groups))) <= set(map(id, model.parameters()))


def _frozen_groups(model: nn.Module, stepped_ids: set[int]) -> list[dict[str, Any]]:
    """Returns a group of the parameters that take no step, if there are any."""
    patterns = [
        glob.escape(name)
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and id(parameter) not in stepped_ids
    ]
    return [{"name": "/frozen", "match": patterns, "frozen": True}] if patterns else []


def _keys_of(section: schema.Settings) -> set[str]:
    return {*section.settings(), *(section.hyperparameters or ())}


def _with_sections(content: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a manifest with the arguments that every class has, in the place of its own."""
    sections = with_long_forms({key: value for key, value in given.items() if value is not None})
    if "max_grad_norm" in given:  # Even a limit of None replaces the manifest's clip.
        content = {key: value for key, value in content.items() if key != "clip"}
    if given.get("ema_decay") is not None:
        average = content.get("ema") or {}
        if not isinstance(average, dict):
            raise OptgraphError("attach: the manifest has a list of averages; give each its decay")
        sections["ema"] = average | sections["ema"]
    return content | sections

"""The optimizer for `attach(trainer, kind)`, which is one of the classes of `optgraph.torch`."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import nn
from transformers import TrainingArguments

import optgraph.torch
from optgraph import optimizers
from optgraph.base.errors import OptgraphError, checked, suggestion
from optgraph.format import values
from optgraph.language.definition import Definition
from optgraph.manifest.stored_layers import is_for_hidden_layers
from optgraph.torch.algorithm import BUILT_IN
from optgraph.torch.aliases import ParamGroup
from optgraph.torch.groups.layers import hidden_matrices
from optgraph.torch.optimizer import FusedOptimizer
from optgraph.torch.trainers.attach import numbers
from optgraph.torch.trainers.attach.numbers import AS_ADAMW, RATE_RULE

# What AdamW shares with a matrix rule, besides the rate and the decay.
_SHARED_WITH_ADAMW = ("betas", "eps", *numbers.SHARED_SWITCHES)
_KEYS_OF_TORCHS_ADAMW = {"params", "param_names", *torch.optim.AdamW([torch.zeros(1)]).defaults}


class FromKind:
    """Makes a rule's class, with a parameter group for each of the trainer's.

    A matrix rule divides each of those into hidden matrices, and the rest for AdamW.
    """

    def __init__(self, rule: Definition, given: Mapping[str, Any]) -> None:
        self._rule, self._class = rule, _class_of(rule)
        #: It has no manifest, and so none of a manifest's keys.
        self.sections: dict[str, Any] = {}
        self._is_split = is_for_hidden_layers(rule)
        self._arguments = inspect.signature(self._class).parameters.keys() - {"params"}
        known = self._arguments | ({"cautious"} & rule.settings.keys())
        if self._is_split:
            known |= {"betas", "eps", "weight_decay"}
        if unknown := [key for key in given if key not in known]:
            hint = suggestion(unknown[0], known) or f"; it takes {', '.join(sorted(known))}"
            raise OptgraphError(f"attach: {rule.name} has no setting {unknown[0]!r}{hint}")

        # Muon's original rate is no rate for AdamW, which then keeps the trainer's.
        self._has_own_rate = "lr" in given and given.get(RATE_RULE, AS_ADAMW) != AS_ADAMW
        replaced = ["weight_decay"] if self._has_own_rate else ["lr", "weight_decay"]
        #: The trainer makes its groups with these numbers, since only it knows where they apply.
        self.replaced_numbers = {
            key: checked(key, given[key], values.NOT_NEGATIVE) for key in replaced if key in given
        }

    def make(
        self,
        stock: torch.optim.Optimizer,
        model: nn.Module,
        args: TrainingArguments,
        settings: Mapping[str, Any],
    ) -> FusedOptimizer:
        """Returns the optimizer in the place of the trainer's. `settings` win over that one's."""
        if self._is_split:
            groups = self._split_groups(stock, model, args, settings)
        else:
            # Even an empty group stays, so that a checkpoint of the trainer's AdamW fits.
            groups = [
                self._group_of_rule(x, x["params"], args, settings) for x in stock.param_groups
            ]
        _name_parameters(groups, model)

        # Some schedulers read the rate from the optimizer's `defaults`.
        rate = numbers.numbers_for(self._rule, stock.defaults, args).get("lr")
        arguments = {RATE_RULE: AS_ADAMW} | ({} if rate is None else {"lr": rate}) | dict(settings)
        if self._has_own_rate and args.learning_rate:
            # A scheduler's `min_lr` belongs to the trainer's rate. The groups hold Muon's own.
            arguments["lr"] = args.learning_rate
        return self._class(groups, **{k: x for k, x in arguments.items() if k in self._arguments})

    def _split_groups(
        self,
        stock: torch.optim.Optimizer,
        model: nn.Module,
        args: TrainingArguments,
        settings: Mapping[str, Any],
    ) -> list[ParamGroup]:
        hidden, of_rule, of_adamw = hidden_matrices(model), [], []
        shared = {key: settings[key] for key in _SHARED_WITH_ADAMW if key in settings}
        for group in stock.param_groups:
            matrices = [p for p in group["params"] if hidden.get(id(p)) == 0]
            stacks = [p for p in group["params"] if hidden.get(id(p)) == 1]
            others = [p for p in group["params"] if id(p) not in hidden]
            of_rule.append(self._group_of_rule(group, matrices, args, settings))
            of_rule.append(self._group_of_rule(group, stacks, args, settings) | {"batch_axes": 1})
            adamw = numbers.numbers_for(optimizers.find("adamw"), group, args) | shared
            of_adamw.append({"params": others, "kind": "adamw", **_labels_of(group), **adamw})
        return [group for group in (*of_rule, *of_adamw) if group["params"]]

    def _group_of_rule(
        self,
        stock: ParamGroup,
        parameters: Sequence[torch.Tensor],
        args: TrainingArguments,
        settings: Mapping[str, Any],
    ) -> ParamGroup:
        own = numbers.numbers_for(self._rule, stock, args)
        # What the group lacks, it gets from the class's arguments.
        own = {k: x for k, x in own.items() if k not in settings or k in self.replaced_numbers}
        if self._has_own_rate and args.learning_rate:
            own["lr"] = settings["lr"] * (stock["lr"] / args.learning_rate)
        if "cautious" in settings:
            own["cautious"] = settings["cautious"]
        return {"params": list(parameters), **_labels_of(stock), **own}


def _class_of(rule: Definition) -> Callable[..., FusedOptimizer]:
    if rule.kind in BUILT_IN:
        return cast(type[FusedOptimizer], getattr(optgraph.torch, BUILT_IN[rule.kind].name))
    return optgraph.torch.optimizer_class(rule)


def _labels_of(stock: ParamGroup) -> ParamGroup:
    """Returns the keys that a subclass of Trainer has added to a group, such as a name."""
    return {key: value for key, value in stock.items() if key not in _KEYS_OF_TORCHS_ADAMW}


def _name_parameters(groups: Sequence[ParamGroup], model: nn.Module) -> None:
    """Gives each group `param_names`. The weights of a loss are in no model, and get a number."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    spare_names = (f"outside_model.{number}" for number in itertools.count())
    for group in groups:
        group["param_names"] = [names.get(id(p)) or next(spare_names) for p in group["params"]]

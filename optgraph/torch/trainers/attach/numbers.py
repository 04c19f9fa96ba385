"""What the numbers of `TrainingArguments` mean for a rule other than the trainer's AdamW."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from transformers import TrainingArguments

from optgraph.base.errors import warn
from optgraph.language.definition import Definition
from optgraph.torch.aliases import ParamGroup

# Muon's update then has the size of AdamW's, so that one rate serves both.
RATE_RULE, AS_ADAMW = "adjust_lr_fn", "match_rms_adamw"
# If a matrix rule is given one of these, so is the AdamW beside it.
SHARED_SWITCHES = ("cautious", "maximize")
# The `lr` of these is a factor of a step size that they find, and AdamW's rate would stall them.
_RELATIVE_RATES = ("prodigy", "adadelta", "adafactor")
# The names that `TrainingArguments` has for a group's numbers.
ARGUMENT_NAMES = {
    "lr": "learning_rate",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
}


def is_chosen(args: TrainingArguments, name: str) -> bool:
    """Whether the user has changed an argument. A subclass may have its own default."""
    default = next(field.default for field in dataclasses.fields(args) if field.name == name)
    return bool(getattr(args, name) != default)


def numbers_for(rule: Definition, stock: ParamGroup, args: TrainingArguments) -> dict[str, Any]:
    """Returns those numbers of a group of the trainer's AdamW that the rule has a use for."""
    defaults = rule.defaults()
    numbers: dict[str, Any] = {x: stock[x] for x in ("lr", "weight_decay") if x in defaults}
    if rule.kind in _RELATIVE_RATES and not is_chosen(args, "learning_rate"):
        del numbers["lr"]
    if isinstance(defaults.get("betas"), tuple) and len(defaults["betas"]) >= 2:
        numbers["betas"] = (*stock["betas"], *defaults["betas"][2:])
    elif "beta1" in defaults and "beta2" in defaults:
        numbers["beta1"], numbers["beta2"] = stock["betas"]
    # Muon's `eps` is the least norm of a matrix, and Adafactor's is a pair. Neither is Adam's.
    if isinstance(defaults.get("eps"), float) and RATE_RULE not in defaults:
        numbers["eps"] = stock["eps"]
    # Only a subclass of Trainer turns these on.
    return numbers | {key: True for key in ("amsgrad", "maximize") if stock.get(key)}


def warn_of_unused(
    args: TrainingArguments, offered: Iterable[ParamGroup], made: Iterable[ParamGroup]
) -> None:
    """Warns of each number that the user has chosen, that was `offered`, and that no group has."""
    lost = _numbers_in(offered) - _numbers_in(made)
    for key, name in ARGUMENT_NAMES.items():
        if is_chosen(args, name) and (key, getattr(args, name)) in lost:
            warn(
                f"TrainingArguments' {name} of {getattr(args, name):g} is ignored, since attach "
                "was given another value, or a rule that has no such setting"
            )
    if args.optim_args:
        warn("TrainingArguments' optim_args is ignored; give such settings to attach itself")


def _numbers_in(groups: Iterable[ParamGroup]) -> set[tuple[str, float]]:
    found: set[tuple[str, float]] = set()
    for group in groups:
        numbers = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        present = (key for key in ARGUMENT_NAMES if isinstance(numbers.get(key), float | int))
        found.update((key, numbers[key]) for key in present)
    return found

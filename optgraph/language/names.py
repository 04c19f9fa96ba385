"""The names that a rule's states and settings may have."""

import re
from collections.abc import Collection, Iterable, Mapping

from optgraph.format import values
from optgraph.format.contract import NEXT
from optgraph.format.spec import Rule
from optgraph.language.declarations import DeclarationError, Number, Switch
from optgraph.language.function import GIVEN, IS_TALL, WITHOUT

# The step's own slots, and the words that begin the names of its other inputs.
_STEP_SLOTS = {"master", "ema", "running", "stat", "count", "hyper", "slot", "has_grad"}
# The numbers of the step itself. A rule may have its own warm-up where there is no schedule.
_STEP_NUMBERS = {*values.RANGES, "grad_scale", "lr_factor"} - {"lr", "warmup_steps"}
# The keys that a group has in a manifest, in a running state or in PyTorch.
_GROUP_KEYS = {
    *("kind", "name", "match", "ndim", "frozen", "precision", "convention", "batch_axes"),
    *("graph", "hyperparameters", "hidden_states", "memory_buffers", "row_states"),
    *("column_states", "param_states", "scalar_states", "overall_states", "tensors", "params"),
    *("optgraph", "param_names", "initial_lr", "capturable", "differentiable", "self"),
    *("max_grad_norm", "skip_nonfinite", "in_backward", "norm_group", "split_rows"),
}


def stored_name(argument: str, arguments: Collection[str]) -> str:
    """The name under which a state is stored: its own, or with "_" added if the step has that."""
    word = argument
    is_taken = word in _STEP_SLOTS or word in _GROUP_KEYS or word == "lr"
    # A graph gives such names to its outputs and to the values between its nodes.
    is_taken |= word.removeprefix(NEXT) in arguments and word.startswith(NEXT)
    is_taken |= word == f"{NEXT}param" or re.fullmatch(r"val_\d+", word) is not None
    while is_taken:
        word += "_"
        is_taken = word in arguments
    return word


def check_settings(settings: Mapping[str, Number | Switch], states: Iterable[str]) -> None:
    """Raise `DeclarationError` for a setting whose name already means something else."""
    used = {*GIVEN, *states}
    for key, setting in settings.items():
        parts = setting.parts if isinstance(setting, Number) else ()
        if key == "lr" and (not isinstance(setting, Number) or parts or setting.may_be_off):
            raise DeclarationError("'lr' is the learning rate; give it one number as its default")
        # In JSON a rule's switches stand beside its fields.
        if isinstance(setting, Switch) and key in (*Rule.__annotations__, IS_TALL, WITHOUT):
            raise DeclarationError(f"a switch cannot be called {key!r}; choose another name")
        for name in (key, *parts):
            is_of_the_step = name in _STEP_NUMBERS or name.startswith(values.MILESTONE)
            if name in used or name in _GROUP_KEYS or is_of_the_step or name.startswith("_"):
                raise DeclarationError(f"the name {name!r} is taken; choose another for {key!r}")
            used.add(name)

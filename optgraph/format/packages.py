"""Which package saved a PyTorch optimizer's state, so that a refusal can name it."""

from collections.abc import Mapping, Sequence
from typing import Any

from optgraph.format.contract import SHARED

# Keys of a parameter's state which hold its moments in a form that no rule of ours reads.
_UNREADABLE = {
    "state1": "bitsandbytes",
    "__bnb_optimizer_quant_state__": "bitsandbytes",
    "projector": "galore-torch",
}
# The keys by which a package's parameter groups are known. The first that fit decide.
_GROUP_KEYS = [
    ("optimi", {"setup", "kahan_sum"}),
    ("schedulefree", {"weight_lr_power", "k"}),
    ("prodigyopt", {"d_numerator", "d_coef"}),
    ("dadaptation", {"numerator_weighted"}),
    ("pytorch_optimizer", {"weight_decouple"}),
    ("pytorch_optimizer", {"max_precondition_dim", "normalize_gradient"}),
    ("transformers", {"relative_step", "scale_parameter", "clip_threshold"}),
    ("came_pytorch", {"clip_threshold", "betas"}),
    ("timm", {"clip_exp", "decoupled"}),
]
# Keys of the `state_dict` that ZeRO wraps around an optimizer's, and of its file.
_OF_DEEPSPEED = {"base_optimizer_state", "ds_version"}


def is_ours(groups: Sequence[Mapping[str, Any]]) -> bool:
    """Whether optgraph saved these parameter groups.

    Ask this first, since our groups may have the same keys as those of the class that they follow.
    """
    return any(SHARED in group for group in groups)


def of_group(group: Mapping[str, Any]) -> str | None:
    """The package that a parameter group's keys point to, if any."""
    return next((name for name, keys in _GROUP_KEYS if keys <= group.keys()), None)


def of_unreadable(state: Mapping[str, Any]) -> str | None:
    """The package in whose own form a parameter's state holds its moments, if any."""
    return next((name for key, name in _UNREADABLE.items() if key in state), None)


def of_state_dict(content: Mapping[str, Any]) -> str | None:
    """The other package that saved an optimizer's `state_dict`, if that can be told."""
    if "param_groups" not in content:
        return "DeepSpeed" if content.keys() & _OF_DEEPSPEED else None
    if is_ours(content["param_groups"]):
        return None
    states = (x for x in content.get("state", {}).values() if isinstance(x, Mapping))
    names = [*map(of_unreadable, states), *map(of_group, content["param_groups"])]
    return next(filter(None, names), None)

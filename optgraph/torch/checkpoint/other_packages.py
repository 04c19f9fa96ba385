"""The saved states of the classes that we follow, where their packages use other keys than ours."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch

from optgraph.base.errors import OptgraphError
from optgraph.format import packages
from optgraph.format.contract import SHARED, Role
from optgraph.optimizers.prodigy import LEFT_OUT
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import ParamGroup, State, States
from optgraph.torch.state.sampling import spread

# The states of one group's parameters, which a translation changes in place.
Members: TypeAlias = Mapping[torch.Tensor, State]

# optimi's remainder of a 16-bit weight. It waits under a key of its own for the model's weights.
# No state of a user's rule can have a dot in its name.
_COMPENSATION = "optimi.compensation"


def translated(
    saved: Sequence[ParamGroup],
    live: Sequence[ParamGroup],
    algorithms: Sequence[Algorithm],
    states: States,
) -> list[ParamGroup]:
    """The saved groups in our form. `states` are by parameter, and change to match."""
    groups = [dict(group) for group in saved]
    if packages.is_ours(groups):
        return groups
    for group, own, algorithm in zip(groups, live, algorithms, strict=False):
        members = {p: states[p] for p in own["params"] if states.get(p)}
        package = packages.of_group(group)
        if translate := _TRANSLATIONS.get((package, algorithm.kind)):
            translate(group, members)
            group["kind"] = algorithm.kind
        elif package or any(map(packages.of_unreadable, members.values())):
            raise OptgraphError(
                f"{algorithm.kind} does not follow that class, and reads the state of "
                f"{algorithm.followed or 'its own rule'}; load just the model, and start afresh"
            )
    return groups


def add_compensations(states: States) -> None:
    """Make masters of optimi's remainders and their weights, once the model has been loaded."""
    for parameter, state in states.items():
        if isinstance(state, dict) and _COMPENSATION in state:
            weight = parameter.detach().float()
            state["master"] = weight + state.pop(_COMPENSATION).to(weight.device)


def _from_prodigyopt(group: ParamGroup, members: Members) -> None:
    """prodigyopt keeps its sums in each group, and only the sampled elements of `s` and `p0`."""
    sums = {word: float(group.pop(word)) for word in ("d_max", "d_numerator", "k")}
    shared = {Role.OVERALL.of(word): x for word, x in (sums | {"d": float(group["d"])}).items()}
    group[SHARED] = shared
    for key in ("d_denom", "d_hat"):
        group.pop(key, None)
    for parameter, state in members.items():
        every = group.setdefault("slice_p", 1)
        state["s"] = spread(state["s"], parameter, every, 0)
        state["p0"] = spread(state["p0"], parameter, every, LEFT_OUT)
        # With a first beta of 0 it keeps none.
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(state["exp_avg_sq"])


def _from_schedulefree(group: ParamGroup, members: Members) -> None:
    """schedulefree counts steps and weights for a whole group, where we do for each tensor."""
    if not group.keys() >= {"warmup_steps", "betas", "train_mode"} or "decay_at_z" in group:
        raise OptgraphError("of its classes, only AdamWScheduleFree is followed")
    group.pop("scheduled_lr", None)
    counts = {"step": int(group.pop("k"))} | {k: group.pop(k) for k in ("lr_max", "weight_sum")}
    for state in members.values():
        state |= counts


def _from_optimi(group: ParamGroup, members: Members) -> None:
    """optimi counts steps for a whole group, unless it steps during backward."""
    if "beta2" not in group or not all("eps_sq" in x for x in members.values() if "exp_avg" in x):
        raise OptgraphError("of its classes, only StableAdamW is followed")
    group["betas"] = group.pop("beta1"), group.pop("beta2")
    # These say how that optimizer was run, and change no result.
    for key in ("setup", "gradient_release"):
        del group[key]
    steps = int(group.pop("step", 0))
    for parameter, state in members.items():
        for key in ("eps_sq", "mean_square", "group"):
            state.pop(key, None)
        remainder = state.pop("kahan_comp", None)
        if remainder is not None and remainder.is_floating_point() and parameter.itemsize == 2:
            state[_COMPENSATION] = remainder.clone()
        if "exp_avg" in state:
            state.setdefault("step", steps)


def _from_transformers(group: ParamGroup, members: Members) -> None:
    """The factors of transformers' Adafactor lack the axis that they were averaged over."""
    if group["lr"] is None or group["relative_step"]:
        group["lr"] = 1.0
    for state in members.values():
        state.pop("RMS", None)
        if "exp_avg_sq" in state:
            state["variance"] = state.pop("exp_avg_sq")
        if "exp_avg_sq_row" in state:
            state["row_var"] = state.pop("exp_avg_sq_row").unsqueeze(-1)
            state["col_var"] = state.pop("exp_avg_sq_col").unsqueeze(-2)


def _from_timm(group: ParamGroup, members: Members) -> None:
    """The states of timm's Adopt are as ours. Its older versions lack some of a group's keys."""
    for key in ("caution", "corrected_weight_decay"):
        group.setdefault(key, False)


def _from_came_pytorch(group: ParamGroup, members: Members) -> None:
    """The factors of CAME's package lack the axis that they were averaged over."""
    for state in members.values():
        state.pop("RMS", None)
        for theirs, ours in (("exp_avg_sq", "var"), ("exp_avg_res", "res")):
            if f"{theirs}_row" in state:
                state[f"row_{ours}"] = state.pop(f"{theirs}_row").unsqueeze(-1)
                state[f"col_{ours}"] = state.pop(f"{theirs}_col").unsqueeze(-2)


def _from_pytorch_optimizer(group: ParamGroup, members: Members) -> None:
    """Its SOAP keeps lists of factors and bases, and a momentum that is not turned into those."""
    if "max_precondition_dim" not in group or group["merge_dims"]:
        raise OptgraphError("of its classes, only SOAP without merge_dims is followed")
    # That class counts steps for a whole group, and has no KL form.
    steps, group["kl"] = int(group.pop("step", 0)), False
    for parameter, state in members.items():
        factors, bases = state.pop("GG"), state.pop("Q")
        for key in ("precondition_frequency", "shampoo_beta"):
            del state[key]
        state["step"] = steps
        if parameter.ndim > 2:
            raise OptgraphError(
                f"its SOAP has a factor for each axis of a tensor of {list(parameter.shape)}, and "
                "ours sees [first axis, the rest]; load just the model, and start afresh"
            )
        if parameter.ndim < 2 and not group["precondition_1d"]:
            continue
        # We see a vector as a column, and its axis of length 1 has a basis too.
        m = state["exp_avg"].double().reshape((*parameter.shape, 1, 1)[:2])
        padding = [m.new_ones(1, 1) for _ in range(2 - parameter.ndim)]
        factors, bases = [*factors, *map(torch.zeros_like, padding)], [*bases, *padding]
        for side, factor, basis in zip(("left", "right"), factors, bases, strict=True):
            if len(factor):
                state[side], state[f"{side}_basis"] = factor, basis
                m = basis.double().T @ m if side == "left" else m @ basis.double()
        state["exp_avg"] = m.reshape(parameter.shape)


_TRANSLATIONS: dict[tuple[str | None, str], Callable[[ParamGroup, Members], None]] = {
    ("prodigyopt", "prodigy"): _from_prodigyopt,
    ("schedulefree", "schedule_free_adamw"): _from_schedulefree,
    ("optimi", "stable_adamw"): _from_optimi,
    ("transformers", "adafactor"): _from_transformers,
    ("timm", "adopt"): _from_timm,
    ("came_pytorch", "came"): _from_came_pytorch,
    ("pytorch_optimizer", "soap"): _from_pytorch_optimizer,
}

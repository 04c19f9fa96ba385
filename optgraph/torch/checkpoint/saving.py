"""`optimizer.state_dict()`. torch makes the dict, and a hook of ours completes it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from optgraph.format.contract import AVERAGED, SHARED, Count, Role, role_of
from optgraph.language.definition import Definition
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import ParamGroup, StateDict, States
from optgraph.torch.checkpoint import borrowing
from optgraph.torch.checkpoint.portable import to_portable
from optgraph.torch.checkpoint.saved_settings import SavedSettings
from optgraph.torch.core import Core
from optgraph.torch.distributed.accelerate import will_shard
from optgraph.torch.groups.members import parameter_names
from optgraph.torch.memory.tensors import is_shared, refuse_lazy
from optgraph.torch.state.first_step import drop_unfilled_buffers
from optgraph.torch.state.keys import guard_keys

# Marks a state that Lightning has saved beside the averaged model. Its callback takes the mark off.
NEEDS_CALLBACK = "optgraph_needs_callback"


def make_state_dict(core: Core, torch_state_dict: Callable[[], StateDict]) -> StateDict:
    """`torch_state_dict` is the optimizer's method as `torch.optim.Optimizer` has it."""
    with core.lock:
        core.refuse_midway("save")
        if core.swap.is_on and core.wrapper is not None:
            # DeepSpeed saves its own copies of the weights beside this, and resumes from them.
            core.swap.refuse("save a checkpoint of DeepSpeed's")
        if core.progress.is_unmade and will_shard(core.parameters()):
            # accelerate saves and loads the state to move it, before it shards the model.
            core.describe()
        elif core.complete() is None:
            for name, parameter in zip(
                parameter_names(core.groups), core.parameters(), strict=True
            ):
                refuse_lazy(name, parameter)
        if unstarted := {id(x) for x in _unstarted_tensors(core) if not is_shared(x)}:
            # The next step makes a new binding, which copies them first.
            core.handed_out |= unstarted
            core.binding = None

        # torch.distributed.checkpoint looks at `state` first, and then needs every tensor to fill.
        is_template = core.was_state_seen

        def finish(_: torch.optim.Optimizer, content: StateDict) -> None:
            _finish_groups(core, content)
            _finish_states(core, content)
            if not is_template:
                pairs = zip(content["param_groups"], core.groups, strict=False)
                saved = [x for x, live in pairs if core.recipe.algorithm_of(live).first_step]
                drop_unfilled_buffers(saved, content["state"])

        # torch's own look at `state` must make none.
        was_unmade, core.progress.is_unmade = core.progress.is_unmade, False
        try:
            with core.optimizer.register_state_dict_post_hook(finish, prepend=True):
                return dict(torch_state_dict())
        finally:
            core.progress.is_unmade, core.was_state_seen = was_unmade, False


def present_settings(core: Core) -> SavedSettings:
    """What decides the optimizer's step now, as a `state_dict` carries it."""
    description = core.describe()
    averaged = count_averages(core.states)
    settings = SavedSettings.of(core.spec, description, averaged, core.recipe.has_manifest)
    present = core.present_numbers()
    given_decays = {key: x for key, x in core.spec.hyper.items() if x != present[key]}
    return replace(settings, given_decays=given_decays, lineage=core.lineage_to_save())


def count_averages(states: States) -> int:
    """How many parameters have an average."""
    return sum("ema" in state for state in states.values() if isinstance(state, dict))


def tensors_in(state: object) -> Iterator[torch.Tensor]:
    """The tensors in one entry of `optimizer.state`, under which a program may keep anything."""
    if isinstance(state, dict):
        yield from (value for value in state.values() if isinstance(value, torch.Tensor))


def _unstarted_tensors(core: Core) -> Iterator[torch.Tensor]:
    """The state that no step has used yet."""
    for state in core.states.values():
        if isinstance(state, dict) and not state.get("step", 1):
            yield from tensors_in(state)
    if not core.shared.get(Count.APPLIED):
        yield from tensors_in(core.shared)


def _finish_groups(core: Core, content: StateDict) -> None:
    """Add to the saved groups what the live ones leave unsaid, and the shared state."""
    settings, groups = present_settings(core), content["param_groups"]
    for group, live in zip(groups, core.groups, strict=False):
        algorithm = core.recipe.algorithm_of(live)
        group |= core.recipe.switches_to_save(live)
        # A rule itself is no value that `torch.load` accepts.
        if algorithm.saves_kind or isinstance(live.get("kind"), Definition):
            group["kind"] = algorithm.kind
        if group.get("precision"):
            # A copy, since torch.distributed.checkpoint loads into this dict.
            group["precision"] = dict(group["precision"])
        rules = (
            x.rule for x in core.recipe.spec.groups if x.rule and x.rule.kind == algorithm.kind
        )
        scalars = set(algorithm.definition.scalars).union(*(rule.scalars for rule in rules))
        scalars.update(guard_keys(core.recipe.spec))
        _give_torchs_starts(algorithm, scalars, group, content["state"])
    if groups:
        counters = {
            key: value.clone()
            for key, value in core.shared.items()
            if role_of(key) in (Role.COUNT, Role.OVERALL) and torch.is_tensor(value)
        }
        groups[0][SHARED] = core.shared | counters | {AVERAGED: settings.encoded()}


def _give_torchs_starts(
    algorithm: Algorithm, scalars: set[str], group: ParamGroup, states: States
) -> None:
    """Give a saved group's states the values that torch's class has before a first step.

    Ours are zeros until then, which torch would take at their word. `scalars` are the keys of the
    states that are single numbers.
    """
    starts = {key: group[x] if isinstance(x, str) else x for key, x in algorithm.starts.items()}
    for member in group["params"]:
        if not isinstance(states.get(member), dict):
            continue
        state = states[member] = dict(states[member])
        for key, value in state.items():
            if starts.get(key) and not state.get("step", 1):
                state[key] = value.clamp(min=float(starts[key]))
            elif key in scalars:
                # A copy, since it is a view of all the parameters' entries.
                state[key] = value.to("cpu", copy=True)


def _finish_states(core: Core, content: StateDict) -> None:
    """Give each saved state its portable form, with the count of steps as torch's class has it."""
    as_int = {
        member
        for group, live in zip(content["param_groups"], core.groups, strict=False)
        if core.recipe.algorithm_of(live).saves_step_as_int
        for member in group["params"]
    }
    for key, state in content["state"].items():
        borrowing.note_live(tensors_in(state))
        if isinstance(state, dict) and "step" in state:
            count = int(state["step"])
            step = (
                count if key in as_int else torch.tensor(count, dtype=torch.float32, device="cpu")
            )
            content["state"][key] = to_portable(state) | {"step": step}

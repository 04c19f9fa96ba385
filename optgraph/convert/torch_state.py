"""Read a PyTorch Adam or AdamW `state_dict`, with NumPy arrays for its tensors."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from optgraph import optimizers
from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief, listing, warn
from optgraph.compiler.graph.schedule import factor_after
from optgraph.convert import torch_naming
from optgraph.convert.adam_state import AdamState, Moments
from optgraph.convert.unpickling import Unread
from optgraph.format import packages, torch_optim, values
from optgraph.format.contract import AVERAGED, SHARED, Count, is_tensor, split_name, tensor_name
from optgraph.format.spec import SCALES, Group, Spec

ADAM_KEYS = torch_optim.STATE_KEYS["adam"]
# What optgraph's own optimizers add to a parameter's state, and to the first group.
COPIES = ("master", "ema")
COUNTERS = (Count.APPLIED, Count.SKIPPED, Count.EMA)


def from_state_dict(content: object, spec: Spec | None, source: Path) -> AdamState:
    """The Adam state in what `torch_files.load` read from `source`.

    `content` may be a checkpoint that holds the optimizer's `state_dict` under some key.
    """
    optimizer = _only_optimizer(content, source)
    try:
        if package := packages.of_state_dict(optimizer):
            raise _UnusableError(f"is from the package {package}, and not torch's Adam or AdamW")
        entries = optimizer["param_groups"]
        groups = tuple(_group(index, entry) for index, entry in enumerate(entries))
        tensors = _tensors(entries, optimizer["state"], spec, source)
        _warn_of_scheduler(entries, _most_steps(tensors), spec, source)
        is_adamw = any(entry.get("decoupled_weight_decay") for entry in entries)
        state = AdamState(tensors, groups, "adamw" if is_adamw else "adam", lists_unstarted=True)
        return _with_shared(state, entries[0].get(SHARED) or {}, spec, source)
    except _UnusableError as error:
        raise OptgraphError(f"{source}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise OptgraphError(f"{source}: not the state of Adam or AdamW: {cause}") from None


class _UnusableError(Exception):
    """The file is Adam's, but a value in it cannot be taken."""


def _only_optimizer(content: Any, source: Path) -> Any:
    """The one optimizer's `state_dict` within `content`."""
    parts = dict(_parts(content, ""))
    found = [place for place, part in parts.items() if _is_optimizer(part)]
    if len(found) == 1:
        return parts[found[0]]
    problem = f"{source}: holds {len(found)} optimizer state_dicts, expected one"
    if found:
        problem += f"; save one of {listing(found)} on its own"
    elif unread := sorted({part.name for part in parts.values() if isinstance(part, Unread)}):
        problem += (
            f", and only running its code could load its objects of {listing(unread)}; "
            "save optimizer.state_dict() on its own"
        )
    raise OptgraphError(problem)


def _is_optimizer(content: object) -> bool:
    return isinstance(content, Mapping) and {"state", "param_groups"} <= content.keys()


def _parts(content: Any, place: str, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """`content` and all that is nested in it, each with the subscripts that lead to it."""
    yield place, content
    if depth and isinstance(content, Mapping | list | tuple) and not _is_optimizer(content):
        for key, child in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _parts(child, f"{place}[{key!r}]", depth - 1)


def _described(value: object) -> str:
    if isinstance(value, np.ndarray) and value.size != 1:
        return f"an array of the shape {list(value.shape)}"
    return repr(value) if isinstance(value, Unread) else brief(value)


def _number(
    holder: Any, key: Any, what: str = "", check: Callable[[object], float] = values.number
) -> float:
    """`holder[key]` as a float. It may be Python's, NumPy's, or a tensor of one element."""
    value = holder[key]
    try:
        is_single = isinstance(value, np.ndarray) and value.size == 1
        return float(check(value.item() if is_single else value))
    except ValueError:
        wanted = check if isinstance(check, values.Range) else "a finite number"
        raise _UnusableError(
            f"its {what or key} is {_described(value)}; expected {wanted}"
        ) from None


def _first_rate(entry: Mapping[str, Any]) -> float:
    """A group's rate before any scheduler changed it, which is the one that a manifest gives."""
    return _number(entry, "initial_lr" if "initial_lr" in entry else "lr")


def _group(index: int, entry: Mapping[str, Any]) -> Group:
    betas = entry["betas"]
    # Of torch's classes with betas, SparseAdam alone has no decay.
    if "maximize" in entry and "weight_decay" not in entry:
        raise _UnusableError(
            f"its group {index} is SparseAdam's, and only Adam's and AdamW's can be converted; "
            "optgraph.torch's optimizers load the file as it is"
        )
    if isinstance(betas, Unread):
        raise _UnusableError(f"its betas are {betas!r}; make them a tuple and save it again")
    hyper = {"lr": _first_rate(entry)}
    hyper |= {key: _number(betas, n, key) for n, key in enumerate(("beta1", "beta2"))}
    hyper |= {key: _number(entry, key) for key in ("eps", "weight_decay")}
    # RAdam and others have the same moments, but neither of these keys. The second is that of
    # the AdamW that transformers once had.
    amsgrad, rule = False if "correct_bias" in entry else entry["amsgrad"], None
    # Before torch 2.7 a file does not say whether it is Adam's or AdamW's.
    if "decoupled_weight_decay" in entry:
        switches = torch_optim.adam_switches({**entry, "amsgrad": amsgrad})
        rule, _ = optimizers.find("adam").resolve(switches)
    return Group(f"group{index}", rule, hyper)


def _tensors(entries: Any, state: Any, spec: Spec | None, source: Path) -> dict[str, Moments]:
    """Each parameter's state, by its name in the record."""
    members = [
        [_moments(state.get(key), index) for key in entry["params"]]
        for index, entry in enumerate(entries)
    ]
    given = [entry.get("param_names") or entry["params"] for entry in entries]
    names = [name for group in given for name in group]
    if all(isinstance(name, str) for name in names):
        names = torch_naming.parameter_names(names, spec)
    else:
        stateless = sum(not moments.slots for group in members for moments in group)
        if spec and 0 < stateless == len(spec.frozen):
            members = [[moments for moments in group if moments.slots] for group in members]
        given = torch_naming.names_by_position(members, spec, source)
        names = [name for group in given for name in group]
    if len(set(names)) < len(names):
        raise _UnusableError("gives two parameters the same name")
    keys = {key for own in state.values() for key, x in own.items() if x is not None}
    _warn_of_others(keys - {"step", *ADAM_KEYS.values(), *COPIES}, source)
    in_order = (moments for group in members for moments in group)
    return dict(zip(map(values.name, names), in_order, strict=True))


def _array(holder: Mapping[str, Any], key: str) -> Array:
    value = holder[key]
    if isinstance(value, Unread):
        raise _UnusableError(f"its {key} is {value!r}; save whole, dense tensors")
    if not isinstance(value, np.ndarray) or value.dtype.name not in dtypes.FLOATS:
        raise _UnusableError(f"its {key} is not a tensor of real numbers")
    return value


def _moments(state: Mapping[str, Any] | None, group: int) -> Moments:
    if not state:
        return Moments(group=group)
    packed = [key for key in state if str(key).endswith(SCALES) or str(key).startswith("param.")]
    if packed:
        raise _UnusableError(
            f"has packed state, such as {packed[0]!r}; load it into one of optgraph's optimizers "
            "that has no `precision`, and save that one's state_dict"
        )
    keys = {slot: key for slot, key in ADAM_KEYS.items() if slot != "vmax" or key in state}
    slots = {slot: _array(state, key) for slot, key in keys.items()}
    copies = {slot: _array(state, slot) for slot in COPIES if state.get(slot) is not None}
    if len({array.shape for array in (slots | copies).values()}) > 1:
        raise ValueError("the tensors of one parameter differ in shape")
    return Moments(int(_number(state, "step", check=values.COUNT)), slots, group, copies)


def _most_steps(tensors: Mapping[str, Moments]) -> int:
    return max((moments.steps for moments in tensors.values()), default=0)


def _with_shared(
    state: AdamState, shared: Mapping[str, Any], spec: Spec | None, source: Path
) -> AdamState:
    """Add what one of optgraph's optimizers keeps for no parameter."""
    counters = {n: int(_number(shared, n, check=values.COUNT)) for n in COUNTERS if n in shared}
    saved = [owner for slot, owner in map(split_name, filter(is_tensor, shared)) if slot == "ema"]
    names = torch_naming.buffer_names(saved, list(state.tensors), spec)
    averages = {
        values.name(name): _array(shared, tensor_name("ema", old))
        for old, name in zip(saved, names, strict=True)
    }
    state = replace(state, buffer_averages=averages)
    if not state.copies("ema"):
        counters.pop(Count.EMA, None)
    elif Count.EMA not in counters:
        raise _UnusableError(
            f"has averages but not their counter, which is saved under {SHARED!r} in its first "
            "group"
        )
    elif counters.get(Count.APPLIED, math.inf) < _most_steps(state.tensors):
        warn(
            f"{source}: its averages are those of step {counters[Count.APPLIED]}; "
            "an optimizer that keeps none took the later steps"
        )
    # So that a state that counts no skips loads the record too.
    if not counters.get(Count.SKIPPED):
        counters.pop(Count.SKIPPED, None)
    # An averaged buffer has moments too, which stay zero.
    taken = {tensor_name(slot, name) for name in saved for slot in (*ADAM_KEYS, "ema")}
    _warn_of_others(shared.keys() - taken - {*COUNTERS, "ema_decay", AVERAGED}, source)
    decay = _number(shared, "ema_decay") if "ema_decay" in shared else None
    return replace(state, counters=counters, ema_decay=decay)


def _warn_of_others(keys: set[Any], source: Path) -> None:
    if keys:
        warn(f"{source}: the record leaves out its {listing(sorted(keys, key=str))}")


def _warn_of_scheduler(entries: Any, steps: int, spec: Spec | None, source: Path) -> None:
    """Warn if a scheduler had changed a rate in a way that the manifest's schedule would not."""
    factor = factor_after(spec.schedule, steps, spec.hyper) if spec else 1
    for entry in entries:
        now, first = _number(entry, "lr"), _first_rate(entry)
        if "initial_lr" in entry and not math.isclose(now, first * factor, rel_tol=1e-6):
            warn(
                f"{source}: a scheduler had taken the rate from {first:g} to {now:g}, which a "
                "record does not keep; the manifest's `schedule` or step(lr=) must give that"
            )
            return

"""The step in float64 NumPy, straight from the equations.

This is the one deliberate second copy of the mathematics. It shares no code with the rules.
Each optimizer's and each codec's part of it stands in that one's file.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.compiler import codecs, optimizers
from optgraph.compiler.ir.rounding import number_of
from optgraph.format.contract import CUSTOM_SLOT, Count, Role, owner_of, role_of, tensor_name
from optgraph.format.spec import Parameter, Rule, Spec, Tensor
from optgraph.format.values import MILESTONE
from optgraph.reference.stochastic import fractions, rounded
from optgraph.runtime.backends.backend import Batch, as_kernels_see

# From this eps on a subnormal moment is stored as 0, and from its square on Adam's m.
EPS_THAT_HIDES = {"float32": 2.0**-40, "float64": 2.0**-459}
# Under this eps, Adam's v is never rounded to 0 in 16 bits.
EPS_THAT_BOUNDS = 2.0**-60


class ReferenceBackend:
    is_one_call = False

    def __init__(self, spec: Spec, arrays: Mapping[str, Array], threads: int = 1) -> None:
        self._spec, self._arrays = spec, as_kernels_see(spec, arrays)

    def step(self, batch: Batch) -> None:
        given = {**batch.gradients(self._spec, self._arrays), **batch.stats}
        reference_step(self._spec, self._arrays, given)


@np.errstate(all="ignore")
def reference_step(spec: Spec, state: Mapping[str, Array], given: Mapping[str, Array]) -> None:
    """Update `state` in place. Both mappings use the graph's names; absent means not given."""
    hyper = {owner_of(n): x for n, x in state.items() if role_of(n) is Role.HYPER}
    grads = {
        index: given[Role.GRAD.of(p.name)].astype(np.float64) / hyper["grad_scale"]
        for index, p in enumerate(spec.parameters)
        if Role.GRAD.of(p.name) in given
    }
    norms = {index: np.sqrt(np.sum(g * g)) for index, g in grads.items()}
    norm = np.sqrt(sum(n * n for n in norms.values()))
    if spec.computes_norm:
        state["grad_norm"][...] = norm
    if spec.optimizer:
        factor = schedule_factor(spec.schedule, int(state[Count.APPLIED]), hyper)
        state["lr"][...] = hyper["lr"] * (factor if hyper["lr_factor"] < 0 else hyper["lr_factor"])

    finite = np.isfinite(norm + hyper.get("loss", 0)) and all(
        np.isfinite(x).all() for x in given.values()
    )
    state["applied"][...] = finite or not spec.skip_nonfinite
    if not state["applied"]:
        state[Count.SKIPPED][...] += 1
        return
    state[Count.APPLIED][...] += 1

    values = _Values(spec, state)
    decay = _ema_decay(spec.ema, int(state[Count.EMA]) + 1, hyper) if spec.ema else None
    for index, parameter in enumerate(spec.parameters):
        group = spec.groups[parameter.group]
        p = None
        if index in grads and group.rule:
            g = _clip(spec.clip, grads[index], norms[index], norm, hyper)
            state[Count.STEPS][index] += 1
            settings = {key: hyper[key][parameter.group] for key in group.hyper}
            settings |= {"lr": state["lr"][parameter.group], "step": state[Count.STEPS][index]}
            settings |= {"loss": hyper["loss"]} if "loss" in hyper else {}
            scalars = {x: state[Role.SCALAR.of(x)][index, ...] for x in group.rule.scalars}
            p = _update(group.rule, parameter, values, g, settings, scalars)
        if decay is not None:
            old = values.read("ema", parameter)
            # It follows a weight with a master as computed, and any other as it was rounded.
            if p is None or not any(codecs.is_weight_part(slot) for slot in parameter.slots):
                p = values.read("param", parameter)
            new = p if decay == 0 else old + (1 - decay) * (p - old)
            values.write("ema", parameter, np.where(np.isinf(old) & (decay != 0), old + p, new))
    if spec.ema:
        state[Count.EMA][...] += 1

    for index, running in enumerate(spec.running):
        replicas = given.get(Role.STAT.of(running.name))
        if replicas is not None and len(replicas):
            state[Count.RUNNING][index] += 1
            cumulative = running.momentum is None
            a = 1 / state[Count.RUNNING][index] if cumulative else hyper["running_momentum"][index]
            r, mean = values.read("running", running), _mean(replicas.astype(np.float64))
            new = np.where(np.isinf(r), r + mean, (1 - a) * r + a * mean)
            values.write("running", running, mean if a == 1 else new)


def _mean(rows: Array) -> Array:
    """Also of finite rows whose sum is not."""
    mean, scaled = rows.mean(0), (rows / 2.0**32).mean(0)
    result: Array = np.where(np.isfinite(mean), mean, scaled * 2.0**32)
    return result


class _Values:
    """A state's tensors as float64 values, whatever their storage."""

    def __init__(self, spec: Spec, state: Mapping[str, Array]) -> None:
        self._state, self._storages = state, codecs.storages(spec)

    def read(self, slot: str, owner: Tensor) -> Array:
        codec, names = self._storages[tensor_name(slot, owner.name)]
        return codec.decode_array(*(self._state[name] for name in names)).astype(np.float64)

    def write(self, slot: str, owner: Tensor, value: Array) -> None:
        codec, names = self._storages[tensor_name(slot, owner.name)]
        stochastic = functools.partial(self._round, slot, owner)
        parts = codec.encode_array(value, self._state[names[0]].dtype.name, stochastic)
        for name, part in zip(names, parts, strict=True):
            self._state[name][...] = part

    def _round(self, slot: str, parameter: Any, value: Array, grid: str) -> Array:
        step = self._state[Count.APPLIED] if parameter.grad_dtype else self._state[Count.EMA] + 1
        key = self._state[Role.HYPER.of("seed")], number_of(parameter.name), step
        rows = np.array([[number_of(part)] for part in parameter.parts(slot)])
        drawn = fractions(*key, rows, np.arange(parameter.size)).reshape(parameter.shape_of(slot))
        return rounded(value, grid, drawn)


def _update(
    rule: Rule,
    parameter: Parameter,
    values: _Values,
    g: Array,
    h: dict[str, float],
    scalars: dict[str, Array],
) -> Array:
    optimizer = optimizers.find(rule.kind)
    words = {slot.removeprefix(CUSTOM_SLOT): slot for slot in rule.slots}
    slots = {word: values.read(slot, parameter) for word, slot in words.items()} | scalars
    p = optimizer.reference(rule, values.read("param", parameter), g, slots, h)
    values.write("param", parameter, p)
    for word, entry in scalars.items():
        entry[...] = slots[word]
    for word, slot in words.items():
        wide = _flushed(optimizer.slot(slot).holds, parameter.slots[slot], slots[word], h)
        values.write(slot, parameter, wide)
    return p


def _flushed(holds: str, dtype: str, value: Array, h: dict[str, float]) -> Array:
    """A subnormal moment is 0 if eps hides it. If eps is tiny, a v in fewer bits is never 0."""
    wide = np.array(value, dtypes.arithmetic_type(dtype))
    eps = h.get("eps", h.get("epsilon", math.inf))
    if eps >= EPS_THAT_HIDES[wide.dtype.name] ** (2 if holds == "mean" else 1):
        wide[np.abs(wide) < np.finfo(wide.dtype).smallest_normal] = 0
    if holds == "square" and eps < EPS_THAT_BOUNDS:
        np.maximum(wide, codecs.smallest_square(dtype), out=wide)
    return wide


def _clip(
    kind: str | None, g: Array, own_norm: float, norm: float, hyper: Mapping[str, Array]
) -> Array:
    if kind == "value":
        g = np.clip(g, -hyper["clip_value"], hyper["clip_value"])
    elif kind:
        measured = norm if kind == "global" else own_norm
        g = g * np.minimum(1, hyper["clip_norm"] / (measured + hyper["clip_eps"]))
    return g


def schedule_factor(kind: str | None, done: int, hyper: Mapping[str, Array]) -> float:
    h = {key.removeprefix("schedule_"): float(x) for key, x in hyper.items() if np.ndim(x) == 0}
    warmup, floor = h.get("warmup_steps", 0), h.get("min_factor", 0)
    kind, _, shape = (kind or "constant").partition(" ")
    rising = done / warmup if done < warmup else 1
    if kind == "multi_step":
        passed = sum(done >= hyper[key] for key in hyper if key.startswith(MILESTONE))
        return float(rising * h["gamma"] ** passed)
    if done < warmup or kind == "constant":
        return rising * (1 - floor) + floor if kind == "wsd" else rising
    if kind == "inverse_sqrt":
        return math.sqrt(h["timescale"] / (done - warmup + h["timescale"]))
    start = h["total_steps"] - h["decay_steps"] if kind == "wsd" else warmup
    progress = min(1, max(0, done - start) / (h["total_steps"] - start))
    if kind == "cosine_restarts" and progress < 1:
        progress = h["cycles"] * progress % 1
    falling: float = {
        "linear": 1 - progress,
        "polynomial": (1 - progress) ** (h["power"] if kind == "polynomial" else 1),
        "1-sqrt": 1 - math.sqrt(progress),
    }.get(shape or kind, (1 + math.cos(math.pi * progress)) / 2)
    return falling * (1 - floor) + floor


def _ema_decay(kind: str, n: int, hyper: Mapping[str, Array]) -> float | None:
    """The decay of the nth call, or None if that call does nothing."""
    h = {key.removeprefix("ema_"): float(x) for key, x in hyper.items() if key.startswith("ema_")}
    after, every, decay = int(h["update_after_step"]), int(h["update_every"]), h["decay"]
    if (n - 1) % every:
        return None
    k = max(0, n - after - 1)
    if k == 0:
        return 0
    held = len(range(after - after % every, n, every))
    d = decay
    if kind == "ratio":
        d = (1 + k) / (10 + k)
    if kind == "warm":
        d = 1 - (1 + k / h["gamma"]) ** -h["power"]
    if kind == "debiased":
        d = 1 - (1 - decay) / (1 - decay**held)
    if kind in ("swa", "power"):
        d = (1 - 1 / held) ** (h.get("gamma", 0) + 1)
    return min(max(d, h["min_decay"]), decay)

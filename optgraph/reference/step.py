"""The step in float64 NumPy, straight from the equations.

This is the one deliberate second copy of the mathematics. It shares no code with the rules.
Each optimizer's and each codec's part of it stands in that one's file.
"""

import math
from collections.abc import Mapping

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format import codecs
from optgraph.format.contract import (
    HAS_GRAD,
    NO_NORM,
    Count,
    Norms,
    Role,
    owner_of,
    role_of,
    updates_of,
)
from optgraph.format.spec import Spec
from optgraph.format.values import MILESTONE
from optgraph.reference import guards
from optgraph.reference.rules import Rules
from optgraph.reference.values import Values
from optgraph.runtime.backends.backend import Batch, as_kernels_see


class ReferenceBackend:
    """The back end that steps by `reference_step`."""

    is_one_call = False

    def __init__(self, spec: Spec, arrays: Mapping[str, Array], threads: int = 1) -> None:
        self._spec, self._arrays = spec, as_kernels_see(spec, arrays)

    def step(self, batch: Batch) -> None:
        given = {**batch.gradients(self._spec, self._arrays), **batch.stats}
        for index, rows in batch.rows(self._spec).items():
            parameter = self._spec.parameters[index]
            if self._arrays[HAS_GRAD][index]:
                gradient = np.zeros(parameter.shape, rows.values.dtype)
                named = np.zeros(parameter.shape, np.bool_)
                gradient[rows.indices], named[rows.indices] = rows.values, True
                given[Role.GRAD.of(parameter.name)] = gradient
                given[Role.NAMED.of(parameter.name)] = named
        reference_step(self._spec, self._arrays, given)


@np.errstate(all="ignore")
def reference_step(spec: Spec, state: Mapping[str, Array], given: Mapping[str, Array]) -> None:
    """Take one step, and update `state` in place.

    `given` has the gradients and the statistics that are present, and the masks of sparse
    gradients. Both mappings use the graph's names.
    """
    hyper = {owner_of(n): x for n, x in state.items() if role_of(n) is Role.HYPER}
    grads = {
        index: given[Role.GRAD.of(p.name)].astype(np.float64) / hyper["grad_scale"]
        for index, p in enumerate(spec.parameters)
        if Role.GRAD.of(p.name) in given
    }
    norms = {index: np.sqrt(np.sum(g * g)) for index, g in grads.items()}
    norm = np.sqrt(sum(n * n for n in norms.values()))
    if spec.reports_norm:
        state["grad_norm"][...] = norm
    if spec.norms:
        state[Norms.UPDATE][...] = state[Norms.PARAM][...] = NO_NORM
        for index, parameter in enumerate(spec.parameters):
            state[Norms.GRAD][index] = norms.get(index, NO_NORM)
            unscaled = given.get(Role.GRAD.of(parameter.name), np.zeros(0)).astype(np.float64)
            state[Norms.ARE_FINITE][index] = np.isfinite(np.sum(unscaled * unscaled))
    if spec.optimizer:
        factor = schedule_factor(spec.schedule, int(state[Count.APPLIED]), hyper)
        state["lr"][...] = hyper["lr"] * (factor if hyper["lr_factor"] < 0 else hyper["lr_factor"])

    finite = np.isfinite(norm + hyper.get("loss", 0)) and all(
        np.isfinite(x).all() for x in given.values()
    )
    state["applied"][...] = finite or not spec.skip_nonfinite
    if finite and guards.is_spike(spec, state, hyper, norm):
        state["applied"][...] = False
    if not state["applied"]:
        state[Count.SKIPPED][...] += 1
        return
    state[Count.APPLIED][...] += 1

    if spec.skips_tensors:
        grads = {n: g for n, g in grads.items() if np.isfinite(norms[n] + hyper.get("loss", 0))}
        given = {name: x for name, x in given.items() if np.isfinite(x).all()}
    values = Values(spec, state)
    decays = {}
    for ema in spec.emas:
        number = int(state[updates_of(ema.slot)]) + 1
        if (decay := _ema_decay(ema.schedule, number, ema.numbers(hyper))) is not None:
            decays[ema.slot] = decay
    grads = guards.clipped(spec, state, hyper, grads, norm)
    for index in grads:
        state[Count.STEPS][index] += 1
    rules = Rules(spec, state, hyper, values, grads)
    for index, parameter in enumerate(spec.parameters):
        before = values.read("param", parameter) if spec.norms and index in grads else None
        named = given.get(Role.NAMED.of(parameter.name))
        p = rules.update(index, named) if index in grads else None
        if not decays and before is None:
            continue
        # A weight with a master counts as it was computed, and any other as it was rounded.
        if p is None or not any(codecs.is_weight_part(slot) for slot in parameter.slots):
            p = values.read("param", parameter)
        if before is not None:
            state[Norms.UPDATE][index] = np.linalg.norm(np.where(p == before, 0, p - before))
            state[Norms.PARAM][index] = np.linalg.norm(p)
        if spec.optimizer and decays:
            p = rules.evaluated(index, p)
        for slot, decay in decays.items():
            old = values.read(slot, parameter)
            new = p if decay == 0 else old + (1 - decay) * (p - old)
            values.write(slot, parameter, np.where(np.isinf(old) & (decay != 0), old + p, new))
    for ema in spec.emas:
        state[updates_of(ema.slot)][...] += 1

    _update_running(spec, state, given, hyper, values)


def _update_running(
    spec: Spec,
    state: Mapping[str, Array],
    given: Mapping[str, Array],
    hyper: Mapping[str, Array],
    values: Values,
) -> None:
    """Blend the mean of each statistic's replicas into its running value."""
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
    """The mean over the first axis, even of finite rows whose sum overflows."""
    mean, scaled = rows.mean(0), (rows / 2.0**32).mean(0)
    result: Array = np.where(np.isfinite(mean), mean, scaled * 2.0**32)
    return result


def schedule_factor(kind: str | None, done: int, hyper: Mapping[str, Array]) -> float:
    """The factor on the rate after `done` applied steps."""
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
    h = {key.removeprefix("ema_"): float(x) for key, x in hyper.items()}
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

"""Time a step beside its peers, interleaved so that the machine's drift hits all alike."""

import functools
import importlib.util
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from optgraph import optimizers
from optgraph.api.program import Program, compiled_step
from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.bench.floor import floor_step
from optgraph.format.spec import Parameter, Spec
from optgraph.format.torch_optim import NAMES

OURS, FLOOR = "optgraph", "floor"
# The kinds whose class in torch takes `fused=True`.
_FUSED_IN_TORCH = ("adam", "sgd", "adagrad")
# Each peer, and the package that it needs.
PEERS = {"torch-fused": "torch", "torch-default": "torch", "onnxruntime": "onnxruntime"}
_WARM_UP_ROUNDS = 2
_FEWEST_ROUNDS = 7

Key = TypeVar("Key")


@dataclass(frozen=True)
class Timing:
    median_ms: float
    # The first and third quartile.
    low_ms: float
    high_ms: float
    rounds: int


def fitting_peers(program: Program) -> list[str]:
    """The peers that are installed and can take the program's step."""
    spec = compiled_step(program).spec
    kinds = [definition.kind for definition in optimizers.in_use(spec)]
    in_torch = bool(spec.parameters) and all(x in NAMES and NAMES[x].is_in_torch for x in kinds)
    in_torch &= all(_is_as_in_torch(spec, p) for p in spec.parameters)
    fits = {
        "torch-fused": in_torch and all(kind in _FUSED_IN_TORCH for kind in kinds),
        "torch-default": in_torch,
        "onnxruntime": True,
    }
    return [peer for peer in PEERS if fits[peer] and importlib.util.find_spec(PEERS[peer])]


def _is_as_in_torch(spec: Spec, parameter: Parameter) -> bool:
    """Whether torch can step this parameter as its rule does.

    torch's matrix rules have only one convention, and its Muon takes nothing but matrices.
    """
    rule = spec.groups[parameter.group].rule
    switches = rule.switches if rule else {}
    if "batch_axes" in switches:
        return len(parameter.shape) == 2 and parameter.size > 0 and not switches["batch_axes"]
    return "convention" not in switches or (
        switches["convention"] == "torch" and parameter.size > 0
    )


def sample_data(spec: Spec) -> tuple[dict[str, Array], dict[str, Array]]:
    """New parameters and gradients, so that no contender warms the cache for another."""
    if tables := [p.name for p in spec.parameters if p.is_sparse]:
        raise OptgraphError(
            f"cannot time a step in which {tables[0]!r} is `sparse`: its time depends on the rows "
            "that your gradients name, so time `state.step` with those"
        )
    noise = np.random.default_rng(0).standard_normal(100_003, np.float32)

    def fill(shape: tuple[int, ...], dtype: str, scale: float) -> Array:
        return np.resize((noise * scale).astype(dtypes.NUMPY[dtype]), shape).copy()

    params = {p.name: fill(p.shape, p.dtype, 0.02) for p in spec.parameters}
    grads = {p.name: fill(p.shape, p.grad_dtype, 0.01) for p in spec.parameters if p.grad_dtype}
    return params, grads


def refuse_unfit_peers(program: Program, peers: Sequence[str]) -> None:
    if missing := [PEERS[peer] for peer in peers if not importlib.util.find_spec(PEERS[peer])]:
        raise OptgraphError(f"cannot time against {missing[0]}: it is not installed")
    if unfit := [peer for peer in peers if peer not in fitting_peers(program)]:
        raise OptgraphError(f"cannot time against {unfit[0]}: torch has no such step")


def benchmark(
    program: Program, peers: Sequence[str], threads: int, seconds: float
) -> dict[str, Timing]:
    """Time the step on the CPU for about `seconds`, beside its floor and these peers."""
    refuse_unfit_peers(program, peers)
    spec = compiled_step(program).spec

    def through_step(backend: str) -> Callable[[], object]:
        params, grads = sample_data(spec)
        return functools.partial(
            program.bind(params, backend=backend, threads=threads).step, grads, loss=1.0
        )

    contenders = {OURS: through_step("tvm")}
    is_plain = not any(p.rows or p.has_blocks for p in spec.parameters)
    plan = compiled_step(program).plan()
    if is_plain and not (plan.rounds or plan.pipelines or len(plan.scalar_arrays) > 1):
        contenders[FLOOR] = floor_step(program, *sample_data(spec), threads)
    for peer in peers:
        if peer == "onnxruntime":
            contenders[peer] = through_step(peer)
        else:
            from optgraph.bench.torch_peer import torch_step

            contenders[peer] = torch_step(
                spec, *sample_data(spec), peer == "torch-fused", threads=threads
            )
    return interleave(contenders, seconds)


def interleave(contenders: Mapping[Key, Callable[[], object]], seconds: float) -> dict[Key, Timing]:
    """The median and the quartiles of each contender's times over about `seconds`."""
    timings = {}
    for name, times in time_rounds(contenders, seconds).items():
        low, middle, high = statistics.quantiles(times)
        timings[name] = Timing(middle, low, high, len(times))
    return timings


def time_rounds(
    contenders: Mapping[Key, Callable[[], object]],
    seconds: float,
    before: Mapping[Key, Callable[[], object]] | None = None,
    fewest_rounds: int = _FEWEST_ROUNDS,
) -> dict[Key, list[float]]:
    """Each contender's milliseconds in each round.

    The order is shuffled in every round, so that none always follows the same other.
    A function in `before` runs, untimed, ahead of each call of the contender that has its key.
    """

    def milliseconds(name: Key) -> float:
        if before and name in before:
            before[name]()
        start = time.perf_counter()
        contenders[name]()
        return 1000 * (time.perf_counter() - start)

    for _ in range(_WARM_UP_ROUNDS):
        for name in contenders:
            milliseconds(name)
    times: dict[Key, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < fewest_rounds or time.perf_counter() < deadline:
        shuffler.shuffle(order)
        for name in order:
            times[name].append(milliseconds(name))
        rounds += 1
    return times

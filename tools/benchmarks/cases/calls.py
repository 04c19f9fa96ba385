"""Times the calls around a step beside their peers: sums, the stand-alone EMA and odd steps."""

import functools
import timeit

import numpy as np
import torch

import optgraph
import optgraph.torch
from tools.benchmarks.cells import compared
from tools.benchmarks.in_torch import DECAY, weights_of


def tensors_of(shapes):
    return dict(zip(shapes, (x.detach() for x in weights_of(shapes.values())), strict=True))


def accumulating(run):
    for workload in run.each(["minilm", "lora"]):
        shapes = run.shapes(workload)
        params, grads, sums, terms = (tensors_of(shapes) for _ in range(4))
        state = optgraph.compile({"parameters": shapes, "optimizer": "sgd"}).bind(params)
        calls = {
            "ours": functools.partial(state.accumulate, grads),
            "torch": functools.partial(torch._foreach_add_, [*sums.values()], [*terms.values()]),
        }
        found = run.medians(calls, 1)
        yield f"`state.accumulate`, {workload}", "torch foreach", *compared(*found.values())


def averaging(run):
    params, averages, weights = (tensors_of(run.shapes("minilm")) for _ in range(3))
    theirs = [*averages.values()], [*weights.values()], 1 - DECAY
    calls = {
        "ours": functools.partial(optgraph.EMA(DECAY).update, params),
        "torch": functools.partial(torch._foreach_lerp_, *theirs),
    }
    found = run.medians(calls, 1)
    yield "`optgraph.EMA.update`, minilm", "torch foreach", *compared(*found.values())


def stepping_moved_tensors(run):
    def move(weights):
        for weight in weights:
            weight.data = weight.data.clone()

    ours, theirs = (weights_of([(64, 64)] * 200) for _ in range(2))
    steps = {
        "ours": optgraph.torch.AdamW(ours).step,
        "torch": torch.optim.AdamW(theirs, fused=True).step,
    }
    found = run.medians(steps, 1, {"ours": lambda: move(ours), "torch": lambda: move(theirs)})
    yield "A step after all 200 parameters have moved", "torch fused", *compared(*found.values())


def stepping_as_moments_decay(run):
    """After one gradient of 1 and then zeros: the slowest run of steps, and the median step."""
    size, run_length = run.size(1 << 20, 100), 25
    program = optgraph.compile({"parameters": {"p": [size]}, "optimizer": "adamw"})
    repeats, zeros = [], {"p": np.full(size, 0, "f")}
    for _ in range(run.size(5, 1)):
        state = program.bind({"p": np.ones(size, "f")})
        state.step({"p": np.ones(size, "f")})
        repeats.append(timeit.repeat(functools.partial(state.step, zeros), number=1, repeat=1000))
    steps = 1000 * np.median(repeats, axis=0)
    slowest = np.median(steps.reshape(-1, run_length), axis=1).max()
    label = "AdamW's slowest steps as a moment decays to 0"
    yield label, "our usual step", *compared(slowest, np.median(steps))


def measure(run):
    for compare in (accumulating, averaging, stepping_moved_tensors, stepping_as_moments_decay):
        for cells in compare(run):
            yield "calls", *cells

"""Time the example rules on MiniLM's shapes, single functions, and a moment that decays to 0.

Usage: python tools/benchmark_rules.py [--seconds S]
"""

import argparse
import functools
import runpy
import timeit
from pathlib import Path

import numpy as np
import onnx
import torch
import yaml
from figure_rows import compared, print_row

import optgraph
from optgraph.api.program import compiled_step
from optgraph.base.cores import available_cores
from optgraph.bench.measure import FLOOR, OURS, benchmark, interleave

ROOT = Path(__file__).parent.parent
RULES = ROOT / "examples/rules"
LSTM = runpy.run_path(str(RULES / "lstm.py"))
FUNCTIONS = {"Log": torch.log, "Pow": torch.pow, "Sin": torch.sin, "Cos": torch.cos}


def eager_lstm(params, grads):
    """The LSTM rule's step in eager PyTorch, in place and with one product for the gates."""
    width = LSTM["WIDTH"]
    gates, biases, readout = (
        torch.tensor(LSTM[name], dtype=torch.float32) for name in ("GATES", "BIASES", "READOUT")
    )
    states = [(torch.zeros(3 + width, p.numel()), torch.zeros(width, p.numel())) for p in params]

    def step():
        for p, g, (features, c) in zip(params, grads, states, strict=True):
            m, h = features[1], features[3:]
            features[0], features[2] = g, 1.0
            m.lerp_(g, 0.1)
            i, f, new, o = torch.addmm(biases[:, None], gates, features).split(width)
            c.mul_(f.sigmoid_()).addcmul_(i.sigmoid_(), new.tanh_())
            torch.mul(o.sigmoid_(), c.tanh(), out=h)
            p.addcmul_((readout[0] @ h).add_(1), m, value=-0.1)

    return step


def time_lstm(shapes, seconds):
    """Our milliseconds and torch's for the LSTM rule, after checking that they agree."""
    rng = np.random.default_rng(0)
    params, grads = ({n: rng.standard_normal(s, "f") for n, s in shapes.items()} for _ in range(2))
    theirs = [[torch.tensor(x).view(-1) for x in each.values()] for each in (params, grads)]
    state = optgraph.compile({"parameters": shapes, "optimizer": LSTM["OPTIMIZER"]}).bind(params)
    contenders = {OURS: functools.partial(state.step, grads, loss=1), "torch": eager_lstm(*theirs)}
    timings = interleave(contenders, seconds)
    for ours, peer in zip(params.values(), theirs[0], strict=True):
        np.testing.assert_allclose(ours.ravel(), peer, atol=1e-3, rtol=1e-3)
    return timings[OURS].median_ms, timings["torch"].median_ms


def time_function(name, seconds):
    """Our milliseconds and torch's for one element-wise function of 4M numbers."""
    rng, size = np.random.default_rng(0), 1 << 22
    p, g = (rng.uniform(0.5, 2, size).astype("f") for _ in range(2))
    operands = ["grad", "grad"] if name == "Pow" else ["grad"]
    graph = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        rule (float[N] param, float[N] grad) => (float[N] next_param)
        {{ next_param = {name}({", ".join(operands)}) }}
    """)
    manifest = {"parameters": {"p": [size]}, "optimizer": {"kind": "custom", "graph": graph}}
    state, given, out = (
        optgraph.compile(manifest).bind({"p": p}),
        torch.tensor(g),
        torch.empty(size),
    )
    theirs = functools.partial(FUNCTIONS[name], *[given] * len(operands), out=out)
    timings = interleave({OURS: functools.partial(state.step, {"p": g}), "torch": theirs}, seconds)
    np.testing.assert_allclose(p, out, rtol=1e-6, atol=1e-7)
    return timings[OURS].median_ms, timings["torch"].median_ms


def time_decay(size=1 << 20):
    """After one gradient of 1 and then zeros: the slowest run of 25 steps, and the median step."""
    program = optgraph.compile({"parameters": {"p": [size]}, "optimizer": "adamw"})
    runs, zeros = [], {"p": np.full(size, 0, "f")}
    for _ in range(5):
        state = program.bind({"p": np.ones(size, "f")})
        state.step({"p": np.ones(size, "f")})
        runs.append(timeit.repeat(functools.partial(state.step, zeros), number=1, repeat=1000))
    steps = 1000 * np.median(runs, axis=0)
    return np.median(steps.reshape(-1, 25), axis=1).max(), np.median(steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    seconds = parser.parse_args().seconds
    torch.set_num_threads(available_cores())
    minilm = yaml.safe_load((ROOT / "tools/workloads/minilm.yaml").read_bytes())
    lion = yaml.safe_load((RULES / "lion.yaml").read_bytes())["optimizer"]
    lion["graph"] = RULES / "lion.onnxtxt"

    program = optgraph.compile(minilm | {"optimizer": lion})
    timings = benchmark(program, [], available_cores(), seconds)
    ours, floor = timings[OURS].median_ms, timings[FLOOR].median_ms
    print_row("custom", "Clip + Lion + EMA", "its floor", *compared(ours, floor))
    shapes = {p.name: p.shape for p in compiled_step(program).spec.parameters}
    print_row("custom", "LSTM", "torch eager", *compared(*time_lstm(shapes, seconds)))
    for name in FUNCTIONS:
        print_row(
            "custom", f"`{name}` alone", "torch", *compared(*time_function(name, seconds / 5))
        )
    label = "The slowest steps as a moment decays to 0"
    print_row("other", label, "our usual step", *compared(*time_decay()))


if __name__ == "__main__":
    main()

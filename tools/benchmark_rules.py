"""Time users' rules: beside our own, beside `torch.compile`, and on a matrix and its transpose.

It also times the example rules on MiniLM's shapes, single functions, and a moment that decays to 0.

Usage: python tools/benchmark_rules.py [PART ...] [--seconds S] [--shape ROWS COLUMNS]
"""

import argparse
import functools
import multiprocessing
import os
import runpy
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import torch
import yaml
from figure_rows import compared, print_row

import optgraph
import optgraph.torch
from optgraph import custom
from optgraph.api.program import compiled_step
from optgraph.base.cores import available_cores
from optgraph.bench.measure import FLOOR, OURS, benchmark, interleave

ROOT = Path(__file__).parent.parent
RULES = ROOT / "examples/rules"
LSTM = runpy.run_path(str(RULES / "lstm.py"))
FUNCTIONS = {"Log": torch.log, "Pow": torch.pow, "Sin": torch.sin, "Cos": torch.cos}
# How many matrices AdamW steps, and how many Newton-Schulz does.
ADAMW_MATRICES, NEWTON_SCHULZ_MATRICES = 8, 4


def adamw(
    param,
    grad,
    step,
    m=custom.state(holds="mean"),
    v=custom.state(holds="square"),
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0.01,
):
    """AdamW as its paper has it. It takes symbols from optgraph, and tensors from torch."""
    m = betas[0] * m + (1 - betas[0]) * grad
    v = betas[1] * v + (1 - betas[1]) * grad**2
    m_hat, v_hat = m / (1 - betas[0] ** step), v / (1 - betas[1] ** step)
    update = m_hat / (v_hat**0.5 + eps) + weight_decay * param
    return {"param": param - lr * update, "m": m, "v": v}


@custom.rule(matrix=True)
def newton_schulz(param, grad, m=custom.state(), lr=0.02, momentum=0.95):
    """Muon's iteration as it is usually written, which is for a wide matrix."""
    m = momentum * m + grad
    x = m / (custom.norm(m) + 1e-7)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return {"param": param - lr * x, "m": m}


def weights_of(count, shape):
    """Matrices with gradients, which are the same at each call."""
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(0.02 * torch.randn(shape)) for _ in range(count)]
    for weight in weights:
        weight.grad = 0.01 * torch.randn(shape)
    return weights


def our_adamw(weights):
    return optgraph.torch.AdamW(weights).step


def users_adamw(weights):
    return optgraph.torch.optimizer_class(custom.rule(adamw))(weights).step


def compiled_adamw(weights):
    """A step in which `torch.compile` sees the function `adamw` applied to all the weights."""
    moments = [(torch.zeros_like(x), torch.zeros_like(x)) for x in weights]
    count = torch.zeros(())

    @torch.compile(fullgraph=True)
    @torch.no_grad()
    def step():
        count.add_(1)
        for weight, (m, v) in zip(weights, moments, strict=True):
            new = adamw(weight, weight.grad, count, m, v)
            weight.copy_(new["param"])
            m.copy_(new["m"])
            v.copy_(new["v"])

    return step


def first_step_ms(make_step, shape):
    """The time from having the weights and their gradients to the end of the first step."""
    torch.set_num_threads(available_cores())
    weights = weights_of(ADAMW_MATRICES, shape)
    start = time.perf_counter()
    make_step(weights)()
    return 1000 * (time.perf_counter() - start)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def compare_adamw(seconds, shape):
    """A user's AdamW beside ours and beside `torch.compile`, after checking that all agree."""
    # This part runs first, so the caches are still empty. It fills them for the steps below.
    first_steps = [in_new_process(first_step_ms, x, shape) for x in (users_adamw, compiled_adamw)]
    label = "A user's AdamW, to the first step from cold caches"
    print_row("custom", label, "`torch.compile`", *compared(*first_steps))

    makers = {OURS: users_adamw, "our AdamW": our_adamw, "`torch.compile`": compiled_adamw}
    weights = {name: weights_of(ADAMW_MATRICES, shape) for name in makers}
    timings = interleave({name: make(weights[name]) for name, make in makers.items()}, seconds)
    ours = timings.pop(OURS).median_ms
    for peer, timing in timings.items():
        torch.testing.assert_close(weights[OURS], weights[peer], rtol=1e-3, atol=1e-4)
        print_row("custom", "A user's AdamW", peer, *compared(ours, timing.median_ms))


def compare_newton_schulz(seconds, shape):
    """A rule that is written for wide matrices on tall ones, beside their transposes."""
    tall = weights_of(NEWTON_SCHULZ_MATRICES, sorted(shape, reverse=True))
    wide = [torch.nn.Parameter(x.detach().T.contiguous()) for x in tall]
    for weight, original in zip(wide, tall, strict=True):
        weight.grad = original.grad.T.contiguous()
    optimizer_class = optgraph.torch.optimizer_class(newton_schulz)
    steps = {"tall": optimizer_class(tall).step, "wide": optimizer_class(wide).step}
    timings = interleave(steps, seconds)
    torch.testing.assert_close(tall, [x.T for x in wide], rtol=1e-3, atol=1e-3)
    cells = compared(timings["tall"].median_ms, timings["wide"].median_ms)
    print_row("custom", "A user's Newton-Schulz, on tall matrices", "their transposes", *cells)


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


def compare_examples(seconds):
    minilm = yaml.safe_load((ROOT / "tools/workloads/minilm.yaml").read_bytes())
    lion = yaml.safe_load((RULES / "lion.yaml").read_bytes())["optimizer"]
    lion["graph"] = RULES / "lion.onnxtxt"

    program = optgraph.compile(minilm | {"optimizer": lion})
    timings = benchmark(program, [], available_cores(), seconds)
    ours, floor = timings[OURS].median_ms, timings[FLOOR].median_ms
    print_row("custom", "Clip + Lion + EMA", "its floor", *compared(ours, floor))
    shapes = {p.name: p.shape for p in compiled_step(program).spec.parameters}
    print_row("custom", "LSTM", "torch eager", *compared(*time_lstm(shapes, seconds)))


def compare_functions(seconds):
    for name in FUNCTIONS:
        cells = compared(*time_function(name, seconds / len(FUNCTIONS)))
        print_row("custom", f"`{name}` alone", "torch", *cells)


def compare_decay():
    label = "The slowest steps as a moment decays to 0"
    print_row("other", label, "our usual step", *compared(*time_decay()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="adamw, newton-schulz, examples, functions, decay")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--shape", type=int, nargs=2, default=[1536, 384])
    options = parser.parse_args()
    parts = {
        "adamw": functools.partial(compare_adamw, options.seconds, options.shape),
        "newton-schulz": functools.partial(compare_newton_schulz, options.seconds, options.shape),
        "examples": functools.partial(compare_examples, options.seconds),
        "functions": functools.partial(compare_functions, options.seconds),
        "decay": compare_decay,
    }
    if unknown := sorted(set(options.parts) - parts.keys()):
        parser.error(f"there is no part {unknown[0]!r}")
    torch.set_num_threads(available_cores())
    with tempfile.TemporaryDirectory() as caches:
        os.environ["OPTGRAPH_CACHE_DIR"] = f"{caches}/optgraph"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{caches}/torch"
        # torch keeps its precompiled headers among the temporary files, whatever its cache is.
        os.environ["TMPDIR"] = tempfile.tempdir = caches
        for name, part in parts.items():
            if name in options.parts or not options.parts:
                part()


if __name__ == "__main__":
    main()

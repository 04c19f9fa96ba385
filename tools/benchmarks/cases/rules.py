"""Times users' rules: beside our own, beside `torch.compile`, and on a matrix and its transpose."""

import functools
import runpy
import time

import numpy as np
import onnx
import torch

import optgraph
import optgraph.torch
from optgraph import custom
from optgraph.bench.measure import interleave
from tools.benchmarks.cells import compared
from tools.benchmarks.harness import ROOT
from tools.benchmarks.in_torch import equal_matrices, weights_of

LSTM = runpy.run_path(str(ROOT / "examples/rules/lstm.py"))
FUNCTIONS = {"Log": torch.log, "Pow": torch.pow, "Sin": torch.sin, "Cos": torch.cos}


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


def time_adamw(shapes, seconds):
    """The milliseconds to the end of each AdamW's first step, and those of its later steps."""
    makers = {"user": users_adamw, "compiled": compiled_adamw, "ours": our_adamw}
    weights = {name: weights_of(shapes) for name in makers}
    torch.optim.SGD(weights["ours"])  # The first optimizer imports much of torch.
    steps, first = {}, {}
    for name, make in makers.items():
        start = time.perf_counter()
        steps[name] = make(weights[name])
        steps[name]()
        first[name] = 1000 * (time.perf_counter() - start)
    later = {name: timing.median_ms for name, timing in interleave(steps, seconds).items()}
    for peer in ("compiled", "ours"):
        torch.testing.assert_close(weights["user"], weights[peer], rtol=1e-3, atol=1e-4)
    return first, later


def compare_adamw(run):
    arguments = equal_matrices(run), run.size(2, 0)
    source = f"from {__name__} import time_adamw\nresult = time_adamw(*{arguments})"
    first, later = run.script(source, is_cold=True)
    label = "A user's AdamW, to the first step from empty caches"
    yield label, "`torch.compile`", *compared(first["user"], first["compiled"])
    yield "A user's AdamW", "`torch.compile`", *compared(later["user"], later["compiled"])
    yield "A user's AdamW", "our AdamW", *compared(later["user"], later["ours"])


def compare_newton_schulz(run):
    """A rule that is written for wide matrices on tall ones, beside their transposes."""
    tall = weights_of(equal_matrices(run)[:2])
    wide = [torch.nn.Parameter(x.detach().T.contiguous()) for x in tall]
    for weight, original in zip(wide, tall, strict=True):
        weight.grad = original.grad.T.contiguous()
    optimizer_class = optgraph.torch.optimizer_class(newton_schulz)
    steps = {"tall": optimizer_class(tall).step, "wide": optimizer_class(wide).step}
    found = run.medians(steps, 2)
    torch.testing.assert_close(tall, [x.T for x in wide], rtol=1e-3, atol=1e-3)
    yield "A user's Newton-Schulz, on tall matrices", "their transposes", *compared(*found.values())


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


def compare_lstm(run):
    rng, shapes = np.random.default_rng(0), {str(n): x for n, x in enumerate(equal_matrices(run))}
    params, grads = ({n: rng.standard_normal(s, "f") for n, s in shapes.items()} for _ in range(2))
    theirs = [[torch.tensor(x).view(-1) for x in each.values()] for each in (params, grads)]
    state = optgraph.compile({"parameters": shapes, "optimizer": LSTM["OPTIMIZER"]}).bind(params)
    steps = {"ours": functools.partial(state.step, grads, loss=1), "torch": eager_lstm(*theirs)}
    found = run.medians(steps, 2)
    for ours, peer in zip(params.values(), theirs[0], strict=True):
        np.testing.assert_allclose(ours.ravel(), peer, atol=1e-3, rtol=1e-3)
    yield "The example of an LSTM", "torch eager", *compared(*found.values())


def time_function(run, name):
    """Our milliseconds and torch's for one element-wise function."""
    rng, size = np.random.default_rng(0), run.size(1 << 22, 100)
    param, grad = (rng.uniform(0.5, 2, size).astype("f") for _ in range(2))
    operands = ["grad", "grad"] if name == "Pow" else ["grad"]
    graph = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        rule (float[N] param, float[N] grad) => (float[N] next_param)
        {{ next_param = {name}({", ".join(operands)}) }}
    """)
    manifest = {"parameters": {"p": [size]}, "optimizer": {"kind": "custom", "graph": graph}}
    state = optgraph.compile(manifest).bind({"p": param})
    arguments, out = [torch.tensor(grad)] * len(operands), torch.empty(size)
    steps = {
        "ours": functools.partial(state.step, {"p": grad}),
        "torch": functools.partial(FUNCTIONS[name], *arguments, out=out),
    }
    found = run.medians(steps, 0.5)
    np.testing.assert_allclose(param, out, rtol=1e-6, atol=1e-7)
    return found.values()


def compare_functions(run):
    for name in run.each(FUNCTIONS):
        yield f"`{name}` alone", "torch", *compared(*time_function(run, name))


def measure(run):
    for compare in (compare_adamw, compare_newton_schulz, compare_lstm, compare_functions):
        for cells in compare(run):
            yield "rules", *cells

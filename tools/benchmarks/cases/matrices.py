"""Times the matrix rules beside their peers: Adafactor on a model, and the others on one layer."""

import functools
import statistics

import pytorch_optimizer
import torch

import optgraph.torch
from tools.benchmarks.cells import compared
from tools.benchmarks.in_torch import RATE, step_of, weights_of

# SOAP finds new bases once in so many steps.
CYCLE = 10


class Loop(torch.optim.Optimizer):
    """Muon as people write it, in float32 through torch's BLAS."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            if not self.state[p]:
                self.state[p]["velocity"] = torch.zeros_like(p)
            x = p.grad.lerp(self.state[p]["velocity"].lerp_(p.grad, 0.05), 0.95)
            is_tall = p.shape[0] > p.shape[1]
            x = (x.T if is_tall else x).div_(x.norm().clamp(min=1e-7))
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(
                    x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
                )
            rate = group["lr"] * max(1, p.shape[0] / p.shape[1]) ** 0.5
            p.mul_(1 - 0.1 * group["lr"]).sub_(x.T if is_tall else x, alpha=rate)


def first_layer(run, workload):
    """The shapes of the matrices in a workload's first hidden layer, which the others repeat."""
    shapes = run.shapes(workload)
    names = [name for name in shapes if name.startswith(("encoder.layer.0.", "h.0."))]
    return [shapes[name] for name in names if len(shapes[name]) == 2]


def medians(run, makers, shapes, seconds):
    return run.medians({name: step_of(make, shapes) for name, make in makers.items()}, seconds)


def adafactor(run):
    makers = {
        "ours": optgraph.torch.Adafactor,
        "torch loop": functools.partial(torch.optim.Adafactor, foreach=False),
        "torch foreach": functools.partial(torch.optim.Adafactor, foreach=True),
    }
    found = medians(run, makers, run.shapes("minilm").values(), 3)
    ours = found.pop("ours")
    best = min(found, key=found.get)
    yield "Adafactor", "minilm", best, *compared(ours, found[best])


def muon(run):
    for workload in run.each(["minilm", "gpt2"]):
        makers = {"ours": optgraph.torch.Muon, "peer": Loop}
        found = medians(run, makers, first_layer(run, workload), 3)
        yield "Muon", f"{workload}, one layer", "a float32 loop", *compared(*found.values())
    # Without bfloat16 instructions, torch takes seconds for a whole layer.
    makers = {"ours": optgraph.torch.Muon, "peer": torch.optim.Muon}
    found = medians(run, makers, first_layer(run, "minilm")[:1], 2)
    yield "Muon", "One square matrix of minilm", "torch, in bfloat16", *compared(*found.values())


def normuon(run):
    makers = {"ours": optgraph.torch.NorMuon, "peer": optgraph.torch.Muon}
    found = medians(run, makers, first_layer(run, "minilm"), 2)
    yield "NorMuon", "minilm, one layer", "our Muon", *compared(*found.values())


def soap(run):
    """Yields the mean step of whole cycles. Each step has new gradients, so the factors fill."""
    makers = {"SOAP": optgraph.torch.SOAP, "peer": pytorch_optimizer.SOAP}
    makers["KL-SOAP"] = functools.partial(optgraph.torch.SOAP, kl=True)
    weights = {name: weights_of(first_layer(run, "minilm")) for name in makers}

    def draw_gradients(name):
        for weight in weights[name]:
            weight.grad = 0.01 * torch.randn(weight.shape)

    steps = {name: make(weights[name], lr=RATE).step for name, make in makers.items()}
    before = {name: functools.partial(draw_gradients, name) for name in makers}
    rounds = run.rounds(steps, 0, before, fewest=2 * CYCLE)
    ours, peer, with_kl = map(statistics.mean, rounds.values())
    yield "SOAP", "minilm, one layer", "pytorch_optimizer", *compared(ours, peer)
    yield "KL-SOAP", "minilm, one layer", "our SOAP", *compared(with_kl, ours)


def measure(run):
    for compare in (adafactor, muon, normuon, soap):
        for cells in compare(run):
            yield "matrices", *cells

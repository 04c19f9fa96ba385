"""Time Muon and Adafactor beside torch's, a plain float32 loop and HeavyBall's.

Usage: python tools/benchmark_matrices.py [--workloads NAME...] [--peers NAME...] [KIND ...]
"""

import argparse
import functools
from pathlib import Path

import torch
import yaml
from figure_rows import compared, print_row

import optgraph.torch
from optgraph.base.cores import available_cores
from optgraph.bench.measure import interleave

WORKLOADS = Path(__file__).parent / "workloads"
RATE = 1e-5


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


def muon_peers():
    import heavyball

    return {
        "a float32 loop": Loop,
        "torch in bfloat16": torch.optim.Muon,
        "HeavyBall": heavyball.Muon,
    }


def adafactor_peers():
    return {
        f"torch {mode}": functools.partial(torch.optim.Adafactor, foreach=mode == "foreach")
        for mode in ("loop", "foreach")
    }


def shapes_of(kind, workload):
    """The shapes that an optimizer is timed on. Muon gets only the hidden layers' matrices."""
    shapes = yaml.safe_load((WORKLOADS / f"{workload}.yaml").read_bytes())["parameters"]
    is_hidden = ("encoder.layer.", "h.")
    return [
        x for n, x in shapes.items() if kind != "muon" or (len(x) == 2 and n.startswith(is_hidden))
    ]


def step_of(make, shapes):
    """A function that steps new weights of these shapes with the optimizer that `make` gives."""
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(0.02 * torch.randn(shape)) for shape in shapes]
    for weight in weights:
        weight.grad = 0.01 * torch.randn_like(weight)
    grads, optimizer = [x.grad for x in weights], make(weights, lr=RATE)

    if hasattr(optimizer, "train"):
        optimizer.train()

    def step():
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad  # HeavyBall takes them away
        optimizer.step()

    return step


def compare(kind, workload, seconds, peers):
    """Print our time beside each peer's for Muon, and beside the best peer's for Adafactor."""
    name, shapes = kind.title(), shapes_of(kind, workload)
    makers = {"ours": getattr(optgraph.torch, name)}
    makers |= muon_peers() if kind == "muon" else adafactor_peers()
    steps = {
        key: step_of(make, shapes)
        for key, make in makers.items()
        if key == "ours" or not peers or key in peers
    }
    times = {key: x.median_ms for key, x in interleave(steps, seconds).items()}
    ours = times.pop("ours")
    shown = list(times) if kind == "muon" else [min(times, key=times.get)]
    for peer in shown:
        print_row("matrices", name, workload, peer, *compared(ours, times[peer]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["adafactor", "muon"])
    parser.add_argument("--workloads", nargs="+", default=["minilm", "gpt2"])
    parser.add_argument("--peers", nargs="+", help="only these")
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(available_cores())
    for workload in arguments.workloads:
        for kind in arguments.kinds:
            compare(kind, workload, arguments.seconds, arguments.peers)


if __name__ == "__main__":
    main()

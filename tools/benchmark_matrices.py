"""Time the matrix rules beside their peers: Muon and Adafactor on a model, or more on one layer.

Usage: python tools/benchmark_matrices.py [KIND...] [--one-layer] [--workloads NAME...]
           [--peers NAME...] [--uncompiled]
"""

import argparse
import functools
import random
import statistics
import time
from pathlib import Path

import heavyball
import pytorch_optimizer
import torch
import yaml
from figure_rows import compared, print_row

import optgraph.torch
from optgraph.base.cores import available_cores
from optgraph.bench.measure import interleave

WORKLOADS = Path(__file__).parent / "workloads"
RATE = 1e-5
# SOAP finds new bases once in so many steps.
CYCLE = 10
TITLES = {"muon": "Muon", "normuon": "NorMuon", "soap": "SOAP", "kl-soap": "KL-SOAP"}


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


def heavyball_soap(name):
    """One of HeavyBall's classes, with the factors and the refreshes that the others have."""
    settings = {"precondition_frequency": CYCLE, "max_precond_dim": 10000, "merge_dims": False}
    return functools.partial(getattr(heavyball, name), **settings)


def layer_contenders(kind):
    """What makes our optimizer, and what makes each of its peers."""
    if kind == "muon":
        return optgraph.torch.Muon, muon_peers()
    if kind == "normuon":
        return optgraph.torch.NorMuon, {"our Muon": optgraph.torch.Muon}
    if kind == "soap":
        peers = {"pytorch_optimizer": pytorch_optimizer.SOAP, "HeavyBall": heavyball_soap("SOAP")}
        return optgraph.torch.SOAP, peers
    peers = {"our SOAP": optgraph.torch.SOAP, "HeavyBall": heavyball_soap("KLSOAP")}
    return functools.partial(optgraph.torch.SOAP, kl=True), peers


def shapes_of(workload, layers=None):
    """All of a workload's shapes, or those of the matrices in the layers with this prefix."""
    shapes = yaml.safe_load((WORKLOADS / f"{workload}.yaml").read_bytes())["parameters"]
    if layers is None:
        return list(shapes.values())
    prefixes = (f"encoder.layer.{layers}", f"h.{layers}")
    return [
        shape for name, shape in shapes.items() if len(shape) == 2 and name.startswith(prefixes)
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
    # Muon is meant for the hidden layers alone.
    name, shapes = kind.title(), shapes_of(workload, "" if kind == "muon" else None)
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


class LayerRun:
    """An optimizer that has warmed up, and gets new gradients, so that its factors fill."""

    def __init__(self, make, shapes):
        self._generator = torch.Generator().manual_seed(0)
        self._weights = [torch.nn.Parameter(0.02 * self._noise(shape)) for shape in shapes]
        self._optimizer = optimizer = make(self._weights, lr=RATE)
        self.timed_step()
        # HeavyBall compiles its refresh when it first runs.
        if schedule := getattr(optimizer, "precond_schedule", None):
            optimizer.precond_schedule = 1.0
            self.timed_step()
            optimizer.precond_schedule = schedule
        self.timed_step()

    def _noise(self, shape):
        return torch.randn(shape, generator=self._generator)

    def timed_step(self):
        """Take a step, and return its milliseconds."""
        for weight in self._weights:
            weight.grad = 0.01 * self._noise(weight.shape)
        start = time.perf_counter()
        self._optimizer.step()
        return 1000 * (time.perf_counter() - start)


def compare_layer(kind, workload, seconds, peers):
    """Print our time for one layer beside each peer's. SOAP's is its mean over whole cycles."""
    ours, others = layer_contenders(kind)
    makers = {"ours": ours} | {key: x for key, x in others.items() if not peers or key in peers}
    runs = {key: LayerRun(make, shapes_of(workload, "0.")) for key, make in makers.items()}
    has_cycles, shuffler = kind.endswith("soap"), random.Random(0)
    times = {key: [] for key in runs}
    deadline = time.perf_counter() + seconds
    while not times["ours"] or time.perf_counter() < deadline:
        for _ in range(CYCLE if has_cycles else 1):
            for key in shuffler.sample(list(runs), len(runs)):
                times[key].append(runs[key].timed_step())
    typical = statistics.mean if has_cycles else statistics.median
    own = typical(times.pop("ours"))
    for peer, found in times.items():
        is_uncompiled = peer == "HeavyBall" and heavyball.utils.compile_mode is None
        name = f"{peer}, uncompiled" if is_uncompiled else peer
        print_row("layers", TITLES[kind], workload, name, *compared(own, typical(found)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"adafactor or muon; for one layer {list(TITLES)}")
    parser.add_argument("--one-layer", action="store_true")
    parser.add_argument("--workloads", nargs="+", default=["minilm", "gpt2"])
    parser.add_argument("--peers", nargs="+", help="only these")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--uncompiled", action="store_true", help="spares HeavyBall's many minutes")
    arguments = parser.parse_args()
    if arguments.uncompiled:
        heavyball.utils.compile_mode = None
    torch.set_num_threads(available_cores())
    run, kinds = (
        (compare_layer, TITLES) if arguments.one_layer else (compare, ["adafactor", "muon"])
    )
    for workload in arguments.workloads:
        for kind in arguments.kinds or kinds:
            run(kind, workload, arguments.seconds, arguments.peers)


if __name__ == "__main__":
    main()

"""Time each further optimizer beside the fastest mode of its own package.

Usage: python tools/benchmark_optimizers.py [--seconds S] [--workload NAME] [KIND ...]
"""

import argparse
import functools
import importlib
import inspect
from pathlib import Path

import torch
import yaml
from benchmark_matrices import step_of
from figure_rows import above, compared, print_row, times

import optgraph
from optgraph.api.program import compiled_step
from optgraph.base.cores import available_cores
from optgraph.bench.floor import floor_step
from optgraph.bench.measure import interleave, sample_data
from optgraph.format.torch_optim import NAMES
from optgraph.optimizers import OPTIMIZERS

WORKLOADS = Path(__file__).parent / "workloads"
# Other scripts time these.
ELSEWHERE = ("adam", "adamw", "sgd", "muon", "normuon", "soap", "adafactor", "custom")
# Its package cannot be imported without torchvision.
WITHOUT_PEER = ("adopt",)
KINDS = [kind for kind in OPTIMIZERS if kind not in (*ELSEWHERE, *WITHOUT_PEER)]
IN_HEAVYBALL = {"rmsprop": "RMSprop", "nadam": "NAdam", "ademamix": "AdEMAMix"}
IN_HEAVYBALL["schedule_free_adamw"] = "SFAdamW"
RATE = 1e-5


def in_pytorch(make, spec):
    """Yield the name and the step of each mode that a PyTorch optimizer's class has."""
    arguments = inspect.signature(make).parameters
    modes = {"loop": {"foreach": False} if "foreach" in arguments else {}}
    modes |= {key: {key: True} for key in ("foreach", "fused") if key in arguments}
    for mode, options in modes.items():
        params, grads = sample_data(spec)
        weights = [torch.from_numpy(x).clone() for x in params.values()]
        for weight, grad in zip(weights, grads.values(), strict=True):
            weight.grad = torch.from_numpy(grad).clone()
        optimizer = make(weights, lr=RATE, **options)
        if hasattr(optimizer, "train"):
            optimizer.train()
        yield mode, optimizer.step


def in_heavyball(name, spec):
    import heavyball

    return step_of(getattr(heavyball, name), [p.shape for p in spec.parameters])


def in_optax(make, spec):
    """Yield the jitted step of an Optax optimizer, with its name."""
    import jax
    import optax

    optimizer, (params, grads) = make(RATE), jax.device_put(sample_data(spec))
    held = [params, optimizer.init(params)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params, state, grads):
        changes, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, changes), state

    def step():
        held[:] = jax.block_until_ready(update(*held, grads))

    yield "jit", step


def compare(kind, workload, seconds):
    """Print one optimizer's time beside its package's best, its floor and HeavyBall's."""
    optimizer = OPTIMIZERS[kind]
    module, _, name = NAMES[kind].followed.rpartition(".")
    shapes = yaml.safe_load((WORKLOADS / f"{workload}.yaml").read_bytes())["parameters"]
    program = optgraph.compile({"parameters": shapes, "optimizer": {"kind": kind, "lr": RATE}})
    spec, package = compiled_step(program).spec, module.partition(".")[0]
    params, grads = sample_data(spec)
    steps = {"ours": functools.partial(program.bind(params).step, grads)}
    if not optimizer.sums_tensors:
        steps["floor"] = floor_step(program, *sample_data(spec), available_cores())
    peers = in_optax if package == "optax" else in_pytorch
    steps |= dict(peers(getattr(importlib.import_module(module), name), spec))
    if kind in IN_HEAVYBALL:
        steps["HeavyBall"] = in_heavyball(IN_HEAVYBALL[kind], spec)

    found = {key: x.median_ms for key, x in interleave(steps, seconds).items()}
    ours, floor, compiled = (found.pop(key, None) for key in ("ours", "floor", "HeavyBall"))
    best = min(found, key=found.get)
    more = above(ours, floor), times(compiled / ours) if compiled else ""
    print_row("rules", NAMES[kind].ours, f"{package} {best}", *compared(ours, found[best]), *more)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--workload", default="minilm")
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(available_cores())
    for kind in arguments.kinds:
        compare(kind, arguments.workload, arguments.seconds)


if __name__ == "__main__":
    main()

"""Time steps with narrow state, beside our own float32 step and other 8-bit optimizers.

Usage: python tools/benchmark_packed.py [--seconds S] [--alone] [WORKLOAD ...]
"""

import argparse
import functools
from dataclasses import replace
from pathlib import Path

import torch
import yaml
from figure_rows import compared, print_row

import optgraph
import optgraph.torch
from optgraph.api.build import build_kernels
from optgraph.api.program import compiled_step
from optgraph.bench.measure import interleave, sample_data
from optgraph.format.plan import Schedule
from optgraph.runtime.backends.library import host_cpu

WORKLOADS = Path(__file__).parent / "workloads"
EIGHT_BIT = {"moments": "8bit"}


def manifest_of(name):
    return yaml.safe_load((WORKLOADS / f"{name}.yaml").read_bytes())


def stepper(manifest, machine):
    """The step of a manifest on sample data, with kernels built for this kind of CPU."""
    step = compiled_step(optgraph.compile(manifest, target="onnx"))
    kernels = build_kernels(step.graph, step.plan(), machine, Schedule())
    params, grads = sample_data(step.spec)
    state = optgraph.Program(replace(step.artifact, kernels=kernels)).bind(params)
    return functools.partial(state.step, grads)


def in_bfloat16(manifest):
    """The same manifest, with bfloat16 parameters."""
    shapes = {p.name: p.shape for p in compiled_step(optgraph.compile(manifest)).spec.parameters}
    parameters = {name: {"shape": shape, "dtype": "bfloat16"} for name, shape in shapes.items()}
    return manifest | {"parameters": parameters}


def beside_float32(name, seconds):
    """Print the times of a workload's compact forms, beside its float32 step."""
    full = manifest_of(name)
    manifests = {
        "float32": full,
        "bfloat16": full | {"precision": {"moments": "bfloat16", "ema": "bfloat16"}},
        "8-bit moments": full | {"precision": EIGHT_BIT},
        "8-bit moments, bfloat16 weights, `split8`": in_bfloat16(full)
        | {"precision": EIGHT_BIT | {"master": "split8"}},
    }
    machines, own = {"": host_cpu()}, host_cpu().features
    if "avx512f" in own:
        machines[", AVX2"] = replace(host_cpu(), features=tuple(x for x in own if "512" not in x))
    for label, machine in machines.items():
        timings = interleave({key: stepper(x, machine) for key, x in manifests.items()}, seconds)
        peer = timings.pop("float32").median_ms
        for step, timing in timings.items():
            print_row("packed", name, step + label, *compared(timing.median_ms, peer))


def beside_others(name, seconds):
    """Print the time of our 8-bit AdamW beside those of torchao and bitsandbytes."""
    import bitsandbytes
    import torchao.optim

    makers = {
        "ours": functools.partial(optgraph.torch.AdamW, precision=EIGHT_BIT),
        "torchao": torchao.optim.AdamW8bit,
        "bitsandbytes": bitsandbytes.optim.AdamW8bit,
    }
    spec, steps = compiled_step(optgraph.compile(manifest_of(name))).spec, {}
    for label, make in makers.items():
        params, grads = sample_data(spec)
        weights = [torch.nn.Parameter(torch.from_numpy(x)) for x in params.values()]
        for weight, grad in zip(weights, grads.values(), strict=True):
            weight.grad = torch.from_numpy(grad)
        steps[label] = make(weights, lr=1e-5).step
    timings = interleave(steps, seconds)
    ours = timings.pop("ours").median_ms
    for label, timing in timings.items():
        print_row("packed-peers", label, *compared(ours, timing.median_ms))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["minilm", "gpt2"])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--alone", action="store_true", help="without torchao and bitsandbytes")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        beside_float32(name, arguments.seconds)
    if not arguments.alone:
        beside_others(arguments.workloads[0], arguments.seconds)


if __name__ == "__main__":
    main()

"""Times steps with narrow state, beside our own float32 step and other 8-bit optimizers."""

import functools
import importlib

import optgraph
import optgraph.torch
from optgraph.api.program import compiled_step
from optgraph.bench.measure import sample_data
from tools.benchmarks.cells import compared
from tools.benchmarks.in_torch import PACKED, equal_matrices, step_of

EIGHT_BIT = {"moments": "8bit"}
# The weights' dtype and the manifest's precision.
STATES = {
    "8-bit moments": ("float32", EIGHT_BIT),
    "bfloat16 moments and EMA": ("float32", {"moments": "bfloat16", "ema": "bfloat16"}),
    "8-bit moments, bfloat16 weights, `split8`": ("bfloat16", PACKED),
}


def full_step(manifest, dtype, precision):
    shapes = manifest["parameters"]
    parameters = {name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}
    program = optgraph.compile(manifest | {"parameters": parameters, "precision": precision})
    params, grads = sample_data(compiled_step(program).spec)
    return functools.partial(program.bind(params).step, grads)


def beside_float32(run, workload):
    states = {"float32": ("float32", {})} | dict(run.each(STATES.items()))
    steps = {name: full_step(run.manifest(workload), *state) for name, state in states.items()}
    found = run.medians(steps, 4)
    peer = found.pop("float32")
    for state, ours in found.items():
        yield "packed", workload, state, *compared(ours, peer)


def beside_other_packages(run):
    makers = {"ours": functools.partial(optgraph.torch.AdamW, precision=EIGHT_BIT)}
    for package in run.each(["torchao", "bitsandbytes"]):
        makers[package] = importlib.import_module(f"{package}.optim").AdamW8bit
    steps = {name: step_of(make, equal_matrices(run)) for name, make in makers.items()}
    found = run.medians(steps, 3)
    ours = found.pop("ours")
    for package, peer in found.items():
        yield "packed-peers", package, *compared(ours, peer)


def measure(run):
    for workload in run.each(["minilm", "gpt2"]):
        yield from beside_float32(run, workload)
    yield from beside_other_packages(run)

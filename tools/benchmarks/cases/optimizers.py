"""Times each further element-wise optimizer beside the fastest mode of its own package."""

import functools
import importlib
import inspect

import heavyball

import optgraph
import optgraph.torch
from optgraph.api.program import compiled_step
from optgraph.base.cores import available_cores
from optgraph.bench.floor import floor_step
from optgraph.bench.measure import sample_data
from optgraph.format.torch_optim import NAMES
from optgraph.optimizers import OPTIMIZERS
from tools.benchmarks.cells import above, compared
from tools.benchmarks.in_torch import RATE, equal_matrices, step_of, weights_of

# Other benchmarks time these.
ELSEWHERE = ("adam", "adamw", "sparse_adam", "sgd", "muon", "normuon", "soap", "adafactor")
# Its package cannot be imported without torchvision.
WITHOUT_PEER = ("adopt",)


def in_pytorch(make, spec):
    """The step of each mode that a PyTorch optimizer's class has, by name."""
    arguments = inspect.signature(make).parameters
    modes = {"loop": {"foreach": False} if "foreach" in arguments else {}}
    modes |= {key: {key: True} for key in ("foreach", "fused") if key in arguments}
    shapes = [p.shape for p in spec.parameters]
    return {mode: step_of(functools.partial(make, **x), shapes) for mode, x in modes.items()}


def in_optax(make, spec):
    """The jitted step of an Optax optimizer, by name."""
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

    return {"jit": step}


def beside_its_package(run, kind):
    manifest = {"parameters": run.shapes("minilm"), "optimizer": {"kind": kind, "lr": RATE}}
    program = optgraph.compile(manifest)
    spec = compiled_step(program).spec
    params, grads = sample_data(spec)
    steps = {"ours": functools.partial(program.bind(params).step, grads)}
    if not OPTIMIZERS[kind].sums_tensors:
        steps["floor"] = floor_step(program, *sample_data(spec), available_cores())
    module, _, name = NAMES[kind].followed.rpartition(".")
    package = module.partition(".")[0]
    modes_of = in_optax if package == "optax" else in_pytorch
    steps |= modes_of(getattr(importlib.import_module(module), name), spec)

    found = run.medians(steps, 1.5)
    ours, floor = found.pop("ours"), found.pop("floor", None)
    best = min(found, key=found.get)
    return NAMES[kind].ours, f"{package} {best}", *compared(ours, found[best]), above(ours, floor)


def beside_heavyball(run):
    weights = weights_of(equal_matrices(run))
    optimizer, grads = heavyball.RMSprop(weights, lr=RATE), [weight.grad for weight in weights]

    def give_gradients_back():
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad

    steps = {"ours": step_of(optgraph.torch.RMSprop, equal_matrices(run)), "peer": optimizer.step}
    found = run.medians(steps, 1.5, before={"peer": give_gradients_back})
    return "RMSprop, on equal matrices", "HeavyBall", *compared(found["ours"], found["peer"]), ""


def measure(run):
    kinds = [kind for kind in OPTIMIZERS if kind not in (*ELSEWHERE, *WITHOUT_PEER)]
    for kind in run.size(kinds, ["rmsprop"]):
        yield "optimizers", *beside_its_package(run, kind)
    yield "optimizers", *beside_heavyball(run)

"""Each optimizer's own package, over all its switches. Run as a script, it pickles Optax's results.

JAX has a process of its own, since its threads would endanger the tests that fork.
"""

import contextlib
import importlib.machinery
import importlib.util
import itertools
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from optgraph.format.torch_optim import NAMES
from optgraph.optimizers import OPTIMIZERS
from tests.rules.examples import choices_of, examples_of

KINDS = [kind for kind in NAMES if kind not in ("adam", "adamw", "sparse_adam", "sgd")]
IN_OPTAX = [kind for kind in KINDS if NAMES[kind].followed.startswith("optax")]
SHAPES = {"matrix": (5, 7), "conv": (3, 2, 3, 3), "vector": (33,), "scalar": (), "empty": (3, 0)}
# Growing gradients reach StableAdamW's limit, and shrinking ones Adamax's decay.
SCALES = (1, 0.3, 2, 9, 1, 0.1, 0.1, 1, 5, 1)
# The switches that the followed classes lack. Each has tests of its own.
OUR_SWITCHES = ("batch_axes", "split_rows", "cautious", "kl")


def groups_of(kind):
    """The defaults, and each combination of switches with other numbers."""
    choices, groups = {k: x for k, x in choices_of(kind).items() if k not in OUR_SWITCHES}, [{}]
    keys = [key for key in OPTIMIZERS[kind].defaults() if key not in OUR_SWITCHES]
    examples = {key: examples_of(kind, key) for key in keys}
    for n, chosen in enumerate(itertools.product(*choices.values())):
        own = {key: values[n % len(values)] for key, values in examples.items()}
        groups.append(own | dict(zip(choices, chosen, strict=True)))
    return groups


def tensors(step, dtype="float32"):
    """The gradients of a step, or for None the parameters."""
    rng, scale = np.random.default_rng(99 if step is None else step), SCALES[step or 0]
    drawn = {n: np.array(scale * rng.standard_normal(x), dtype) for n, x in SHAPES.items()}
    # A bias starts as zeros, and LAMB has a case for that.
    return drawn | ({"vector": 0 * drawn["vector"]} if step is None else {})


def timm_adopt():
    """timm's class, without the packages' own `__init__` files, which import torchvision."""
    from tests import needs

    needs.require("timm")
    spec = importlib.machinery.ModuleSpec("timm_optim", None, is_package=True)
    spec.submodule_search_locations = [str(needs.timm_folder() / "optim")]
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return importlib.import_module("timm_optim.adopt").Adopt


def oracle_of(kind):
    if kind == "adopt":
        return timm_adopt()
    module, _, name = NAMES[kind].followed.rpartition(".")
    return getattr(importlib.import_module(module), name)


def in_heavyball(name, start, grads, schedule=None, **settings):
    """A float64 array after steps of one of HeavyBall's classes, uncompiled.

    `schedule` says for the number of a step whether it ends with a new basis.
    """
    import heavyball
    import torch

    p = torch.tensor(start, dtype=torch.float64)
    with mock.patch.object(heavyball.utils, "compile_mode", None), contextlib.ExitStack() as stack:
        # Its scalars have the default dtype.
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        group = {"params": [p], **settings}
        optimizer = getattr(heavyball, name)([group], storage_dtype="float64", compile_step=False)
        optimizer.precond_schedule = schedule
        for grad in grads:
            p.grad = torch.tensor(grad, dtype=torch.float64)
            optimizer.step()
    return p.numpy()


def required(kind, settings):
    """These packages have no default rate."""
    if kind == "came":
        return {"lr": 2e-4} | settings
    return {"lr": 1e-3} | settings if kind in (*IN_OPTAX, "stable_adamw") else settings


def in_pytorch(kind, settings):
    import torch

    params = {name: torch.tensor(x) for name, x in tensors(None).items()}
    # torch's Adafactor divides by a tensor's size.
    stepped = [p for p in params.values() if p.numel() or kind != "adafactor"]
    arguments = dict(required(kind, settings))
    if kind == "adopt":
        # timm takes None for "off", and its highest rate as a key of a group.
        if arguments.get("clip_exp") == "off":
            arguments["clip_exp"] = None
        stepped = [{"params": stepped, "max_lr_snapshot": arguments.pop("max_lr_snapshot", 1e-3)}]
    optimizer = oracle_of(kind)(stepped, **arguments)
    if OPTIMIZERS[kind].has_modes:
        optimizer.train()
    for step in range(len(SCALES)):
        for name, grad in tensors(step).items():
            params[name].grad = torch.tensor(grad)
        optimizer.step()
    return {name: p.numpy() for name, p in params.items()}


def in_optax(kind, settings):
    """In float64, since in float32 its bias correction is good to only five digits."""
    import jax

    jax.config.update("jax_enable_x64", True)
    settings = required(kind, settings)
    betas = {f"b{n}": beta for n, beta in enumerate(settings.pop("betas", ()), 1)}
    optimizer = oracle_of(kind)(settings.pop("lr"), **betas, **settings)
    params, update = tensors(None, "float64"), jax.jit(optimizer.update)
    state = optimizer.init(params)
    for step in range(len(SCALES)):
        changes, state = update(tensors(step, "float64"), state, params)
        params = {name: p + np.array(changes[name]) for name, p in params.items()}
    return params


if __name__ == "__main__":
    results = {kind: [in_optax(kind, x) for x in groups_of(kind)] for kind in IN_OPTAX}
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))

"""The example rules, each beside a plain loop of its equations, and the race of the GPT example."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from examples.rules.adam_mini import adam_mini
from examples.rules.cautious_lion import cautious_lion
from examples.rules.low_rank import RANK, low_rank
from tests.support import (
    ROOT,
    assert_close,
    assert_same_update,
    bound,
    compiled,
    random_grads,
    random_params,
)

SHAPES = {"linear": [6, 35], "conv": [9, 2, 3], "gain": [21]}
SETTINGS = {"lr": 0.02, "betas": [0.8, 0.95], "weight_decay": 0.3}
STEPS = 5


def trained(manifest, backend):
    """The state after some steps, the first weights, and each tensor's gradients in float64."""
    program, state = bound({"parameters": SHAPES} | manifest, backend)
    history = [random_grads(program, step) for step in range(STEPS)]
    for grads in history:
        state.step(grads)
    by_tensor = {name: [grads[name].astype("float64") for grads in history] for name in history[0]}
    return state, random_params(program), by_tensor


def test_cautious_lion(backend):
    state, start, grads = trained({"optimizer": {"kind": cautious_lion, **SETTINGS}}, backend)
    shares = []
    for name in SHAPES:
        p, m = start[name].astype("float64"), 0
        for g in grads[name]:
            u = np.sign(0.8 * m + 0.2 * g)
            m = 0.95 * m + 0.05 * g
            mask = u * g > 0
            shares.append(mask.mean())
            p = p - 0.02 * (u * mask / mask.mean() + 0.3 * p)
        assert_same_update(state.params[name], p, start[name], STEPS, name)
        assert_close(state.slots[name]["m"], m, name)
    assert min(shares) < 0.9


def test_adam_mini(backend):
    manifest = {
        "optimizer": {"kind": adam_mini, **SETTINGS},
        "groups": [{"match": "gain", "by_rows": False}],
    }
    state, start, grads = trained(manifest, backend)
    for name, shape in SHAPES.items():
        blocks = 1 if name == "gain" else shape[0]
        p, m, v = start[name].astype("float64").reshape(blocks, -1), 0, 0
        for t, g in enumerate((x.reshape(blocks, -1) for x in grads[name]), 1):
            p = p - 0.02 * 0.3 * p
            m = 0.8 * m + 0.2 * g
            v = 0.95 * v + 0.05 * np.mean(g * g, axis=1, keepdims=True)
            p = p - 0.02 * (m / (1 - 0.8**t)) / (np.sqrt(v / (1 - 0.95**t)) + 1e-8)
        assert_same_update(state.params[name], p.reshape(shape), start[name], STEPS, name)
        assert np.asarray(state.slots[name]["v"]).size == shape[0]


def low_rank_in_torch(p, grads):
    """The rule for one wide matrix, with its moments in torch's own Adam."""
    small = p.new_zeros(RANK, p.shape[1])
    adam = torch.optim.Adam([small], lr=0.25 * 0.02, betas=(0.8, 0.95))
    for step, g in enumerate(grads):
        if step % 3 == 0:
            basis = torch.linalg.svd(g).U[:, :RANK]
            basis = basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()
        small.zero_().grad = basis.T @ g
        adam.step()
        p = (1 - 0.02 * 0.3) * p + basis @ small
    return p


def assert_low_rank_follows_torch(backend):
    shapes = {"wide": [12, 35], "tall": [40, 11], "conv": [10, 2, 3, 3]}
    parameters = {name: {"shape": shape, "dtype": "float64"} for name, shape in shapes.items()}
    optimizer = {"kind": low_rank, "update_every": 3, **SETTINGS}
    state, start, history = trained({"parameters": parameters, "optimizer": optimizer}, backend)
    for name, shape in shapes.items():
        arrays = [start[name], *history[name]]
        p, *grads = (torch.tensor(x.T if name == "tall" else x).flatten(1) for x in arrays)
        expected = low_rank_in_torch(p, grads).numpy()
        expected = expected.T if name == "tall" else expected.reshape(shape)
        assert_same_update(state.params[name], expected, start[name], STEPS, name, factor=128)
        assert np.asarray(state.slots[name]["m"]).size == RANK * p.shape[1]


def test_low_rank():
    assert_low_rank_follows_torch("onnxruntime")


def test_low_rank_finds_a_gradient_that_starts_late_and_misses_the_first_rows():
    program = compiled({"parameters": {"w": [16, 32]}, "optimizer": {"kind": low_rank}})
    weight, grad = np.zeros((2, 16, 32), np.float32)
    state = program.bind({"w": weight}, backend="reference")
    state.step({"w": grad})
    grad[RANK:] = np.random.default_rng(0).standard_normal((8, 32))
    state.step({"w": grad})
    assert np.abs(weight[RANK:]).max(axis=1).min() > 1e-4


@pytest.mark.slow
def test_low_rank_on_every_back_end(backend):
    assert_low_rank_follows_torch(backend)


@pytest.mark.slow
def test_the_matrix_rules_reach_adamws_loss_in_fewer_steps():
    command = [sys.executable, ROOT / "examples/gpt/compare.py", "--steps=120", "--seeds=1"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    steps = {name: float(x) for name, x in re.findall(r"^([\w-]+) +(\d+|nan) ", output, re.M)}
    assert steps.pop("AdamW") == 120
    assert len(steps) == 4 and all(count < 120 for count in steps.values()), output

"""The example rules, each beside a version in plain NumPy that shares nothing with it."""

import numpy as np
import onnx
import yaml

from examples.rules import lstm
from examples.rules.lamb import lamb
from tests.support import ROOT


def _from_file(name):
    optimizer = yaml.safe_load((ROOT / f"examples/rules/{name}.yaml").read_bytes())["optimizer"]
    return optimizer | {"graph": str(ROOT / "examples/rules" / optimizer["graph"])}


def saved(optimizer, path):
    """A manifest's `optimizer` with its rule in a file, so that JSON can hold it."""
    if "graph" not in optimizer:
        optimizer["kind"].save(path)
    elif isinstance(optimizer["graph"], str):
        return optimizer
    else:
        onnx.save(optimizer["graph"], path)
    return optimizer | {"kind": "custom", "graph": str(path)}


def numpy_lion(p, g, state, t, loss):
    m = state.get("m", 0)
    state["m"] = 0.99 * m + 0.01 * g
    return p - 1e-2 * (np.sign(0.9 * m + 0.1 * g) + 0.1 * p)


def numpy_last_four(p, g, state, t, loss):
    state["history"] = np.stack([g, *state.get("history", [0 * g] * 4)[:3]])
    return p - 0.1 * state["history"][:t].mean(axis=0)


def numpy_lamb(p, g, state, t, loss):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g**2
    u = state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + 1e-6) + 0.01 * p
    return p - 1e-2 * np.linalg.norm(p) / np.linalg.norm(u) * u


def numpy_lstm(p, g, state, t, loss):
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    features = np.stack([g, m, np.full_like(g, loss), *state.get("h", [0 * g] * 4)], axis=-1)
    gates = np.moveaxis(features @ lstm.GATES.T + lstm.BIASES, -1, 0)
    i, f, _, o = np.split(1 / (1 + np.exp(-gates)), 4)
    state["c"] = f * state.get("c", 0) + i * np.tanh(gates[8:12])
    state["h"] = o * np.tanh(state["c"])
    return p - 0.1 * (1 + np.tensordot(lstm.READOUT[0], state["h"], 1)) * m


RULES = {
    "lion": (_from_file("lion"), numpy_lion),
    "last_four": (_from_file("last_four"), numpy_last_four),
    "lamb": ({"kind": lamb}, numpy_lamb),
    "lstm": (lstm.OPTIMIZER, numpy_lstm),
}

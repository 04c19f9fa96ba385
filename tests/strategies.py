"""Random manifests that between them have each optimizer, storage format and kind of setting.

Compiling is what a random manifest costs, so all properties share `COVERING`, and its kernels.
Each choice is dealt from a shuffled deck, which gives every value once before it repeats any.
"""

import math
import random

import pytest

from optgraph import OptgraphError
from optgraph.manifest.resolve import read_manifest
from optgraph.optimizers import OPTIMIZERS
from tests.rules.examples import choices_of, examples_of

# SOAP magnifies rounding beyond these tests' tolerances, so rules/test_soap.py has its manifests.
# `sparse_adam` is `adam` with other defaults, and those settings are drawn for `adam`.
BUILT_IN = [kind for kind in OPTIMIZERS if kind not in ("soap", "sparse_adam")]
# Large enough that no tensor is one number, which can cancel and leave no scale to judge by.
SHAPES = [[15], [16], [17], [5, 7], [2, 1, 3, 4], [32769]]
EMPTY_SHAPES = [[0], [3, 0]]
# Large enough for 8-bit moments, and each ends within a block.
LARGE_SHAPES = [[67, 71], [4099], [32769]]
DTYPES = ["float32", "float32", "float64", "float16", "bfloat16"]
# The parameters' dtype, and the precision.
NARROW_STATES = [
    ("bfloat16", {"moments": "bfloat16", "ema": "bfloat16", "master": False}),
    ("float16", {"moments": "bfloat16", "ema": "float16", "master": False}),
    ("float32", {"moments": "bfloat16", "ema": "bfloat16"}),
    ("bfloat16", {"master": "split16"}),
    ("bfloat16", {"master": "split8", "grads": "float32"}),
    ("bfloat16", {"master": "split8", "moments": "8bit"}),
    ("float32", {"moments": "8bit"}),
]
SECTIONS = {
    "schedule": [
        None,
        {"kind": "constant", "warmup_steps": 2},
        {"kind": "linear", "warmup_steps": 1, "total_steps": 4, "min_factor": 0.1},
        {"kind": "cosine", "total_steps": 5},
        {"kind": "wsd", "warmup_steps": 1, "decay_steps": 2, "total_steps": 4},
        {"kind": "multi_step", "milestones": [1, 3]},
    ],
    "clip": [None, {"norm": 1.5}, {"norm": 0.7, "scope": "tensor"}, {"value": 0.3}],
    "skip_nonfinite": [None, False, True, "tensor"],
    "running_state": [
        None,
        None,
        {"r": [33]},
        {"r": {"shape": [4, 5], "momentum": "cumulative"}, "s": [17]},
    ],
}
EMA_SCHEDULES = ["constant", "ratio", "warm", "power", "debiased", "swa"]
EMA_SETTINGS = {
    "decay": [0.7],
    "min_decay": [0.3],
    "update_after_step": [0, 1, 2],
    "update_every": [1, 2, 3],
}


class Dealer:
    """Deals from a deck for each name, and shuffles a new deck when one runs out."""

    def __init__(self, seed):
        self._random, self._decks = random.Random(seed), {}

    def one(self, name, values):
        if not self._decks.get(name):
            self._decks[name] = self._random.sample(list(values), len(values))
        return self._decks[name].pop()

    def some(self, name, choices):
        """A value for most keys of `choices`. The others are left to their defaults."""
        dealt = {key: self.one((name, key), [None, *values]) for key, values in choices.items()}
        return {key: value for key, value in dealt.items() if value is not None}


def examples(optimizer):
    """For each of its settings, the values to try."""
    numbers = {key: examples_of(optimizer.kind, key) for key in optimizer.defaults()}
    found = {"convention": list(optimizer.conventions)} | numbers | choices_of(optimizer.kind)
    # Only in Adam does a cautious decay go by a stored sign, which back ends can share.
    left_out = ("split_rows",) if optimizer.formula == "adam" else ("split_rows", "cautious")
    return {key: values for key, values in found.items() if key not in left_out}


def _settings(dealer, kind):
    dealt = dealer.some(kind, examples(OPTIMIZERS[kind]))
    # A manifest says "off" with false, and has no word for infinity, which is a default.
    return {key: False if x == "off" else x for key, x in dealt.items() if x != math.inf}


def _candidate(dealer, kind, narrow_states):
    """A manifest whose parts may not go together, with one of `narrow_states` if any are given."""
    first_shapes = LARGE_SHAPES if narrow_states else SHAPES
    if kind in ("muon", "normuon", "adafactor"):
        first_shapes = [shape for shape in first_shapes if len(shape) > 1]
    shapes = [dealer.one(repr(first_shapes), first_shapes)]
    for _ in range(dealer.one("more tensors", [0, 1, 2])):
        shapes.append(dealer.one("shape", SHAPES + EMPTY_SHAPES))
    if narrow_states:
        dtype, precision = dealer.one(repr(narrow_states), narrow_states)
        dtypes = [dtype]
    else:
        precision = dealer.one("precision", [{}, {}, {"grads": "float32"}])
        dtypes = [dealer.one("dtype", DTYPES) for _ in shapes[:2]]
    if kind in ("prodigy", "normuon") and not narrow_states:
        # Prodigy sums how far the weights have moved, which float32 knows to only a few digits.
        # NorMuon stores the squares of a matrix whose rounding Newton-Schulz has magnified.
        dtypes = ["float64"]
    parameters = {
        f"t{n}": {"shape": shape, "dtype": dtypes[n % len(dtypes)]}
        for n, shape in enumerate(shapes)
    }
    optimizer = {"kind": kind, **_settings(dealer, kind)}
    manifest = {"parameters": parameters, "optimizer": optimizer, "precision": precision}
    if not OPTIMIZERS[kind].sums_all and dealer.one("has a group", [False, True]):
        manifest["groups"] = [{"match": "t0", **_settings(dealer, kind)}]
    for section, values in SECTIONS.items():
        if (value := dealer.one(section, values)) is not None:
            manifest[section] = value
    if "ema" in precision or dealer.one("has an ema", [False, True]):
        manifest["ema"] = dealer.some("ema", EMA_SETTINGS)
        manifest["ema"]["schedule"] = dealer.one("ema schedule", EMA_SCHEDULES)
    if kind == "lion" or any(x.get("cautious") for x in (optimizer, *manifest.get("groups", ()))):
        # These go by a sign, which rounding decides where 16-bit gradients cancel exactly.
        manifest["precision"] = precision | {"grads": "float32"}
    return manifest


def _valid(dealer, kind, narrow_states):
    for _ in range(100):
        manifest = _candidate(dealer, kind, narrow_states)
        try:
            read_manifest(manifest)
        except OptgraphError:
            continue
        return manifest
    raise AssertionError(f"every manifest of {kind} was refused")


def random_manifests(seed):
    """By name, two for each optimizer, of which one has narrow state. Adam has more switches."""
    dealer, manifests = Dealer(seed), {}
    for kind in BUILT_IN:
        for number in range(4 if kind in ("adam", "adamw") else 2):
            narrow_states = NARROW_STATES if number % 2 else []
            manifests[f"{kind}-{number}"] = _valid(dealer, kind, narrow_states)
    # Many optimizers refuse packed state, so a deal may have missed some. AdamW takes any.
    for number, state in enumerate(NARROW_STATES):
        if not any(has_state(manifest, *state) for manifest in manifests.values()):
            manifests[f"adamw-state{number}"] = _valid(dealer, "adamw", [state])
    return manifests


def has_state(manifest, dtype, precision):
    has_dtype = any(p["dtype"] == dtype for p in manifest["parameters"].values())
    return has_dtype and manifest["precision"] == precision


def is_narrow(manifest):
    """Whether it asks for state in fewer bits than float32 has."""
    return bool(manifest["precision"].keys() - {"grads", "products"})


COVERING = random_manifests(seed=0)


def for_covering_manifests(chosen=lambda manifest: True, every=1):
    """Parametrizes a test's `manifest` by those that `chosen` accepts.

    With `every=3`, each third one is quick, and the others are left to `make test-slow`.
    """
    named = [(name, manifest) for name, manifest in COVERING.items() if chosen(manifest)]
    cases = [
        pytest.param(manifest, id=name, marks=[pytest.mark.slow] if number % every else [])
        for number, (name, manifest) in enumerate(named)
    ]
    return pytest.mark.parametrize("manifest", cases)

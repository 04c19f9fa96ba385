"""Cautious weight decay, in every rule whose decay is decoupled."""

import numpy as np
import pytest

from optgraph import OptgraphError
from optgraph.optimizers import OPTIMIZERS
from tests.rules import oracles
from tests.support import assert_close, assert_same_update, compiled, random_grads, random_params

# What each kind needs for a decoupled decay that is easy to see.
DECOUPLED = {kind: {} for kind, x in OPTIMIZERS.items() if "cautious" in x.settings} | {
    "adam": {"decay": "after"},
    "sparse_adam": {"decay": "before"},
    "nadam": {"decoupled_weight_decay": True},
    "radam": {"decoupled_weight_decay": True},
    "adopt": {"decoupled": True},
    "prodigy": {"d0": 0.1},
}
SHAPES = {"matrix": [6, 7], "vector": [33]}


def program_of(kinds, **settings):
    parameters = {
        f"{kind}.{name}": {"shape": shape, "dtype": "float64"}
        for kind in kinds
        for name, shape in SHAPES.items()
    }
    groups = [
        {"name": kind, "match": f"{kind}.*", "kind": kind, **DECOUPLED[kind], **settings}
        for kind in kinds
    ]
    return compiled({"parameters": parameters, "optimizer": "sgd", "groups": groups})


def last_step(kinds, backend, weight_decay, cautious):
    """The weights before and after a third step, which is the only one to have a decay."""
    program = program_of(kinds, lr=0.1, weight_decay=0, cautious=cautious)
    state = program.bind(params := random_params(program), backend=backend)
    for step in range(2):
        state.step(random_grads(program, step))
    before = {name: p.copy() for name, p in params.items()}
    for kind in kinds:
        state.groups[kind].weight_decay = weight_decay
    state.step(random_grads(program, 2))
    return before, params


def test_only_rules_with_a_decay_in_the_gradient_lack_it():
    lacking = OPTIMIZERS.keys() - DECOUPLED.keys()
    assert lacking == {"sgd", "rmsprop", "adagrad", "adadelta", "adamax"}


def test_a_weight_decays_only_where_its_update_has_its_sign():
    """The plain steps are those that each rule's oracle checks."""
    # LAMB's decay changes its trust ratio too, and the schedule-free update has a second term.
    kinds = [kind for kind in DECOUPLED if kind not in ("lamb", "schedule_free_adamw")]
    start, undecayed = last_step(kinds, "reference", 0, False)
    decayed, found = (last_step(kinds, "reference", 0.5, x)[1] for x in (False, True))
    for name, p in start.items():
        agrees = (p >= 0) == (p - undecayed[name] >= 0)
        assert 0.1 < agrees.mean() < 0.9 and (decayed[name] != undecayed[name]).all(), name
        assert_close(found[name], np.where(agrees, decayed[name], undecayed[name]), name)


def assert_follows_the_reference(backend):
    (start, found), (_, expected) = (
        last_step(DECOUPLED, on, 0.5, True) for on in (backend, "reference")
    )
    for name in start:
        assert_same_update(found[name], expected[name], start[name], 3, name, factor=128)


def test_the_graphs_follow_the_reference():
    assert_follows_the_reference("onnxruntime")


@pytest.mark.slow
def test_the_kernels_follow_the_reference(backend):
    assert_follows_the_reference(backend)


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("adamw", "AdamW", {}),
        ("nadam", "NAdam", {"decoupled_weight_decay": True}),
        ("schedule_free_adamw", "SFAdamW", {}),
    ],
)
def test_it_is_heavyballs(kind, name, settings):
    # The two put eps in different places.
    settings = settings | {"lr": 0.125, "betas": (0.6, 0.8), "eps": 1e-30, "weight_decay": 0.5}
    start, *grads = np.random.default_rng(0).standard_normal((7, 40))
    expected = oracles.in_heavyball(name, start, grads, cautious_weight_decay=True, **settings)
    optimizer = {"kind": kind, "cautious": True, **settings}
    parameters = {"w": {"shape": [40], "dtype": "float64"}}
    program = compiled({"parameters": parameters, "optimizer": optimizer})
    state = program.bind({"w": start.copy()}, backend="onnxruntime")
    for grad in grads:
        state.step({"w": grad})
    assert_same_update(state.params["w"], expected, start, len(grads))


@pytest.mark.parametrize(
    "optimizer", ["nadam", "radam", "adopt", {"kind": "prodigy", "decouple": False}]
)
def test_it_is_refused_with_a_decay_in_the_gradient(optimizer):
    manifest = {"parameters": {"w": [3]}, "optimizer": optimizer}
    with pytest.raises(OptgraphError, match="cautious: needs a decoupled decay; turn on `decouple"):
        compiled(manifest | {"groups": [{"match": "w", "cautious": True}]})

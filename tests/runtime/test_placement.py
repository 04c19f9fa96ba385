"""Moving, forking and snapshots."""

import numpy as np
import pytest
import torch

from optgraph import OptgraphError, RunningState
from optgraph.runtime.arrays import devices
from tests.support import (
    assert_identical,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
    train,
)

MANIFEST = {
    "parameters": {"a": [3, 5], "b": {"shape": [9], "dtype": "bfloat16"}, "cold": [1 << 30]},
    "groups": [{"match": "cold", "frozen": True}],
    "optimizer": {"kind": "adamw", "lr": 0.1},
    "ema": {"decay": 0.5},
    "running_state": {"r": [4]},
}


class Annex(type(devices.CPU)):
    """Host memory under another name. The second one has no room."""

    def __init__(self, number):
        self.name, self.number = f"annex:{number}", number

    def allocate(self, tensors, orders):
        if self.number:
            raise OptgraphError("not enough memory")
        return super().allocate(tensors, orders)


@pytest.fixture(autouse=True)
def annex(monkeypatch):
    monkeypatch.setitem(devices.KINDS, "annex", lambda n, _: Annex(n) if n < 2 else None)


def test_a_move_goes_on_with_new_arrays_and_the_same_handles():
    (program, state), (_, stayed) = bound(MANIFEST), bound(MANIFEST)
    old, group = state.params["a"], state.groups["default"]
    for run in (state, stayed):
        train(program, run, range(2))
        run.accumulate(random_grads(program, 9))
    assert state.to("cpu").params["a"] is old
    assert state.to("annex:0") is state and state.devices() == ["annex:0"]
    resting = old.copy()
    group.lr = stayed.groups["default"].lr = 0.01
    for run in (state, stayed):
        train(program, run, range(2, 5))
    assert_identical(contents(state.to(torch.device("cpu"))), contents(stayed))
    np.testing.assert_array_equal(old, resting)


def test_a_fork_shares_nothing():
    program, state = bound(MANIFEST)
    train(program, state, range(2))
    before, fork = contents(state), state.fork("annex")
    fork.groups["default"].lr = 1
    train(program, fork, range(2, 4))
    assert_identical(contents(state), before)
    assert (state.devices(), fork.devices(), fork.step_count) == (["cpu"], ["annex:0"], 4)


@pytest.mark.parametrize(
    ("device", "cause"),
    [("tpu", "no device 'tpu'"), ("annex:2", "no device"), ("annex:1", "memory"), (3, "'3'")],
)
def test_a_failed_move_leaves_the_state_usable(device, cause):
    program, state = bound(MANIFEST)
    for subject in (state, RunningState(np.zeros(2))):
        for call in (subject.to, subject.fork):
            with pytest.raises(OptgraphError, match=cause):
                call(device)
        assert subject.devices() == ["cpu"]
    with pytest.raises(OptgraphError, match="gradient of 'a' is on meta"):
        state.step({"a": torch.empty(3, 5, device="meta")})
    assert state.step(random_grads(program, 0)).applied


def test_frozen_tensors_cost_nothing():
    _, state = bound(MANIFEST)
    assert state.num_params() == 15 + 9 + 4
    assert sum(array.nbytes for array in contents(state).values()) < 1000


def test_a_snapshot_brings_back_the_model_and_leaves_the_optimizer():
    program, state = bound(MANIFEST)
    train(program, state, range(3))
    then, snapshot = contents(state), state.snapshot()
    train(program, state, range(3, 6))
    now = contents(state)
    with pytest.raises(OptgraphError, match="master/b"):
        state.restore({name: x for name, x in snapshot.items() if name != "master/b"})
    assert_identical(contents(state), now)
    state.restore(snapshot)
    model = {name: then[name] for name in ("param/a", "param/b", "master/b", "running/r")}
    assert_identical(contents(state), now | model)


def test_autograd_sees_every_write():
    program = compiled(MANIFEST)
    params = random_params(program)
    a = params["a"] = torch.nn.Parameter(torch.from_numpy(params["a"]))
    state = program.bind(params)
    writes = [
        lambda: state.step(random_grads(program, 0)),
        lambda: state.restore(state.snapshot()),
        lambda: state.load_state_dict(state.state_dict()),
        lambda: state.ema.copy_to(params),
        lambda: state.ema.applied().__enter__(),
    ]
    for write in writes:
        loss = (a * a).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

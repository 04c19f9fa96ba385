"""The one protocol of a step, as Python and an exported library drive it."""

import numpy as np
import pytest

from optgraph import OptgraphError
from optgraph.format import contract
from optgraph.runtime.state.train_state import bound_state
from tests.cuda.mirror import uploads
from tests.export.host import Host, Refused, export
from tests.support import (
    HAS_A_CARD,
    assert_identical,
    compiled,
    random_grads,
    random_params,
    spec_of,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)] if HAS_A_CARD else ["cpu"]
# NAdam has a scalar state, and the clip makes each part compute the scalars again.
MANIFEST = {
    "parameters": {"a": [70], "b": {"shape": [45], "dtype": "bfloat16"}, "c": [5]},
    "optimizer": "nadam",
    "clip": {"norm": 1, "scope": "tensor"},
    "skip_nonfinite": "tensor",
    "ema": {},
}


@pytest.mark.parametrize("device", DEVICES)
def test_no_counter_changes_even_for_a_moment_before_the_last_part(device, monkeypatch):
    program, place = compiled(MANIFEST), dict if device == "cpu" else uploads
    state = program.bind(place(random_params(program)))
    grads, core = place(random_grads(program, 0)), bound_state(state)

    def counters():
        return {name: np.array(core.arrays[name]) for name in contract.counters(spec_of(program))}

    def watched_step(batch, step=core.backend.step):
        reports = step(batch)
        seen.append(counters())
        return reports

    state.step(grads)
    before, seen = counters(), []
    monkeypatch.setattr(core.backend, "step", watched_step)
    with state.stepping() as step:
        for name in "ab":
            step.apply({name: grads[name]})
    *early, last = seen
    assert len(early) == 2 and last["count/steps"].tolist() == [2, 2, 1]
    for after_part in early:
        assert_identical(after_part, before)


def test_both_fronts_agree_on_any_sequence_of_calls(tmp_path):
    export(MANIFEST, tmp_path, "--cpu", "native")
    program, rng = compiled(MANIFEST), np.random.default_rng(0)
    host, state = Host(tmp_path, random_params(program)), program.bind(random_params(program))

    def some_grads():
        grads = random_grads(program, int(rng.integers(1000)))
        return {name: grad for name, grad in grads.items() if rng.random() < 0.7}

    for _ in range(40):
        for _ in range(rng.integers(3)):
            host.accumulate(grads := some_grads())
            state.accumulate(grads)
        grads = some_grads()
        early = [name for name in grads if rng.random() < 0.4]
        for name in early:
            host.call("apply", host.index(name), grads[name])
        report = host.step({name: grads[name] for name in grads if name not in early})
        assert report[2] == state.step(grads).lr
        assert_identical(
            host.buffers(), {n: x for n, x in state.state_dict().items() if n != "info"}
        )


def test_both_fronts_let_groups_change_a_common_number_one_by_one(tmp_path):
    manifest = {
        "parameters": {"a": [3], "b": [3]},
        "optimizer": "prodigy",
        "groups": [{"name": "own", "match": "b"}],
        "ema": {"schedule": "debiased"},
    }
    export(manifest, tmp_path, "--cpu", "native")
    program = compiled(manifest)
    host, state = Host(tmp_path, random_params(program)), program.bind(random_params(program))
    grads = random_grads(program, 0)
    host.call("set", "d_coef", "own", 2.0)
    state.groups["own"].d_coef = 2
    for refused, message in [
        (lambda: host.step(grads), "cannot differ in d_coef"),
        (lambda: state.step(grads), "cannot differ in d_coef"),
        (lambda: host.call("set", "ema_decay", None, 1.0), "below 1 to be debiased"),
        (lambda: state.hyper.__setitem__("ema_decay", 1), "below 1 to be debiased"),
    ]:
        with pytest.raises((Refused, OptgraphError), match=message):
            refused()
    host.call("set", "d_coef", "default", 2.0)
    state.groups["default"].d_coef = 2
    for one in (host, state):
        one.step(grads)
    assert_identical(host.buffers(), {n: x for n, x in state.state_dict().items() if n != "info"})

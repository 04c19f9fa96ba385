"""An exported library's eval and train modes, beside Python's."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from optgraph import OptgraphError
from tests.export.host import Host, Refused, export
from tests.support import assert_identical, compiled, random_grads, random_params

RULE = {"kind": "schedule_free_adamw", "lr": 0.1}
# Long enough for vectors and a tail, and for values that lie near a tie of each format.
LENGTH = 200_003


def manifest_of(dtypes, master):
    parameters = {dtype: {"shape": [LENGTH], "dtype": dtype} for dtype in dtypes}
    return {"parameters": parameters, "optimizer": RULE, "precision": {"master": master}}


GROUPED = {
    "parameters": {"free": [7], "own": [5], "idle": [3], "adam": [4], "empty": [0]},
    "optimizer": RULE,
    "groups": [{"match": "own", "betas": [0.7, 0.9]}, {"match": "adam", "kind": "adamw"}],
}


def twins(manifest, folder):
    program = compiled(manifest)
    return program, Host(folder, random_params(program)), program.bind(random_params(program))


def arrays_of(state):
    return {name: x for name, x in state.state_dict().items() if name != "info"}


def load(host, arrays):
    for name, buffer in host.buffers().items():
        buffer[...] = arrays[name]


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    export(GROUPED, folder := tmp_path_factory.mktemp("grouped"), "--cpu", "native")
    return folder


def step_all_but_idle(program, *runs):
    for number in range(3):
        grads = random_grads(program, number)
        grads.pop("idle", None)
        for run in runs:
            run.step(grads)


@pytest.mark.parametrize(
    "manifest",
    [
        manifest_of(["float32", "float64", "float16", "bfloat16"], master=False),
        manifest_of(["float16", "bfloat16"], master=True),
        manifest_of(["bfloat16"], master="split16"),
        manifest_of(["bfloat16"], master="split8"),
    ],
    ids=["no master", "master", "split16", "split8"],
)
@pytest.mark.slow
def test_each_storage_changes_mode_with_pythons_bits(manifest, tmp_path):
    export(manifest, tmp_path, "--cpu", "native")
    program, host, state = twins(manifest, tmp_path)
    step_all_but_idle(program, host, state)
    for params in (host.params, state.params):
        for weight in params.values():
            weight[:5] = [np.inf, -np.inf, 0, 65504, 1e-7]
    for mode in ("eval", "train", "eval"):
        before = {name: x.copy() for name, x in host.params.items()}
        host.call(mode)
        getattr(state, mode)()
        assert all((before[name] != x).any() for name, x in host.params.items())
        assert_identical(host.buffers(), arrays_of(state))


def test_each_group_moves_by_its_own_present_beta_and_only_once(grouped):
    program, host, state = twins(GROUPED, grouped)
    step_all_but_idle(program, host, state)
    host.call("set", "beta1", "default", 0.6)
    state.groups["default"].beta1 = 0.6
    for mode in ("train", "eval", "eval", "train", "train"):
        host.call(mode)
        getattr(state, mode)()
        assert_identical(host.buffers(), arrays_of(state))
    assert np.array_equal(host.params["idle"], random_params(program)["idle"])


def test_eval_mode_refuses_steps_and_a_step_part_way_refuses_it(grouped):
    program, host, state = twins(GROUPED, grouped)
    grads = random_grads(program, 0)
    host.call("apply", host.index("free"), grads["free"])
    with pytest.raises(Refused, match="part-way"):
        host.call("eval")
    host.step()
    state.step({"free": grads["free"]})
    host.call("eval")
    state.eval()
    for refused in (
        lambda: host.step(grads),
        lambda: host.accumulate(grads),
        lambda: host.call("apply", host.index("free"), grads["free"]),
    ):
        with pytest.raises(Refused, match="eval mode.*optgraph_train"):
            refused()
    assert_identical(host.buffers(), arrays_of(state))


def test_the_mode_travels_in_a_checkpoint_in_both_directions(grouped, tmp_path):
    program, host, state = twins(GROUPED, grouped)
    _, resumed_host, resumed_state = twins(GROUPED, grouped)
    step_all_but_idle(program, host, state)
    in_train_mode, grads = state.state_dict(), random_grads(program, 9)
    host.call("eval")
    state.eval()
    load(resumed_host, state.state_dict())
    save_file(host.buffers(), tmp_path / "plain.safetensors")
    resumed_state.load(tmp_path / "plain.safetensors")
    with pytest.raises(Refused, match="eval mode"):
        resumed_host.step(grads)
    with pytest.raises(OptgraphError, match=r"eval\(\) mode"):
        resumed_state.step(grads)

    resumed_host.call("train")
    for one in (state, resumed_state):
        one.train()
    for one in (state, resumed_state, resumed_host):
        one.step(grads)
    assert_identical(resumed_host.buffers(), arrays_of(state))
    assert_identical(arrays_of(resumed_state), arrays_of(state))

    load(host, in_train_mode)
    state.load_state_dict(in_train_mode)
    for one in (host, state):
        one.step(grads)
    assert_identical(host.buffers(), arrays_of(state))

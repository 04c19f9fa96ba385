"""Packed state in records, and changes of precision to and from it."""

import itertools
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import optgraph.torch
from optgraph import OptgraphError
from tests.support import (
    PACKED,
    ROOT,
    assert_identical,
    bound,
    compiled,
    contents,
    random_params,
    run_command,
    train,
)

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

PRECISIONS = {
    "wide": {},
    "split16": {"master": "split16"},
    "packed": PACKED["precision"],
    "lean": {"master": False, "moments": "bfloat16"},
}


def started(kind, order="C", backend="tvm"):
    program = compiled(PACKED | {"precision": PRECISIONS[kind]})
    params = {name: np.array(x, order=order) for name, x in random_params(program).items()}
    return program, program.bind(params, backend=backend)


def saved(kind, order="C", **options):
    program, state = started(kind, order)
    train(program, state, range(4))
    state.save("record", **options)
    return state


def master(state):
    return np.asarray(state.slots["a"].get("master", state.params["a"]), "f")


def assert_within(actual, expected, share):
    """But for the least values of a block."""
    actual, expected = np.asarray(actual, "f"), np.asarray(expected, "f")
    np.testing.assert_allclose(actual, expected, rtol=share, atol=2**-15 * np.abs(expected).max())


@pytest.mark.parametrize("order", "CF")
def test_a_resumed_run_has_the_same_bits(backend, order):
    (program, state), (_, resumed), (_, copied) = (started("packed", order, backend) for _ in "abc")
    train(program, state, range(3))
    state.save("record")
    resumed.load("record")
    copied.load_state_dict(state.state_dict())
    for one in (state, resumed, copied):
        train(program, one, range(3, 6))
    assert_identical(contents(resumed), contents(state))
    assert_identical(contents(copied), contents(state))


def test_a_fork_and_a_snapshot_keep_the_rest_of_a_weight():
    state = saved("packed", "F")
    fork, snapshot, before = state.fork(), state.snapshot(), master(state)
    assert_identical(contents(fork), contents(state))
    train(compiled(PACKED), state, [0])
    state.restore(snapshot)
    np.testing.assert_array_equal(master(state), before)


@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_another_layout_gets_blocks_of_its_own(backend, orders):
    source, (_, state) = saved("packed", orders[0]), started("packed", orders[1], backend)
    state.load("record")
    for slot in "mv":
        assert_within(state.slots["a"][slot], source.slots["a"][slot], 0)
    np.testing.assert_array_equal(master(state), master(source))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(PRECISIONS, 2)))
def test_precision_changes_either_way_on_request(old, new, order):
    source, (_, state) = saved(old, order), started(new, order)
    with pytest.raises(OptgraphError, match="convert=True"):
        state.load("record")
    state.load("record", convert=True)
    assert state.params["a"].tobytes() == source.params["a"].tobytes()
    share = {"packed": 2**-15, "lean": 2**-8}.get(new, 2**-23)
    np.testing.assert_allclose(master(state), master(source), rtol=share)
    for slot in "mv":
        share = {"packed": 1 / 16 + 2**-8, "lean": 2**-8}.get(new, 0)
        assert_within(state.slots["a"][slot], source.slots["a"][slot], share)


def test_a_master_that_was_saved_without_its_weights_is_split_beside_the_bound_ones():
    source, (_, state) = saved("wide", params=False), started("split16")
    for name, weight in source.params.items():
        state.params[name][...] = weight
    state.load("record", convert=True)
    np.testing.assert_allclose(master(state), master(source), rtol=2**-23)


def test_a_rest_that_was_saved_without_its_weights_makes_no_master():
    saved("split16", params=False)
    with pytest.raises(OptgraphError, match="lacks 'master/a'"):
        started("wide")[1].load("record", convert=True)


@pytest.mark.parametrize("order", "CF")
def test_no_tensor_is_ever_whole_in_float32(order):
    size = 1 << 22
    manifest = PACKED | {
        "parameters": {"a": {"shape": [2048, 2048], "dtype": "bfloat16"}},
        "ema": None,
    }
    bound(manifest | {"precision": {}})[1].save("wide")
    program = compiled(manifest)
    state = program.bind({"a": np.array(random_params(program)["a"], order=order)})

    def peak():
        tracemalloc.start()
        try:
            state.load("wide", convert=True)
            state.save("packed")
            state.load("packed")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Any one run may also import a module, or see one of Python's own tables grow.
    assert any(peak() < {"C": 1, "F": 3}[order] * size for _ in range(3))


def test_parts_that_do_not_fit_are_refused():
    content, (_, state) = saved("packed").state_dict(), started("wide")
    for damaged in (
        content | {"slot/m.scales/a": content["slot/m.scales/a"][1:]},
        content | {"info": content["info"] | {"orders": {"a": [0, 0]}}},
    ):
        with pytest.raises(OptgraphError, match="parts of '.*/a' do not fit"):
            state.load_state_dict(damaged, convert=True)
    assert state.step_count == 0


def test_records_and_folders_are_written_in_format_2():
    for kind in ("lean", "packed"):
        saved(kind)
        started(kind)[0].save(kind)
        with safe_open("record", "np") as file:
            assert file.metadata()["optgraph.format"] == "2"
        assert json.loads(Path(kind, "program.json").read_text())["format"] == 2


def test_a_record_and_a_folder_of_format_2_still_open():
    program = optgraph.load(ROOT / "tests/fixtures/folder-format-2")
    (_, expected), params = started("packed", "F"), random_params(program, 9)
    state = program.bind({name: np.array(x, order="F") for name, x in params.items()})
    state.load(ROOT / "tests/fixtures/record-format-2.safetensors")
    train(program, expected, range(5))
    train(program, state, [4])
    assert_identical(contents(state), contents(expected))


def test_the_command_takes_it_to_torch_and_back():
    source = saved("packed", "F")
    run_command("convert", "record", "--to", "torch", "-o", "torch.pt")
    held = torch.load("torch.pt")["state"][0]
    np.testing.assert_array_equal(held["exp_avg_sq"], source.slots["a"]["v"])
    np.testing.assert_allclose(held["master"], master(source), rtol=2**-23)

    Path("m.json").write_text(json.dumps(PACKED))
    run_command("convert", "torch.pt", "--to", "optgraph", "--manifest", "m.json", "-o", "back")
    _, state = started("packed", "F")
    for name, weight in source.params.items():
        state.params[name][...] = weight
    state.load("back")
    np.testing.assert_array_equal(master(state), master(source))
    assert_within(state.slots["a"]["m"], source.slots["a"]["m"], 0)


def test_the_command_refuses_a_packed_file_of_torch():
    weight = torch.zeros(4096, requires_grad=True)
    torch.save(optgraph.torch.AdamW([weight], precision={"moments": "8bit"}).state_dict(), "in.pt")
    output = run_command("convert", "in.pt", "--to", "optgraph", "-o", "out", status=2)
    assert "has packed state" in output

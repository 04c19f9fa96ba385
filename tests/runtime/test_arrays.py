"""What may be bound and given as a gradient, and what may not."""

import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from optgraph import OptgraphError
from tests.support import (
    BFLOAT16,
    HOST_BACKENDS,
    assert_close,
    assert_identical,
    bound,
    compiled,
    contents,
    random_grads,
    random_params,
)

SHAPE = (2, 3, 4, 5)
MANIFEST = {
    "parameters": {"a": SHAPE, "b": SHAPE},
    "optimizer": {"kind": "adamw", "lr": 0.1},
    "clip": {"value": 1},
    "skip_nonfinite": True,
    "ema": {},
}


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def misaligned(array, offset):
    memory = (
        np.zeros(array.nbytes + offset, np.uint8)[offset:].view(array.dtype).reshape(array.shape)
    )
    memory[...] = array
    return memory


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


DENSE = {
    "plain": lambda x: x.copy(),
    "fortran": np.asfortranarray,
    "off by 4": lambda x: misaligned(x, 4),
    "off by 1": lambda x: misaligned(x, 1),
    "torch": torch.tensor,
    "parameter": lambda x: torch.nn.Parameter(torch.tensor(x)),
    "channels last": lambda x: torch.tensor(x).to(memory_format=torch.channels_last),
    "slice of a tensor": lambda x: torch.tensor(np.stack([x, x]))[1],
    "dlpack": lambda x: OnlyDLPack(x.copy()),
}
STRIDED = {
    "reversed": lambda x: x[::-1].copy()[::-1],
    "every other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "read-only": read_only,
    "lazily negated": lambda x: torch.tensor(-x)._neg_view(),
}


def two_steps(backend, make_parameter, make_gradient):
    program = compiled(MANIFEST)
    params = {name: make_parameter(x) for name, x in random_params(program).items()}
    state = program.bind(params, backend=backend)
    for step in range(2):
        state.step({name: make_gradient(g) for name, g in random_grads(program, step).items()})
    given = params["a"]
    live = given.detach().numpy() if torch.is_tensor(given) else np.from_dlpack(given)
    assert (live == state._state.arrays["param/a"]).all()
    assert state.slots["a"]["m"].strides == live.strides
    return contents(state)


@pytest.mark.parametrize("kind", DENSE)
def test_any_dense_parameter_with_any_gradient(backend, kind):
    expected = two_steps(backend, np.copy, np.copy)
    for make_gradient in (DENSE | STRIDED).values():
        assert_identical(two_steps(backend, DENSE[kind], make_gradient), expected)


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack])
def test_bfloat16_tensors(wrap):
    program, expected = bound({**MANIFEST, "parameters": {"a": {"shape": [33], "dtype": "bf16"}}})

    def tensor(array):
        return torch.tensor(array.astype("f")).bfloat16()

    weight, grads = tensor(expected.params["a"]), random_grads(program, 0)
    program.bind({"a": wrap(weight)}).step({"a": wrap(tensor(grads["a"]))})
    expected.step(grads)
    assert (weight.float().numpy() == expected.params["a"].astype("f")).all()


def test_gradients_are_never_written_and_may_be_broadcast(backend):
    p = np.zeros((2, 3), "f")
    manifest = {
        "parameters": {"p": [2, 3]},
        "optimizer": {"kind": "sgd", "lr": 1},
        "clip": {"value": 2},
    }
    row = np.array([1, 2, 3], "f")
    compiled(manifest).bind({"p": p}, backend=backend).step({"p": np.broadcast_to(row, (2, 3))})
    assert p.tolist() == [[-1, -2, -2]] * 2 and row.tolist() == [1, 2, 3]


def test_a_gradient_that_is_part_of_the_state_is_read_first(backend):
    results = []
    for copy in (np.copy, np.asarray):
        _, state = bound(MANIFEST, backend)
        state.step({"a": copy(state.params["b"]), "b": copy(state.params["a"])})
        state.step({"a": copy(state.slots["b"]["m"]), "b": copy(state.slots["a"]["m"])})
        results.append(contents(state))
    assert_identical(*results)


def freed(offset, left=0):
    tensor = torch.zeros(offset + 120)[offset:].view(SHAPE)
    tensor.untyped_storage().resize_(left)
    return tensor


NEVER_VALID = {
    "shape": (lambda: np.zeros((2, 3, 20), "f"), r"shape \[2, 3, 20\], expected \[2, 3, 4, 5\]"),
    "torch shape": (lambda: torch.zeros(2, 3, 4, 4), "shape"),
    "dtype": (lambda: np.zeros(SHAPE), "float64, expected float32"),
    "integers": (lambda: np.zeros(SHAPE, np.int32), "int32"),
    "torch integers": (lambda: torch.zeros(SHAPE, dtype=torch.int32), "int32"),
    "byte order": (lambda: np.zeros(SHAPE, ">f4"), "dtype"),
    "objects": (lambda: np.zeros(SHAPE, object), "dtype"),
    "list": (lambda: np.zeros(SHAPE).tolist(), "is a list"),
    "masked": (lambda: np.ma.zeros(SHAPE, "f"), "masked"),
    "sparse": (lambda: torch.ones(SHAPE).to_sparse(), "sparse"),
    "meta": (lambda: torch.zeros(SHAPE, device="meta"), "is on meta"),
    "freed": (lambda: freed(0), "memory"),
    "freed view": (lambda: freed(50), "memory"),
    "shrunk": (lambda: freed(50, left=480), "memory"),
}


@pytest.mark.parametrize("kind", NEVER_VALID)
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_a_bad_array_is_refused_before_anything_is_written(backend, kind):
    make, message = NEVER_VALID[kind]
    program, state = bound(MANIFEST, backend)
    before, good = contents(state), np.ones(SHAPE, "f")
    for call in (state.step, state.accumulate, lambda x: program.bind(x, backend=backend)):
        with pytest.raises(OptgraphError, match=f"'b'.*{message}"):
            call({"a": good, "b": make()})
    assert_identical(contents(state), before)
    assert state.step().grad_norm == 0


@pytest.mark.parametrize("kind", [*STRIDED, "read-only dlpack"])
def test_a_parameter_must_be_dense_and_writable(kind):
    make = STRIDED.get(kind, lambda x: OnlyDLPack(read_only(x)))
    with pytest.raises(OptgraphError, match="'b' is (read-only|not dense)"):
        compiled(MANIFEST).bind({"a": np.ones(SHAPE, "f"), "b": make(np.ones(SHAPE, "f"))})


def test_the_remedy_for_an_immutable_array_works():
    class Immutable(OnlyDLPack):
        """Like JAX's arrays."""

        def __array__(self, dtype=None, copy=None):
            return np.array(np.from_dlpack(self), dtype, copy=copy)

    program = compiled({"parameters": {"w": [2]}, "optimizer": {"kind": "sgd", "lr": 0.5}})
    ones = Immutable(read_only(np.ones(2, "f")))
    with pytest.raises(OptgraphError, match=r"'w' is read-only.*JAX.*numpy\.array\(x\)"):
        program.bind({"w": ones})
    program.bind({"w": (copy := np.array(ones))}).step({"w": ones})
    assert copy.tolist() == [0.5, 0.5]


def test_names():
    program, state = bound(MANIFEST)
    with pytest.raises(OptgraphError, match="no tensor 'bb'; did you mean 'b'.*\nparams lacks 'b'"):
        program.bind({"a": state.params["a"], "bb": state.params["b"]})
    for wrong in ({"c": np.ones(SHAPE, "f")}, {"c": None}, {3: None}):
        with pytest.raises(OptgraphError, match="no parameter"):
            state.step(wrong)
    with pytest.raises(OptgraphError, match="must be a dict"):
        state.step([np.ones(SHAPE, "f")] * 2)


def test_overlap_must_be_declared_and_a_tie_must_be_real():
    memory = np.zeros(240, "f")

    def at(start):
        return memory[start : start + 120].reshape(SHAPE)

    compiled(MANIFEST).bind({"a": at(0), "b": at(120)})
    for start in (0, 119):
        with pytest.raises(OptgraphError, match="overlap in memory.*tied_to"):
            compiled(MANIFEST).bind({"a": at(0), "b": at(start)})
    frozen = compiled({**MANIFEST, "groups": [{"match": "a", "frozen": True}]})
    with pytest.raises(OptgraphError, match="overlap in memory"):
        frozen.bind({"a": at(0), "b": at(0)})
    tied = compiled({**MANIFEST, "parameters": {"a": SHAPE, "b": {"tied_to": "a"}}})
    with pytest.raises(OptgraphError, match="different memory"):
        tied.bind({"a": at(0), "b": at(120)})
    assert tied.bind({"b": (only := at(0))}).params["a"] is only


@pytest.mark.parametrize(
    "move",
    [
        lambda p: setattr(p, "data", p.data.clone()),
        lambda p: p.untyped_storage().resize_(0),
        lambda p: p.share_memory_(),
        lambda p: p.transpose_(0, 1),
    ],
)
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_a_tensor_that_torch_has_moved_is_noticed(backend, move):
    params = {"a": torch.zeros(SHAPE), "b": torch.zeros(SHAPE)}
    state = compiled(MANIFEST).bind(params, backend=backend)
    move(params["b"])
    with pytest.raises(OptgraphError, match="memory of 'b' has been replaced"):
        state.step({"a": torch.ones(SHAPE)})


def test_micro_batches_of_16_bit_gradients_are_summed_in_float32(backend):
    manifest = {
        "parameters": {"p": {"shape": [17], "dtype": "bf16"}},
        "optimizer": {"kind": "sgd", "lr": 1},
    }
    state = compiled(manifest).bind({"p": np.zeros(17, BFLOAT16)}, backend=backend)
    state.accumulate({"p": np.full(17, 1024, BFLOAT16)})
    for _ in range(3):
        state.accumulate({"p": np.ones(17, BFLOAT16)})
    state.step()
    assert_close(state.slots["p"]["master"], [-1027 / 4] * 17)
    state.step({"p": np.ones(17, BFLOAT16)})
    assert_close(state.slots["p"]["master"], [-1027 / 4 - 1] * 17)


@pytest.mark.parametrize("make", [np.copy, torch.tensor, np.asfortranarray])
def test_a_step_allocates_nothing_in_proportion_to_the_model(make):
    program, state = bound({**MANIFEST, "parameters": {"a": [1000, 1000]}})
    grads = {"a": make(random_grads(program, 0)["a"])}
    state.step(grads)
    tracemalloc.start()
    state.step(grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000


@pytest.mark.parametrize("make", [np.copy, torch.tensor])
def test_usual_gradients_are_found_natively(make, monkeypatch):
    program, state = bound(MANIFEST)
    monkeypatch.setattr(state._state.gradients, "_find_others", None)
    assert state.step({"a": make(random_grads(program, 0)["a"]), "b": None}).grad_norm > 0


def test_a_tensor_over_a_read_only_mapping_is_refused(tmp_path):
    np.save(tmp_path / "w.npy", np.ones(4, "f"))
    with warnings.catch_warnings(action="ignore"):
        w = torch.from_numpy(np.load(tmp_path / "w.npy", mmap_mode="r"))
    with pytest.raises(OptgraphError, match="'w' is read-only"):
        compiled({"parameters": {"w": [4]}, "optimizer": "sgd"}).bind({"w": w})


def test_a_parameter_dict_and_a_rate_that_requires_a_gradient():
    params = torch.nn.ParameterDict({"w": torch.ones(4)})
    state = compiled({"parameters": {"w": [4]}, "optimizer": "sgd"}).bind(params)
    state.step({"w": torch.ones(4)}, lr=torch.tensor(0.5, requires_grad=True).bfloat16())
    assert params["w"].tolist() == [0.5] * 4
    state.groups["default"]["lr"] = 0.25
    assert state.groups["default"].lr == 0.25
    with pytest.raises(OptgraphError, match="in place"):
        state.params["w"] = torch.ones(4)


def test_a_model_files_other_tensors_may_be_bound_and_are_exported(tmp_path):
    tensors = {"w": np.ones(2, "f"), "mask": np.ones(3, "f"), "ids": np.arange(3)}
    save_file(tensors, path := tmp_path / "m.safetensors")
    state = compiled({"model": {"path": path, "exclude": "mask"}, "ema": {}}).bind(tensors)
    state.fork().ema.export(path)
    assert_identical(dict(sorted(load_file(path).items())), tensors)

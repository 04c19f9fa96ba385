"""`state.ema` and the stand-alone `EMA`."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import optgraph
from optgraph import EMA, OptgraphError
from tests.support import (
    BFLOAT16,
    assert_close,
    assert_identical,
    bound,
    contents,
    normal,
    one_tensor,
    random_grads,
    train,
)

MANIFEST = {
    "parameters": {"a": [3, 5], "b": {"shape": [40], "dtype": "bfloat16"}, "t": {"tied_to": "a"}},
    "optimizer": {"kind": "adamw", "lr": 0.1},
    "ema": {"decay": 0.5},
}


def test_case_4_small_increments_add_up(backend):
    _, state = one_tensor([2], backend, "bfloat16", ema={"decay": 0.999})
    state.ema.copy_from({"p": np.ones(1, BFLOAT16)})
    for _ in range(1000):
        state.ema.update()
    assert state.ema.get_params()["p"] == pytest.approx(1.632, abs=5e-4)


def test_case_4_alone():
    (ema := EMA(0.999)).copy_from([np.ones(1, BFLOAT16)])
    for _ in range(1000):
        ema.update([np.full(1, 2, BFLOAT16)])
    assert ema.get_params()[0] == pytest.approx(1.632, abs=5e-4)


def test_before_its_first_update_the_average_reads_as_the_weights():
    _, state = bound(MANIFEST)
    assert_identical(state.ema.get_params(), dict(state.params))
    assert EMA().get_params() == {}


def test_applied_swaps_exactly_and_refuses_changes(tmp_path):
    program, state = bound(MANIFEST)
    train(program, state, range(3))
    state.save(tmp_path / "r")
    before, average = contents(state), state.ema.get_params()
    with pytest.raises(ZeroDivisionError), state.ema.applied():
        with state.ema.applied():
            pass
        for name, array in state.params.items():
            np.testing.assert_array_equal(array, average[name].astype(array.dtype))
        grads = random_grads(program, 0)
        for call in (state.step, state.accumulate, lambda _: state.load(tmp_path / "r")):
            with pytest.raises(OptgraphError, match=r"inside ema.applied\(\)"):
                call(grads)
        assert_identical(contents(state.fork()), before)
        raise ZeroDivisionError
    assert_identical(contents(state), before)
    assert state.step(grads).applied


def test_copies_check_everything_first():
    program, state = bound(MANIFEST)
    train(program, state, range(2))
    target = {"a": np.zeros((3, 5)), "b": np.zeros(41, "f")}
    with pytest.raises(OptgraphError, match="'b'"):
        state.ema.copy_to(target)
    with pytest.raises(OptgraphError, match="lacks 'b'"):
        state.ema.copy_from({"a": target["a"]})
    with pytest.raises(OptgraphError, match="lacks 'b'"):
        state.ema.copy_from({"a": target["a"], "b": np.arange(40)})
    assert not target["a"].any() and state.slots["a"]["ema"].all()
    state.ema.copy_to(target | {"b": np.zeros(40, "f"), "batches": np.array(3)})
    np.testing.assert_array_equal(target["a"], state.slots["a"]["ema"])


def test_an_average_moves_between_a_state_and_the_class(tmp_path):
    program, state = bound(MANIFEST)
    train(program, state, range(2))
    state.save(tmp_path / "state")
    (alone := EMA(0.5)).load(tmp_path / "state")
    alone.save(tmp_path / "alone")
    (other := bound(MANIFEST)[1]).ema.load(tmp_path / "alone")
    assert_identical(other.ema.get_params(), state.ema.get_params())


@pytest.mark.parametrize("dtype", [None, "bfloat16", torch.float16])
def test_transformers_loads_the_export(dtype, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    (model := GPT2LMHeadModel(config).eval()).save_pretrained(tmp_path)
    manifest = MANIFEST | {
        "model": tmp_path / "model.safetensors",
        "parameters": {"lm_head.weight": {"tied_to": "transformer.wte.weight"}},
        "groups": [{"match": "*.wpe.*", "frozen": True}],
    }
    params, tokens = dict(model.named_parameters()), torch.arange(8)[None]
    state = optgraph.compile(manifest).bind(params)
    for _ in range(3):
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        state.step({name: p.grad for name, p in params.items()})
    state.ema.export(tmp_path / "model.safetensors", dtype)
    loaded, report = GPT2LMHeadModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    stored = next(iter(load_file(tmp_path / "model.safetensors").values())).dtype
    assert str(stored).endswith(str(dtype or "float32"))
    with state.ema.applied():
        for name, weight in loaded.state_dict().items():
            assert torch.equal(weight, model.state_dict()[name].to(stored).to(weight.dtype))


def test_an_export_that_would_overflow_is_refused(tmp_path):
    (ema := EMA()).update({"w": np.array([1e6], "f")})
    with pytest.raises(OptgraphError, match="'w' has values too large for float16"):
        ema.export(tmp_path / "m", "float16")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("decay", [0.9, 0.95])
def test_ones_then_zeros_gives_the_decay(decay):
    ema = EMA(decay)
    for value in (1, 0):
        ema.update([np.full(3, value, "f")])
    assert_close(ema.get_params()[0], np.full(3, decay))


@pytest.mark.parametrize("view", ["parameters", "state_dict"])
def test_alone_it_follows_torch(view):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    theirs, ours = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8)), EMA(0.8)
    for step in range(6):
        for p in model.parameters():
            p.data = p.data + torch.randn_like(p)
        model.to(memory_format=torch.channels_last if step > 2 else torch.contiguous_format)
        theirs.update_parameters(model)
        ours.update(getattr(model, view)())
    ours.copy_to(getattr(model, view)())
    for mine, expected in zip(model.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.detach(), expected.detach())


@pytest.mark.parametrize("schedule", ["constant", "ratio", "warm", "power", "debiased", "swa"])
def test_alone_it_equals_a_state_across_a_save(schedule, tmp_path):
    settings = {"schedule": schedule, "decay": 0.9, "update_after_step": 1, "update_every": 2}
    p, state = one_tensor(np.zeros(35), "tvm", ema=settings)
    ema, rng = EMA(**settings), np.random.default_rng(0)
    for _ in range(9):
        ema.save(tmp_path / "r")
        (ema := EMA(**settings)).load(tmp_path / "r")
        p[:] = normal(rng, 35)
        ema.update({"p": np.repeat(p, 2)[::2]})
        state.ema.update()
        assert_identical(ema.get_params(), state.ema.get_params())


def test_alone_it_applies_and_restores():
    params, ema = [np.ones(3, "f"), np.ones((), BFLOAT16), np.ones(0)], EMA(0.5)
    ema.update(params)
    for p in params:
        p[...] = 3
    ema.update(params)
    with pytest.raises(OptgraphError, match="inside ema.applied"), ema.applied():
        assert all((p == 2).all() for p in params)
        ema.update(params)
    assert all((p == 3).all() for p in params)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"a": np.ones(4, "f"), "b": np.ones(2, "f")}, "'a'"),
        ({"a": np.ones(3, "f")}, "lacks 'b'"),
        ({"a": np.ones(3, "f"), "b": None}, "'b'"),
        ({"a": np.ones(3, "f"), "b": np.ones(2, "f"), "c": np.ones(1)}, "no tensor 'c'"),
        (np.ones(3), "dict or a list"),
    ],
)
def test_alone_it_refuses_other_tensors(params, message):
    (ema := EMA(0.5)).update(zeros := {"a": np.zeros(3, "f"), "b": np.zeros(2, "f")})
    with pytest.raises(OptgraphError, match=message):
        ema.update(params)
    assert_identical(ema.get_params(), zeros)


def test_its_settings_are_checked():
    with pytest.raises(OptgraphError, match="decay"):
        EMA(1.5)
    with pytest.raises(OptgraphError, match="update_every"):
        EMA(update_evry=2)


@pytest.mark.parametrize("alone", [True, False])
def test_weights_return_to_tensors_that_moved_inside_applied(alone):
    model = torch.nn.Linear(2, 2)
    params = dict(model.named_parameters())
    manifest = {"parameters": {"weight": [2, 2], "bias": [2]}, "ema": {}}
    ema = EMA() if alone else optgraph.compile(manifest).bind(params).ema
    ema.copy_from({name: torch.zeros_like(p) for name, p in params.items()})
    weight, bias = model.weight.clone(), model.bias.clone()
    with (
        pytest.raises(OptgraphError, match="'bias' changed") as caught,
        ema.applied(*[params] * alone),
    ):
        assert not model.double().float().weight.any()
        model.bias.data = torch.zeros(3)
    assert torch.equal(model.weight, weight)
    assert caught.value.weights["bias"].tolist() == bias.tolist()


def test_statistics_that_the_framework_keeps_are_not_replaced_by_placeholders(tmp_path):
    _, state = bound(MANIFEST | {"running_state": {"mean": [2]}})
    state.ema.copy_to({**state.params, "mean": (mean := np.ones(2, "f"))})
    assert mean.all()
    with pytest.raises(OptgraphError, match="lack 'mean'"):
        state.fork().ema.export(tmp_path / "m")


def test_the_decay_can_be_changed():
    p, state = one_tensor([1], "tvm", ema={})
    (alone := EMA()).update([p, np.arange(2)])
    state.step()
    p[:], alone.decay, state.ema.decay = 0, 0.25, 0.25
    alone.update([np.arange(2), p])
    state.step()
    assert alone.get_params()[0] == state.ema.get_params()["p"] == alone.decay == 0.25
    with pytest.raises(OptgraphError, match="ema_decay"):
        alone.decay = 2


def test_alone_it_follows_arrays_that_change_in_kind():
    (ema := EMA(0.5)).update({"w": np.zeros((2, 3), BFLOAT16)})
    expected, values = np.zeros((2, 3)), np.arange(6.0).reshape(2, 3)
    strided = np.repeat(values.astype(BFLOAT16), 2, axis=1)[:, ::2]
    for given in (strided, np.asfortranarray(values, "f"), values, values.astype("f")):
        given.flags.writeable = False
        ema.update({"w": given, "batches": np.array(3)})
        expected = (expected + values) / 2
        np.testing.assert_array_equal(ema.get_params()["w"], expected)
    assert ema.get_params()["w"].dtype == np.float64

"""Norms, guards and several averages in PyTorch, and a stand-alone EMA of a model."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import optgraph.torch
from optgraph import EMA, OptgraphError, custom
from tests.support import assert_close, run_command
from tests.torch_optimizer.models import WRAPPERS, assert_models_equal, loss_of, network

GUARDS = {
    "zclip": {"clip": {"kind": "zclip", "warmup_steps": 3}},
    "adagc": {"clip": {"kind": "adagc", "warmup_steps": 3}},
    "spikes": {"skip_spikes": {"window": 8, "sigmas": 3}},
}
POWERS = [{"schedule": "power", "sigma_rel": 0.05}, {"name": "long", "schedule": "power"}]


def adamw(model, in_backward=False, **keys):
    return optgraph.torch.Optimizer(model, {"optimizer": "adamw"} | keys, in_backward=in_backward)


def run(model, optimizer, steps):
    """Every seventh step has a spike."""
    for step in steps:
        optimizer.zero_grad()
        (loss_of(model, step) * (100 if step % 7 == 6 else 1)).backward()
        optimizer.step()


def through_a_file(content):
    torch.save(content, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_guards_and_averages_resume_exactly():
    keys = GUARDS["adagc"] | GUARDS["spikes"] | {"ema": POWERS}
    model, other = network(), network()
    optimizer, resumed = adamw(model, **keys), adamw(other, **keys)
    optimizer.ema.include_buffers(model)
    resumed.ema.include_buffers(other)
    run(model, optimizer, range(5))
    optimizer.emas["long"].decay = 0.5
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    copied = pickle.loads(pickle.dumps((model, optimizer, optimizer.emas["long"])))
    for each in ((model, optimizer), (other, resumed), copied[:2]):
        run(*each, range(5, 7))
        assert not each[1].report.applied
        run(*each, range(7, 10))
    for twin, average in ((other, resumed.emas[1]), (copied[0], copied[2])):
        assert_models_equal(twin, model)
        torch.testing.assert_close(
            average.get_params(), optimizer.emas[1].get_params(), rtol=0, atol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_is_that_of_the_runtime_and_may_join_a_run(guard):
    model, twin = network(), network()
    optimizer = adamw(model, **GUARDS[guard])
    state = optimizer.program.bind(dict(twin.named_parameters()), backend="reference")
    for step in range(9):
        run(model, optimizer, [step])
        report = state.step({name: p.grad for name, p in model.named_parameters()})
        assert report.applied == optimizer.report.applied
    for actual, expected in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(actual.detach(), expected.detach())

    plain = adamw(model)
    run(model, plain, range(2))
    with pytest.raises(OptgraphError, match="keep_settings"):
        optimizer.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(plain.state_dict(), keep_settings=True)
    run(model, optimizer, range(2))


@pytest.mark.slow
def test_a_window_of_another_length_starts_afresh():
    model = network()
    optimizer, longer = adamw(model, **GUARDS["spikes"]), adamw(model, skip_spikes=True)
    run(model, optimizer, range(3))
    with pytest.raises(OptgraphError, match="window of skip_spikes was 8, and is 128"):
        longer.load_state_dict(optimizer.state_dict())
    longer.load_state_dict(optimizer.state_dict(), keep_settings=True)
    run(model, longer, range(2))
    assert longer.state_dict()["param_groups"][0]["optgraph"]["count/spikes:norms"] == 2


def with_averages(model, names):
    """An optimizer with an average for each letter. That for "_" has no name."""
    averages = [{"decay": 0.9} | ({} if x == "_" else {"name": x}) for x in names]
    return optgraph.torch.AdamW(model.named_parameters(), ema=averages or None)


@pytest.mark.slow
@pytest.mark.parametrize("keep_settings", [False, True])
@pytest.mark.parametrize(("saved", "live"), [("ab", "ba"), ("_b", "b"), ("a", "_a")])
def test_an_average_never_gets_the_values_of_another(saved, live, keep_settings):
    model = network()
    run(model, optimizer := with_averages(model, saved), range(2))
    with pytest.raises(OptgraphError, match="keep the saved first one first"):
        with_averages(model, live).load_state_dict(
            optimizer.state_dict(), keep_settings=keep_settings
        )


@pytest.mark.slow
def test_a_renamed_average_restarts_only_on_request():
    model = network()
    run(model, optimizer := with_averages(model, "ab"), range(3))
    renamed = with_averages(model, "ac")
    with pytest.raises(OptgraphError, match="EMA b would be lost, and the EMA c would start"):
        renamed.load_state_dict(optimizer.state_dict())
    renamed.load_state_dict(optimizer.state_dict(), keep_settings=True)
    torch.testing.assert_close(renamed.ema.get_params(), optimizer.ema.get_params())
    torch.testing.assert_close(renamed.emas["c"].get_params(), dict(model.named_parameters()))


@pytest.mark.slow
@pytest.mark.parametrize("between", ["a", ""])
def test_an_average_that_was_left_out_does_not_come_back_stale(between):
    model = network()
    run(model, first := with_averages(model, "ab"), range(3))
    second, third = with_averages(model, between), with_averages(model, "ab")
    first.emas["b"].decay = 0.5
    second.load_state_dict(first.state_dict())
    run(model, second, range(3, 6))
    third.load_state_dict(second.state_dict())
    for name in {"a", "b"} - set(between):
        assert third.emas[name].decay == 0.9
        torch.testing.assert_close(third.emas[name].get_params(), dict(model.named_parameters()))


@pytest.mark.slow
def test_an_empty_mapping_is_an_average_with_the_defaults():
    model = network()
    run(model, optimizer := optgraph.torch.AdamW(model.parameters(), ema={}), range(2))
    assert optimizer.ema.decay == 0.999


def test_adagc_in_backward_gives_the_bits_of_a_whole_step():
    model, other = network(), network()
    run(model, adamw(model, **GUARDS["adagc"]), range(9))
    run(other, adamw(other, in_backward=True, **GUARDS["adagc"]), range(9))
    assert_models_equal(model, other)


def test_a_rule_with_two_epsilons_serves_any_number_of_tensors():
    @custom.rule
    def two(param, grad, v=custom.state(), lr=0.1, eps=1e-8, epsilon=1e-6):
        v = 0.9 * v + 0.1 * grad * grad
        return {"param": param - lr * grad / (custom.sqrt(v + epsilon) + eps), "v": v}

    model = network()
    run(model, optimizer := optgraph.torch.optimizer_class(two)(model.parameters()), range(2))
    assert all(optimizer.state[p]["step"] == 2 for p in model.parameters())


def test_snapshots_rebuild_a_whole_model(tmp_path):
    model = network()
    model.register_buffer("mask", torch.tensor([True, False]))
    optimizer = adamw(nn.DataParallel(model), ema=POWERS)
    for step in range(6):
        run(model, optimizer, [step])
        optimizer.emas.snapshot(tmp_path / f"{step}.snapshot", model=model)
    optimizer.emas["long"].export(tmp_path / "long", model=model)
    snapshots = tmp_path.glob("*.snapshot")
    run_command("average", *snapshots, "--sigma-rel", 0.1, "-o", tmp_path / "built")
    torch.testing.assert_close(load_file(tmp_path / "built"), load_file(tmp_path / "long"))
    network().load_state_dict(load_file(tmp_path / "built"), strict=False)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_resumed_runs_snapshots_follow_its_earlier_ones_and_no_others(tmp_path, is_pickled):
    def step_and_snapshot(model, optimizer, name):
        run(model, optimizer, [0])
        optimizer.emas.snapshot(tmp_path / name, model=model)

    def average(*names, status=0):
        options = "--sigma-rel", 0.1, "-o", tmp_path / "built", "--force"
        return run_command("average", *(tmp_path / x for x in names), *options, status=status)

    model, other = network(), network()
    step_and_snapshot(other, adamw(other, ema=POWERS), "other")
    step_and_snapshot(model, optimizer := adamw(model, ema=POWERS), "first")
    if is_pickled:
        model, resumed = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        (resumed := adamw(model, ema=POWERS)).load_state_dict(optimizer.state_dict())
    step_and_snapshot(model, resumed, "second")
    average("first", "second")
    assert "from another run" in average("other", "second", status=2)


# The arguments of the classes.


@pytest.mark.parametrize("in_backward", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_class_takes_the_sections_of_a_manifest(in_backward):
    keys = GUARDS["adagc"] | {"ema": POWERS, "norms": True}
    model, other = network(), network()
    given = copy.deepcopy(keys) | {"ema": tuple(POWERS)}
    optimizer = optgraph.torch.AdamW(model.named_parameters(), in_backward=in_backward, **given)
    given["clip"]["warmup_steps"] = 100
    run(model, optimizer, range(6))
    model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    before = copy.deepcopy(dict(model.named_parameters()))
    run(model, optimizer, [6])
    run(other, whole := adamw(other, **keys), range(7))
    assert_models_equal(model, other)
    torch.testing.assert_close(optimizer.emas["long"].get_params(), whole.emas[1].get_params())
    for name, parameter in other.named_parameters():
        three = parameter.grad, parameter - before[name], parameter
        expected = [x.double().norm().item() for x in three]
        assert optimizer.report.norms[name] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"clip": "zclip", "max_grad_norm": 1}, "either max_grad_norm or clip"),
        ({"ema": POWERS, "ema_decay": 0.9}, "either ema_decay or ema"),
        ({"clip": {"norm": -1}}, "^clip.norm"),
        ({"max_grad_norm": -1}, "^max_grad_norm"),
        ({"clip": "zclp"}, "zclip"),
        ({"norms": "grad"}, "^norms"),
        ({"skip_spikes": {"windw": 8}}, "window"),
        ({"clip": "zclip", "in_backward": True}, "adagc"),
    ],
)
def test_a_wrong_argument_is_named(given, message):
    with pytest.raises(OptgraphError, match=message):
        optgraph.torch.Lion(network().parameters(), **given)


@pytest.mark.slow
def test_a_class_skips_a_spike_of_the_loss():
    model = network()
    spikes = {"window": 8, "loss": True, "sigmas": 100}
    optimizer = optgraph.torch.SGD(model.parameters(), skip_spikes=spikes)
    for step in range(7):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step(loss=1e6 if step == 5 else 1 + step % 2)
        assert optimizer.report.applied == (step != 5)


@pytest.mark.slow
def test_a_conversion_says_what_torchs_file_leaves_out(tmp_path):
    model = network()
    optimizer = adamw(model, ema=POWERS, **GUARDS["adagc"])
    state = optimizer.program.bind(dict(model.named_parameters()))
    state.step({name: torch.ones_like(p) for name, p in model.named_parameters()})
    state.save(tmp_path / "record")
    output = run_command("convert", tmp_path / "record", "--to", "torch", "-o", tmp_path / "out")
    assert "ema:long" in output and "statistics" in output


def test_a_group_cannot_have_its_own_guard():
    with pytest.raises(OptgraphError, match="clip is for all.*your program's own, rename it"):
        optgraph.torch.AdamW([{"params": network().parameters(), "clip": "zclip"}])


@pytest.mark.slow
def test_a_rules_own_clip_keeps_its_meaning():
    @custom.rule
    def bounded(param, grad, lr=1.0, clip=1.0):
        return {"param": param - lr * custom.minimum(grad, clip)}

    weight = nn.Parameter(torch.zeros(4))
    optimizer = optgraph.torch.optimizer_class(bounded)([weight], clip=0.5, norms=True)
    weight.grad = torch.ones(4)
    optimizer.step()
    assert optimizer.report.norms["0"] == (2, 1, 1)


# The stand-alone average.

SOURCES = {
    "list": lambda model: list(model.parameters()),
    "names": lambda model: dict(model.named_parameters()),
    "state": lambda model: model.state_dict(),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("wrapper", ["plain", "parallel"])
def test_a_stand_alone_average_joins_a_checkpoint_and_exports_a_model(source, wrapper, tmp_path):
    model, ema, resumed = network(), EMA(0.5), EMA(0.5)
    wrapped = WRAPPERS[wrapper](model)
    resumed.load_state_dict(through_a_file(ema.state_dict()))
    for _ in range(2):
        model[4].bias.data += 1
        ema.update(SOURCES[source](wrapped))
    resumed.load_state_dict(through_a_file({"ema": ema.state_dict()})["ema"])
    expected = copy.deepcopy(model)
    expected[4].bias.data -= 0.5
    # The one knows its tensors by their memory, and the other only by their names or order.
    for average in (ema, resumed):
        average.export(tmp_path / "model", model=wrapped)
        torch.testing.assert_close(load_file(tmp_path / "model"), expected.state_dict())
    with pytest.raises(OptgraphError, match="no tensor for the averages"):
        ema.export(tmp_path / "model", model=nn.Linear(2, 2))

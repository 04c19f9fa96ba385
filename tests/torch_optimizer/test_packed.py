"""8-bit moments and split master weights under PyTorch."""

import copy
import io
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from optgraph import OptgraphError, OptgraphWarning
from optgraph.torch import SGD, Adam, AdamW, Optimizer
from tests.support import compiled
from tests.torch_optimizer.models import assert_models_equal
from tests.torch_optimizer.test_loading import resume

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

PACKED = {"moments": "8bit", "master": "split16"}
SMALLEST = {"moments": "8bit", "master": "split8"}
WIDE = {"moments": "float32", "master": True}
MOMENTS = ("exp_avg", "exp_avg_sq")
CODED = {f"{key}.{part}" for key in MOMENTS for part in ("codes", "scales")} | {"block_order"}
LAST = torch.channels_last


def network(layout=torch.contiguous_format):
    """A tied weight that 64 does not divide, and biases too small for 8 bits."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(21, 23, 3), nn.Conv2d(21, 23, 3))
    model[1].weight = model[0].weight
    return model.to(torch.bfloat16, memory_format=layout)


def made(precision=PACKED, layout=torch.contiguous_format, kind=AdamW, **options):
    model = network(layout)
    options |= {"momentum": 0.9, "dampening": 0.5} if kind is SGD else {}
    return model, kind(model.named_parameters(), 0.01, precision=precision, **options)


def give_gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    for p in model.parameters():
        grad = (torch.randn(p.shape, generator=generator) + 1).bfloat16()
        p.grad = torch.empty_like(p).copy_(grad) if p.requires_grad else None


def run(model, optimizer, steps=range(3)):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()
    return model, optimizer


def state_of(model, optimizer):
    return optimizer.state[model[0].weight]


def loaded(source, target):
    target[0].load_state_dict(source[0].state_dict())
    target[1].load_state_dict(source[1].state_dict())
    return target


def unpacked(model, optimizer):
    """The weight's state in float32."""
    kind = SGD if isinstance(optimizer, SGD) else AdamW
    return state_of(*loaded((model, optimizer), made(None, kind=kind)))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_go_on_alike(source, target):
    for pair in (source, target):
        run(*pair, [7, 8])
    assert_models_equal(source[0], target[0])
    assert_same(target[1].state_dict()["state"], source[1].state_dict()["state"])


def rounded():
    return pytest.warns(OptgraphWarning, match="more digits")


@pytest.mark.parametrize(
    ("precision", "options", "message"),
    [
        ({"moments": "4bit"}, {}, "precision.moments: expected one of.*8bit"),
        ({"moments": ["8bit"]}, {}, "precision.moments: expected one of"),
        ({"moment": "8bit"}, {}, "moments"),
        ({"moments": "8bit"}, {"amsgrad": True}, "`moments: 8bit` cannot hold.*amsgrad"),
        ({"master": "split8"}, {}, "is for bfloat16, and 'params.0.' is float16"),
    ],
)
def test_what_is_not_sound_is_refused_at_once(precision, options, message):
    half = nn.Parameter(torch.ones(3).half())
    with pytest.raises(OptgraphError, match=message):
        Adam([half], precision=precision, **options)
    _, optimizer = made(None)
    with pytest.raises(OptgraphError, match=message):
        optimizer.add_param_group({"params": [("half", half)], "precision": precision, **options})
    assert len(optimizer.param_groups) == 1


def test_a_word_is_no_precision():
    with pytest.raises(OptgraphError, match="precision: expected a dict"):
        made("8bit")
    with pytest.raises(OptgraphError, match="precision: expected a dict"):
        AdamW([{"params": network().parameters(), "precision": "8bit"}], 0.01)
    model, optimizer = made(None)
    run(model, optimizer)
    optimizer.param_groups[0]["precision"] = "8bit"
    with pytest.raises(OptgraphError, match="precision: expected a dict"):
        run(model, optimizer)


def test_a_group_overrides_the_optimizer_key_by_key():
    assert "precision" not in made(None)[1].defaults
    weights = [nn.Parameter(torch.ones(4096).bfloat16()) for _ in range(3)]
    groups = [{"params": [weight]} for weight in weights]
    groups[0]["precision"] = {"moments": "float32"}
    optimizer = AdamW(groups, precision=PACKED)
    optimizer.param_groups[1]["precision"]["master"] = True
    assert [optimizer.state[weight].keys() - {"step"} for weight in weights] == [
        {*MOMENTS, "param.low16"},
        CODED | {"master"},
        CODED | {"param.low16"},
    ]
    assert optimizer.defaults["precision"] == PACKED
    with pytest.raises(OptgraphError, match="seed is for all groups"):
        optimizer.add_param_group({"params": [torch.ones(1)], "precision": {"seed": 1}})


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_both_classes_equal_a_train_state(layout):
    precision = SMALLEST | {"seed": 5}
    manifest = {"optimizer": {"kind": "adamw", "lr": 0.01}, "precision": {"master": "split16"}}
    model, other, twin = network(layout), network(layout), network(layout)
    run(model, AdamW(model.named_parameters(), 0.01, precision=precision))
    run(other, optimizer := Optimizer(other, manifest, precision=precision))
    params = dict(twin.named_parameters())
    shapes = {name: {"shape": list(p.shape), "dtype": "bfloat16"} for name, p in params.items()}
    state = compiled(manifest | {"parameters": shapes, "precision": precision}).bind(params)
    for step in range(3):
        give_gradients(twin, step)
        state.step({name: p.grad for name, p in params.items()})
    assert_models_equal(model, twin)
    assert_models_equal(other, twin)
    for slot, key in zip("mv", MOMENTS, strict=True):
        np.testing.assert_array_equal(
            state.slots["0.weight"][slot], unpacked(other, optimizer)[key]
        )
    assert not torch.equal(run(*made(SMALLEST, layout))[0][0].weight, model[0].weight)
    optimizer.param_groups[0]["precision"] = WIDE
    with pytest.raises(OptgraphError, match="give a group's precision there"):
        optimizer.step()


@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_a_run_stays_near_torchs_in_float32(kind):
    model, optimizer = run(*made(kind=kind), range(40))
    options = {"momentum": 0.9, "dampening": 0.5} if kind is SGD else {}
    twin = network().float()
    run(twin, getattr(torch.optim, kind.__name__)(twin.parameters(), 0.01, **options), range(40))
    moved = twin[0].weight - network()[0].weight
    assert (unpacked(model, optimizer)["master"] - twin[0].weight).norm() < 0.06 * moved.norm()
    assert optimizer.state[model[0].bias].keys().isdisjoint(CODED)


def through_a_file(content):
    torch.save(content, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def without_strides(content):
    states = content["state"].items()
    return content | {"state": {n: {k: x.contiguous() for k, x in s.items()} for n, s in states}}


def test_a_split_master_is_reported_only_if_it_fits_no_parameter():
    wide, precision = nn.Linear(2, 2), {"master": "split8"}
    with pytest.warns(OptgraphWarning, match="no effect, since no parameter is bfloat16"):
        AdamW(wide.parameters(), precision=precision)
    optimizer = AdamW([*wide.parameters(), *network().parameters()], precision=precision)
    assert "param.low8" not in optimizer.state[wide.weight]


@pytest.mark.parametrize(("kind", "precision"), [(AdamW, PACKED), (AdamW, SMALLEST), (SGD, PACKED)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_every_way_of_saving_resumes_exactly(tmp_path, kind, precision, layout):
    source = run(*made(precision, layout, kind))
    for carry in (through_a_file, without_strides):
        target = made(precision, layout, kind)
        target[1].load_state_dict(carry(source[1].state_dict()))
        target[0].load_state_dict(source[0].state_dict())
        assert_go_on_alike(source, target)
    assert_go_on_alike(source, copy.deepcopy(source))
    assert_go_on_alike(source, pickle.loads(pickle.dumps(source)))
    for flat in (False, True):
        resume(source, target := made(precision, layout, kind), tmp_path / str(flat), flat=flat)
        assert_go_on_alike(source, target)


@pytest.mark.parametrize(("saved", "live"), [(None, PACKED), (PACKED, None)])
def test_a_partial_load_that_misses_the_moments_is_refused(tmp_path, saved, live):
    with pytest.raises(OptgraphError, match="'0.weight' have stepped.*all zero"):
        resume(run(*made(saved)), made(live), tmp_path, partial=True)


def test_a_parameter_whose_gradients_were_all_zero_resumes_without_a_warning(tmp_path):
    def two_layers():
        """As with LoRA, the first has no gradient to speak of until the second has moved."""
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        nn.init.zeros_(model[1].weight)
        return model, AdamW(model.parameters())

    source, target = two_layers(), two_layers()
    source[0](torch.ones(64)).sum().backward()
    source[1].step()
    with warnings.catch_warnings():
        warnings.simplefilter("error", OptgraphWarning)
        resume(source, target, tmp_path)
    assert_go_on_alike(source, target)


@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_torch_fails_on_a_packed_state_and_goes_on_from_an_unpacked_one(kind):
    source = run(*made(kind=kind))
    twin = network().float()
    theirs = getattr(torch.optim, kind.__name__)(twin.parameters())
    theirs.load_state_dict(copy.deepcopy(source[1].state_dict()))
    with pytest.raises((KeyError, RuntimeError), match="exp_avg|size"):
        run(twin, theirs)
    with pytest.raises(OptgraphError, match="does not survive a cast"):
        source[1].load_state_dict(theirs.state_dict())

    wide = loaded(source, made(None, kind=kind))
    assert "precision" not in wide[1].param_groups[0]
    theirs.load_state_dict(copy.deepcopy(wide[1].state_dict()))
    twin[0].weight.data.copy_(state_of(*wide)["master"])
    run(twin, theirs, [5])
    torch.testing.assert_close(state_of(*run(*wide, [5]))["master"], twin[0].weight.detach())


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_torchs_state_is_packed_to_nearest(kind, layout):
    options = {"momentum": 0.9, "dampening": 0.5} if kind is SGD else {}
    twin = network().float()
    source = run(twin, getattr(torch.optim, kind.__name__)(twin.parameters(), 0.01, **options))
    with rounded():
        target = loaded(source, made(layout=layout, kind=kind))
    assert target[1].param_groups[0]["precision"] == PACKED and state_of(*target)["step"] > 0
    for key in state_of(*source).keys() - {"step"}:
        expected = state_of(*source)[key]
        # Half a last place of 4 bits and of 8. Far below the block's largest, a value becomes 0.
        limits = {"rtol": 2**-4 + 2**-8, "atol": 2**-15 * float(expected.abs().max())}
        torch.testing.assert_close(unpacked(*target)[key], expected, **limits)


def test_only_a_load_that_loses_digits_warns():
    packed = run(*made())
    content = copy.deepcopy(loaded(packed, made(None))[1].state_dict())
    content["state"][0] |= {key: content["state"][0][key].bfloat16() for key in MOMENTS}
    packed[1].load_state_dict(content)
    content["state"][0]["exp_avg"][-1, -1, -1, -1] = 1 + 2**-7
    with rounded():
        packed[1].load_state_dict(content)
    with rounded():
        smallest = loaded(packed, made(SMALLEST))
    loaded(smallest, packed)


def test_a_master_is_split_and_joined_without_changing_a_weight():
    source = run(*made(None))
    master, weight = state_of(*source)["master"], source[0][0].weight.detach()
    master.view(torch.int32).view(-1)[:64].bitwise_and_(~0xFFFF).bitwise_or_(0x8000)  # ties
    weight.copy_(master)
    for precision, last_place in ((PACKED, 2**-23), (SMALLEST, 2**-15)):
        target = made(precision)
        with rounded():
            target[1].load_state_dict(source[1].state_dict())
        target[0].load_state_dict(source[0].state_dict())
        back = unpacked(*target)["master"]
        assert_same(back.bfloat16(), weight)
        torch.testing.assert_close(back, master, rtol=last_place, atol=0)


def test_a_change_between_steps_converts_as_a_load_does():
    live = run(*made(None))
    for precision in (PACKED, SMALLEST, WIDE, SMALLEST, WIDE | {"master": False}):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OptgraphWarning)
            target = loaded(live, made(precision))
        live[1].param_groups[0]["precision"] = precision
        assert_go_on_alike(live, target)
    assert state_of(*live).keys() == {"step", *MOMENTS}


def test_a_change_of_layout_makes_new_blocks_of_the_same_values():
    live = run(*made())
    for layout in (LAST, torch.contiguous_format):
        before, target = unpacked(*live), loaded(live, made(layout=layout))
        for key in ("exp_avg_sq", "master"):
            assert_same(unpacked(*target)[key], before[key])
        least = 2**-15 * float(before["exp_avg"].abs().max())
        assert (unpacked(*target)["exp_avg"] - before["exp_avg"]).abs().max() <= least
        live[0].to(memory_format=layout)
        assert_go_on_alike(live, target)


@pytest.mark.parametrize("kind", [AdamW, SGD])
@pytest.mark.parametrize("precision", [PACKED, None])
def test_a_damaged_state_is_refused_and_changes_nothing(kind, precision):
    key = "exp_avg" if kind is AdamW else "momentum_buffer"
    content = run(*made(kind=kind), range(5))[1].state_dict()
    state, target = content["state"][0], run(*made(precision, kind=kind))
    codes, scales, untouched = f"{key}.codes", f"{key}.scales", copy.deepcopy(target)
    for change, message in [
        ({scales: None}, "not their scales"),
        ({scales: None, codes: None, key: state[codes]}, "not their scales"),
        ({codes: None}, "lacks|expected int8"),
        ({scales: state[scales][1:]}, "shape"),
        ({scales: state[scales].float()}, "cast"),
        ({codes: state[codes].byte()}, "cast"),
        ({"param.low16": state["param.low16"].float()}, "cast"),
        ({key: torch.zeros(state[codes].shape)}, "has both"),
        ({"block_order": None}, "block_order"),
        ({"block_order": torch.tensor([0, 1, 1, 2])}, "block_order"),
    ]:
        with pytest.raises(OptgraphError, match=message):
            target[1].load_state_dict(content | {"state": content["state"] | {0: state | change}})
    assert_go_on_alike(untouched, target)


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_a_state_that_was_reset_by_zeroing_its_tensors_is_saved_and_converted(layout):
    source = run(*made(layout=layout))
    for tensor in state_of(*source).values():
        tensor.zero_()
    run(*source, [3])
    target = made(layout=layout)
    target[0].load_state_dict(source[0].state_dict())
    target[1].load_state_dict(without_strides(copy.deepcopy(source[1].state_dict())))
    expected = 0.001 * source[0][0].weight.grad.float() ** 2
    torch.testing.assert_close(unpacked(*target)["exp_avg_sq"], expected, rtol=2**-3, atol=1e-10)
    assert_go_on_alike(source, target)
    for _, optimizer in (source, target):
        optimizer.param_groups[0]["precision"] = WIDE
    assert_go_on_alike(source, target)


def test_a_load_never_rounds_v_to_0_beside_an_m():
    moves = []
    weight = nn.Parameter(torch.zeros(4096))
    weight.grad = torch.full_like(weight, 3e-19)
    theirs = torch.optim.Adam([weight], 1, eps=1e-30)
    for _ in range(3):
        theirs.step()
    ours = Adam([weight], precision={"moments": "8bit"})
    with rounded():
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    weight.grad.zero_()
    for optimizer in (theirs, ours):
        weight.data.zero_()
        optimizer.step()
        moves.append(float(weight.detach().abs().max()))
    assert 0.2 * moves[0] < moves[1] < moves[0] < 1


def test_a_moment_assigned_beside_its_codes_is_refused():
    model, optimizer = run(*made())
    state_of(model, optimizer)["exp_avg"] = torch.zeros(model[0].weight.shape)
    with pytest.raises(OptgraphError, match="has both 'exp_avg' and 'exp_avg.codes'"):
        optimizer.step()


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_a_load_makes_no_float32_copy(layout):
    model, optimizer = made(layout=layout)
    weight = model[0].weight
    weight.data = torch.ones(256, 256, 4, 4, dtype=weight.dtype).to(memory_format=layout)
    content = optimizer.state_dict()
    wide = {key: torch.rand(weight.shape) for key in (*MOMENTS, "master")}
    content["state"][0] = wide | {"step": 1}
    tracemalloc.start()  # which sees NumPy, as the profiler sees torch
    try:
        with rounded(), torch.profiler.profile(profile_memory=True) as profile:
            optimizer.load_state_dict(content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert largest == 2 * weight.numel() and peak < 4 * weight.numel()


def test_a_frozen_parameter_waits():
    model, optimizer = made()
    model[0].weight.requires_grad_(False)
    assert not state_of(*run(model, optimizer))
    model[0].weight.requires_grad_(True)
    before = copy.deepcopy(state_of(*run(model, optimizer)))
    assert before.keys() > CODED and before["step"] == 3
    model[0].weight.requires_grad_(False)
    assert_same(state_of(*run(model, optimizer)), before)


@pytest.mark.parametrize("shape", [(30, 21, 3, 3), (4347,), (5, 5)])
def test_a_resized_parameter_is_refused_once_it_has_stepped(shape):
    early, late = made(), run(*made())
    for model, optimizer in (early, late):
        assert state_of(model, optimizer).keys() > CODED
        model[0].weight.data = torch.ones(shape).bfloat16()
    with pytest.raises(OptgraphError, match="'0.weight' has the shape.*resized"):
        run(*late)
    del late[1].state[late[0][0].weight]
    assert state_of(*run(*late)).keys() == state_of(*run(*early)).keys()
    assert ("block_order" in state_of(*early)) == (shape != (5, 5))


def test_a_cast_keeps_the_moments_or_is_refused():
    model, optimizer = run(*made())
    before = copy.deepcopy(state_of(model, optimizer))
    with pytest.raises(OptgraphError, match="is for bfloat16"):
        run(model.half(), optimizer)
    with pytest.raises(OptgraphError, match="float32's range"):
        run(model.double(), optimizer)
    assert_same(state_of(model, optimizer), before)
    after = state_of(*run(model.float(), optimizer, [3]))
    expected = state_of(*run(*made(), range(4)))
    assert_same(after, {key: x for key, x in expected.items() if key != "param.low16"})


def test_sgd_damps_no_first_step_when_momentum_comes_late():
    model, optimizer = made(kind=SGD)
    assert "momentum_buffer.codes" in state_of(model, optimizer)
    optimizer.param_groups[0]["momentum"] = 0
    run(model, optimizer)
    optimizer.param_groups[0]["momentum"] = 0.9
    momentum = unpacked(*run(model, optimizer, [3]))["momentum_buffer"]
    torch.testing.assert_close(momentum, model[0].weight.grad.float(), rtol=2**-3, atol=2**-13)


def test_an_average_with_buffers_and_a_scaler_that_skips():
    def averaging():
        model, optimizer = made(ema_decay=0.5)
        model.register_buffer("table", torch.zeros(5000))
        optimizer.ema.include_buffers(model)
        return model, optimizer

    (model, optimizer), plain = averaging(), averaging()
    scaler, average = torch.amp.GradScaler("cpu", 64.0), None
    for step in range(4):
        give_gradients(model, step)
        for p in model.parameters():
            p.grad = scaler.scale(p.grad).bfloat16() * (torch.inf if step == 1 else 1)
        model.table.fill_(step), plain[0].table.fill_(step)
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            master = joined(*run(*plain, [step]))
            average = master if average is None else average.lerp(master, 0.5)
    assert_models_equal(model, plain[0])
    torch.testing.assert_close(optimizer.ema.get_params()["0.weight"], average)
    with optimizer.ema.applied():
        assert_same(model.table, torch.full((5000,), 2.0))
    assert_go_on_alike(plain, loaded((model, optimizer), averaging()))


def joined(model, optimizer):
    """The master, by the definition of split16."""
    bits = model[0].weight.detach().float().view(torch.int32)
    return (bits + state_of(model, optimizer)["param.low16"]).view(torch.float32)

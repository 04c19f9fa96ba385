"""`optimizer.ema`: it loses and spoils nothing, and its export loads."""

import copy

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn

from optgraph import OptgraphError, OptgraphWarning
from optgraph.torch import AdamW, Optimizer
from tests.torch_optimizer.models import WRAPPERS, assert_models_equal, network, run


def trained(model=None, params=nn.Module.named_parameters, buffers=False, wrap=lambda x: x):
    wrapped = wrap(model := model or network())
    optimizer = AdamW(params(wrapped), 0.05, ema_decay=0.5)
    if buffers:
        optimizer.ema.include_buffers(wrapped)
    run(model, optimizer, range(3))
    return model, optimizer


def averaged(model, optimizer):
    with optimizer.ema.applied():
        return copy.deepcopy(model)


@pytest.mark.parametrize(
    "inside",
    [
        lambda model: model.half().float(),
        lambda model: model.bfloat16().double().float(),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: setattr(model[1], "running_var", torch.zeros(4)),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_model_is_exactly_as_before(inside, mode):
    (model := network())[0].requires_grad_(False)
    model, optimizer = trained(model, buffers=True)
    before = copy.deepcopy(model)
    with optimizer.ema.applied(), mode():
        assert not torch.equal(model[1].running_mean, before[1].running_mean)
        inside(model)
    assert_models_equal(model, before)


def test_blocks_nest_and_a_lost_weight_comes_with_the_error():
    model, optimizer = trained()
    before = model[4].bias.detach().clone()
    with pytest.raises(OptgraphError, match="'4.bias' changed shape") as caught:  # noqa: SIM117
        with optimizer.ema.applied():
            with optimizer.ema.applied():
                average = model[4].bias.detach().clone()
            assert torch.equal(model[4].bias, average) and not torch.equal(average, before)
            model[4].bias.data = torch.zeros(2)
    assert torch.equal(caught.value.weights["4.bias"], before)


def test_buffers_of_any_kind_are_averaged_and_exported(tmp_path):
    model, lowest = network(), torch.finfo(torch.float32).min
    constants = {
        "mask": torch.tensor([0, -torch.inf, lowest]),
        "rows": torch.arange(3.0).expand(2, 3),
        "flags": torch.tensor([True, False]),
        "codes": torch.tensor([1, 200], dtype=torch.uint8),
        "turns": torch.tensor([1j]),
    }
    for name, value in constants.items():
        model.register_buffer(name, value)
    expected = copy.deepcopy(constants)
    model, optimizer = trained(model, buffers=True)
    optimizer.ema.export(tmp_path / "m")
    for found in (averaged(model, optimizer).state_dict(), load_file(tmp_path / "m")):
        assert all(torch.equal(found[name], value) for name, value in expected.items())
    optimizer.ema.export(tmp_path / "m", "bfloat16")
    assert torch.equal(load_file(tmp_path / "m")["mask"], expected["mask"].bfloat16())


def test_a_buffer_may_change_shape_or_go_and_return():
    (model := network()).register_buffer("seen", torch.zeros(0))
    model, optimizer = trained(model, buffers=True)
    model.seen = torch.ones(2)
    with pytest.warns(OptgraphWarning, match="'seen' changed shape"):
        run(model, optimizer, [4])
    model.seen = None
    with pytest.warns(OptgraphWarning, match="averages of 'seen', which are dropped"):
        run(model, optimizer, [6])
    for value in (1.0, 3.0):
        model.seen = torch.tensor([value])
        run(model, optimizer, [8])
    assert optimizer.ema.get_params()["seen"].item() == 2


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("buffers", [False, True])
def test_an_export_is_the_whole_plain_model(tmp_path, wrap, buffers):
    model, optimizer = trained(buffers=buffers, wrap=wrap)
    optimizer.ema.export(tmp_path / "m")
    load_model(plain := network(), tmp_path / "m")
    assert_models_equal(plain, averaged(model, optimizer))
    assert not torch.equal(plain[0].weight, model[0].weight) and plain[1].running_mean.all()


def test_unnamed_parameters_are_exported_by_their_model(tmp_path):
    model, optimizer = trained(params=nn.Module.parameters)
    with pytest.raises(OptgraphError, match=r"no names.*model=model"):
        optimizer.ema.export(tmp_path / "m")
    with pytest.raises(OptgraphError, match="none of this model's"):
        optimizer.ema.export(tmp_path / "m", model=network())
    assert not [*tmp_path.iterdir()]
    optimizer.ema.export(tmp_path / "m", model=nn.DataParallel(model))
    (plain := network()).load_state_dict(load_file(tmp_path / "m"))
    assert_models_equal(plain, averaged(model, optimizer))


def test_a_part_of_the_model_that_is_named_module_keeps_its_name(tmp_path):
    holder = nn.ModuleDict({"module": nn.Linear(2, 2)})
    AdamW(holder.named_parameters(), ema_decay=0.5).ema.export(tmp_path / "m")
    assert load_file(tmp_path / "m").keys() == holder.state_dict().keys()


def test_an_export_that_lacks_trained_parameters_warns(tmp_path):
    _, optimizer = trained(model := network(), lambda m: [*m.named_parameters()][:3])
    with pytest.warns(OptgraphWarning, match="lacks '4.weight'"):
        optimizer.ema.export(tmp_path / "m")
    optimizer.ema.export(tmp_path / "m", model=model)
    assert load_file(tmp_path / "m").keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    "make",
    [
        lambda model: AdamW(model.named_parameters(), ema_decay=0.5),
        lambda model: Optimizer(model, {"optimizer": "adamw", "ema": {"decay": 0.5}}),
    ],
)
def test_the_average_is_set_from_and_written_to_other_models(make):
    optimizer, source, target = make(network()), trained()[0], network(torch.float64)
    optimizer.ema.copy_from(torch.compile(source).named_parameters())
    optimizer.ema.copy_to(nn.DataParallel(target).named_parameters())
    assert all(map(torch.equal, target.float().parameters(), source.parameters()))
    with pytest.raises(OptgraphError, match="lacks '6.bias'"):
        optimizer.ema.copy_to([*target.named_parameters()][:-1])
    with pytest.raises(OptgraphError, match="no tensor 'other'"):
        optimizer.ema.copy_from({**dict(source.named_parameters()), "other": torch.ones(1)})

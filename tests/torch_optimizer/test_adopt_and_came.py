"""ADOPT and CAME beside their packages, and the states that those save."""

import copy

import pytest
import torch

from optgraph import OptgraphError
from optgraph.torch import CAME, Adafactor, Adam, Adopt, Optimizer
from tests.rules.oracles import oracle_of
from tests.torch_optimizer.models import assert_models_close, network, run
from tests.torch_optimizer.test_catalogue import CLASSES, assert_alike, members, take_steps, weights

CORRECTED = {"weight_decay": 0.5, "decoupled": True, "corrected_weight_decay": True}
CASES = [
    ("adopt", {"weight_decay": 0.1, "betas": (0.5, 0.8)}),
    ("adopt", {"clip_exp": None, "eps": 0.5, "caution": True, "maximize": True, **CORRECTED}),
    ("came", {"weight_decay": 0.1, "clip_threshold": 0.7, "betas": (0.5, 0.8, 0.9)}),
]


def in_two_groups(make, params, settings):
    return make([{"params": params[:2]}, {"params": params[2:], "lr": 0.03}], 0.1, **settings)


@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_a_run_follows_its_package_and_goes_on_from_that_packages_state(kind, settings):
    theirs, whole = (
        in_two_groups(x, weights(), settings) for x in (oracle_of(kind), CLASSES[kind])
    )
    take_steps(range(3), theirs, whole)
    resumed = in_two_groups(CLASSES[kind], copy.deepcopy(members(theirs)), {})
    resumed.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for optimizer in (theirs, whole, resumed):
        optimizer.param_groups[0]["lr"] = 0.04
        take_steps(range(3, 8), optimizer)
    assert_alike(whole, theirs)
    assert_alike(resumed, theirs)


@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_a_manifest_goes_on_from_the_packages_state(kind, settings):
    model, expected = network(), network()
    run(expected, oracle_of(kind)(expected.parameters(), 0.01, **settings), range(5))
    run(model, theirs := oracle_of(kind)(model.parameters(), 0.01, **settings), range(3))
    given = {key: "off" if x is None else x for key, x in settings.items()}
    ours = Optimizer(model, {"optimizer": {"kind": kind, **given}})
    ours.load_state_dict(theirs.state_dict())
    run(model, ours, range(3, 5))
    assert_models_close(model, expected)


def test_adopts_first_step_of_a_parameter_only_measures_its_gradient():
    take_steps([0], optimizer := Adopt(weights(), 0.1, weight_decay=0.1, decoupled=True))
    for p, start in zip(members(optimizer), weights(), strict=True):
        assert torch.equal(p, start) and not optimizer.state[p]["exp_avg"].any()
        assert torch.equal(optimizer.state[p]["exp_avg_sq"], p.grad**2)


def test_a_corrected_decay_needs_a_rate():
    with pytest.raises(OptgraphError, match="corrected_weight_decay needs a highest rate"):
        Adopt(weights(), 0.0, **CORRECTED)


@pytest.mark.parametrize(
    ("kind", "package", "others"),
    [("adopt", "timm", (Adam, CAME)), ("came", "came_pytorch", (Adafactor, Adopt))],
)
def test_other_classes_refuse_the_packages_state_by_name(kind, package, others):
    take_steps(range(2), theirs := oracle_of(kind)(weights(), 0.1))
    for make in others:
        with pytest.raises(OptgraphError, match=f"the state is from the package {package}"):
            make(weights()).load_state_dict(theirs.state_dict())


def test_adopt_refuses_a_state_with_its_keys_that_names_no_rule():
    take_steps(range(2), adam := torch.optim.Adam(weights()))
    saved = adam.state_dict()
    for key in ("amsgrad", "decoupled_weight_decay"):
        saved["param_groups"][0].pop(key, None)
    with pytest.raises(OptgraphError, match="does not say that it is Adopt's"):
        Adopt(weights()).load_state_dict(saved)

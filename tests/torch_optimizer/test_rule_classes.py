"""A user's rule as a class and as a group's kind, beside its equations in plain torch."""

import copy
import inspect
import io
import pickle
import re

import numpy as np
import pytest
import torch

import optgraph
import optgraph.torch
from optgraph import OptgraphError, custom
from optgraph.testing import assert_equivalent
from optgraph.torch import AdamW, Optimizer, optimizer_class
from tests.torch_optimizer.models import assert_models_close, assert_models_equal, network, run
from tests.torch_optimizer.test_catalogue import assert_alike, members, take_steps, weights
from tests.torch_optimizer.test_loading import resume
from tests.warm import run_with_torch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SOURCE = """
from optgraph import custom

@custom.rule
def softsign(
    param, grad, m=custom.state(holds="mean"), lr=0.01, betas=(0.9, 0.8), nesterov=False
):
    m = betas[0] * m + (1 - betas[0]) * grad
    u = betas[1] * m + (1 - betas[1]) * grad if nesterov else m
    return {"param": param - lr * u / (abs(u) + 0.1), "m": m}
"""


def defined(source=SOURCE, name="softsign"):
    """The rule as a notebook's cell defines it."""
    exec(source, namespace := {"__name__": "cell"})
    return namespace[name]


softsign = defined()
Softsign = optimizer_class(softsign)


class InTorch(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01, betas=(0.9, 0.8), nesterov=False):
        super().__init__(params, {"lr": lr, "betas": betas, "nesterov": nesterov})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                m = self.state[p].setdefault("m", torch.zeros_like(p))
                m.lerp_(p.grad, 1 - group["betas"][0])
                u = m.lerp(p.grad, 1 - group["betas"][1]) if group["nesterov"] else m
                p -= group["lr"] * u / (u.abs() + 0.1)


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same_bits(a, b):
    torch.testing.assert_close(members(a), members(b), rtol=0, atol=0)


def twin_of(optimizer):
    return [p.detach().clone().requires_grad_() for p in members(optimizer)]


def mixed(params, rule=softsign):
    return AdamW([{"params": params[:2], "kind": rule, "lr": 0.05}, {"params": params[2:]}])


def test_the_class_has_the_rules_arguments():
    arguments = inspect.signature(Softsign).parameters
    assert [*arguments] == [
        *("params", "lr", "betas", "nesterov"),
        *[*inspect.signature(AdamW).parameters][-10:],
    ]
    assert arguments["betas"].default == (0.9, 0.8)
    assert optimizer_class(softsign) is Softsign and issubclass(Softsign, torch.optim.Optimizer)
    with pytest.raises(TypeError, match=r"softsign\(\) got an unexpected keyword argument 'beta'"):
        Softsign(weights(), beta=0.5)
    for wrong, cause in (({"lr": -1}, "lr"), ({"betas": 0.9}, "betas"), ({"nesterov": 3}, "nest")):
        with pytest.raises(OptgraphError, match=cause):
            Softsign(weights(), **wrong)


def test_a_plain_function_is_refused_with_the_remedy():
    def plain(param, grad, lr=0.1):
        return {"param": param - lr * grad}

    for make in (optimizer_class, lambda x: AdamW([{"params": weights(), "kind": x}])):
        with pytest.raises(OptgraphError, match="decorated with @optgraph.custom.rule"):
            make(plain)


def test_groups_late_groups_edits_and_a_scheduler_follow_torch():
    def trained(make):
        params = weights()
        optimizer = make([{"params": params[:1], "nesterov": True}, {"params": params[1:2]}], 0.05)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for step in range(5):
            take_steps([step], optimizer)
            scheduler.step()
        optimizer.add_param_group({"params": params[2:], "betas": (0.5, 0.3)})
        optimizer.param_groups[1]["nesterov"] = True
        take_steps(range(5, 8), optimizer)
        return optimizer

    ours, theirs = trained(Softsign), trained(InTorch)
    assert ours.param_groups[0]["betas"] == theirs.param_groups[0]["betas"] != (0.9, 0.8)
    assert_alike(ours, theirs)
    for a, b in zip(members(ours), members(theirs), strict=True):
        torch.testing.assert_close(ours.state[a]["m"], theirs.state[b]["m"])


def test_the_clip_and_the_average_follow_torch():
    model, expected = network(), network()
    ours = Softsign(model.parameters(), max_grad_norm=0.1, ema_decay=0.5)
    theirs = InTorch(expected.parameters())
    average = torch.optim.swa_utils.AveragedModel(
        expected, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    )
    for step in range(4):
        run(model, ours, [step])
        run(expected, theirs, [step], clip=0.1)
        average.update_parameters(expected)
    assert_models_close(model, expected)
    with ours.ema.applied():
        torch.testing.assert_close([*model.parameters()], [*average.module.parameters()])


def test_the_step_in_backward_has_the_same_bits():
    models = network(), network()
    for model, in_backward in zip(models, (False, True), strict=True):
        run(model, Softsign(model.parameters(), in_backward=in_backward), range(3))
    assert all(p.grad is None for p in models[1].parameters())
    assert_models_equal(*models)


@pytest.mark.parametrize(("moments", "key", "size"), [("bfloat16", "m", 2), ("8bit", "m.codes", 1)])
def test_a_narrow_state_stays_near_torch_and_resumes_exactly(moments, key, size):
    a, b = (torch.zeros(80, 64, requires_grad=True) for _ in range(2))
    ours, theirs = Softsign([a], precision={"moments": moments}), InTorch([b])
    take_steps(range(4), ours, theirs)
    assert ours.state[a][key].itemsize == size
    assert 0 < (a - b).norm() < 0.03 * b.norm()
    resumed = Softsign(twin_of(ours), precision={"moments": moments})
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    take_steps([4], ours, resumed)
    assert_same_bits(ours, resumed)


def test_a_rule_in_a_group_and_a_kind_in_a_rules_class_follow_torch():
    params = weights()
    theirs = InTorch(params[:2], 0.05), torch.optim.AdamW(params[2:])
    first, params = mixed(weights()), weights()
    second = Softsign([{"params": params[:2]}, {"params": params[2:], "kind": "adamw"}], 0.05)
    for step in range(4):
        take_steps([step], first, second)
        for p, own in zip([*members(theirs[0]), *members(theirs[1])], members(first), strict=True):
            p.grad = own.grad
        for optimizer in theirs:
            optimizer.step()
    assert "eps" not in first.param_groups[0] and "nesterov" not in second.param_groups[1]
    assert_same_bits(first, second)
    torch.testing.assert_close(members(first), [*members(theirs[0]), *members(theirs[1])])


def test_two_rules_keep_states_of_one_name_apart():
    other = defined(SOURCE.replace("0.1", "0.7"))
    params, alone = weights(), weights()
    both = Softsign([{"params": params[:2]}, {"params": params[2:], "kind": other}])
    apart = Softsign(alone[:2]), optimizer_class(other)(alone[2:])
    for step in range(3):
        take_steps([step], both)
        for p, own in zip(alone, params, strict=True):
            p.grad = own.grad
        for optimizer in apart:
            optimizer.step()
    torch.testing.assert_close(params, alone, rtol=0, atol=0)


def test_a_manifest_takes_a_rule_and_trades_states_with_its_class():
    model, expected = network(), network()
    ours = Optimizer(model, {"optimizer": {"kind": softsign, "lr": 0.05, "nesterov": True}})
    run(model, ours, range(2))
    in_a_class = Softsign(model.parameters())
    in_a_class.load_state_dict(through_a_file(ours.state_dict()))
    run(model, in_a_class, range(2, 4))
    renamed = defined(SOURCE.replace("softsign", "gentle"), "gentle")
    ours = Optimizer(model, {"optimizer": {"kind": renamed, "nesterov": True}})
    ours.load_state_dict(through_a_file(in_a_class.state_dict()))
    model, ours = pickle.loads(pickle.dumps((model, ours)))
    run(model, ours, range(4, 6))
    run(expected, InTorch(expected.parameters(), 0.05, nesterov=True), range(6))
    assert_models_close(model, expected)
    with pytest.raises(OptgraphError, match="nesterov"):
        Optimizer(model, {"optimizer": {"kind": softsign}}).load_state_dict(ours.state_dict())


def test_a_wide_rule_sees_tall_and_wide_matrices_as_in_torch():
    @custom.rule(matrix="wide")
    def by_rows(param, grad, v=custom.state(shape=("rows", 1)), lr=0.1):
        v = v + custom.mean(grad * grad, axis=1)
        return {"param": param - lr * grad / custom.sqrt(v), "v": v}

    params = [torch.zeros(shape, requires_grad=True) for shape in ((3, 7), (7, 3))]
    optimizer = optimizer_class(by_rows)(params)
    take_steps([0], optimizer)
    for p, longer in zip(params, (1, 0), strict=True):
        expected = -0.1 * p.grad / p.grad.square().mean(longer, keepdim=True).sqrt()
        torch.testing.assert_close(p.detach(), expected)


def test_names_that_mean_something_to_other_classes_are_the_rules_own():
    @custom.rule
    def lookalike(
        param,
        grad,
        compensation=custom.state(),
        momentum_buffer=custom.state(start=1),
        d=custom.state(shape=(), start=2),
        lr=0.1,
        momentum=0.5,
        dampening=0.5,
    ):
        compensation = momentum * compensation + dampening * grad
        return {
            "param": param - lr * d * momentum_buffer * compensation,
            "compensation": compensation,
            "momentum_buffer": momentum_buffer / 2,
            "d": d + 1,
        }

    p = torch.zeros(3, requires_grad=True)
    p.grad, saved = torch.ones(3), None
    for _ in range(3):
        optimizer = optimizer_class(lookalike)([p])
        optimizer.load_state_dict(saved or through_a_file(optimizer.state_dict()))
        optimizer.step()
        saved = through_a_file(optimizer.state_dict())
    expected = -0.1 * (2 * 0.5 + 3 * 0.5 * 0.75 + 4 * 0.25 * 0.875)
    torch.testing.assert_close(p.detach(), torch.full((3,), expected))


@pytest.mark.parametrize("make", [Softsign, mixed])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_with_the_same_bits(make, duplicate):
    take_steps(range(2), optimizer := make(weights()))
    twin = duplicate(optimizer)
    for each in (optimizer, twin):
        each.param_groups[0]["nesterov"] = True
    take_steps(range(2, 4), optimizer, twin)
    assert_same_bits(optimizer, twin)
    optimizer.load_state_dict(twin.state_dict())


class Subclass(Softsign):
    pass


def test_the_class_and_a_subclass_can_be_pickled():
    assert pickle.loads(pickle.dumps(Subclass)) is Subclass
    assert type(pickle.loads(pickle.dumps(Subclass(weights())))) is Subclass
    assert inspect.signature(pickle.loads(pickle.dumps(Softsign))) == inspect.signature(Softsign)


def test_a_pickle_goes_on_in_a_process_that_lacks_the_rule(tmp_path):
    take_steps(range(2), *(optimizers := (Softsign(weights()), mixed(weights()))))
    torch.save(optimizers, tmp_path / "run.pt")
    code = """
        import sys, torch
        optimizers = torch.load(sys.argv[1], weights_only=False)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for p in group["params"]:
                    p.grad = torch.ones_like(p)
            optimizer.step()
        torch.save(optimizers, sys.argv[1])
    """
    run_with_torch(code, tmp_path / "run.pt")
    elsewhere = torch.load(tmp_path / "run.pt", weights_only=False)
    for optimizer, other in zip(optimizers, elsewhere, strict=True):
        for p in members(optimizer):
            p.grad = torch.ones_like(p)
        optimizer.step()
        assert_same_bits(optimizer, other)


def in_its_class(params, rule=softsign):
    return optimizer_class(rule)(params, np.float32(0.05), nesterov=np.False_)


@pytest.mark.parametrize("make", [in_its_class, mixed])
def test_a_state_resumes_under_a_rule_that_was_renamed_or_run_again(make):
    renamed = SOURCE.replace("softsign", "gentle").replace("lr=0.01", "lr=0.3")
    for rule in (defined(), defined(renamed, "gentle")):
        take_steps(range(2), optimizer := make(weights()))
        resumed = make(twin_of(optimizer), rule)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        take_steps([2], optimizer, resumed)
        assert_same_bits(optimizer, resumed)


@pytest.mark.parametrize("make", [in_its_class, mixed])
@pytest.mark.parametrize("keep_settings", [False, True])
def test_the_state_of_an_edited_rule_is_refused_and_changes_nothing(make, keep_settings):
    take_steps([0], edited := make(weights(), defined(SOURCE.replace("0.1", "0.7"))))
    take_steps([1], optimizer := make(weights()), twin := make(weights()))
    with pytest.raises(OptgraphError, match="the state is softsign@.*kind is softsign@"):
        optimizer.load_state_dict(edited.state_dict(), keep_settings=keep_settings)
    take_steps([2], optimizer, twin)
    assert_same_bits(optimizer, twin)


def test_a_built_in_class_and_a_rule_refuse_each_others_states():
    lookalike = optimizer_class(defined(re.sub(r"\bm\b", "exp_avg", SOURCE)))
    take_steps([0], ours := lookalike(weights()), lion := optgraph.torch.Lion(weights()))
    with pytest.raises(OptgraphError, match="the state is softsign@"):
        lion.load_state_dict(ours.state_dict())
    with pytest.raises(OptgraphError, match="the state is lion's"):
        ours.load_state_dict(lion.state_dict())


def test_a_plain_optimizers_state_loads_once_it_names_the_rule():
    take_steps(range(2), theirs := InTorch(weights()))
    ours, saved = Softsign(twin_of(theirs)), copy.deepcopy(theirs.state_dict())
    with pytest.raises(OptgraphError, match=f"the key 'kind' with the value '{softsign.kind}'"):
        ours.load_state_dict(saved)
    saved["param_groups"][0]["kind"] = softsign.kind
    for state in saved["state"].values():
        state["step"] = 2
    ours.load_state_dict(saved)
    take_steps([2], ours, theirs)
    assert_alike(ours, theirs)


def test_a_group_takes_its_rule_again_but_no_other():
    take_steps([0], optimizer := mixed(weights()), twin := mixed(weights()))
    group = optimizer.param_groups[0]
    group["kind"] = defined(SOURCE.replace("0.1", "0.7"))
    with pytest.raises(OptgraphError, match="has stepped with the rule softsign@"):
        optimizer.step()
    # The second is what a trainer leaves that copies the saved groups into the live ones.
    for kind in (defined(SOURCE.replace("softsign", "gentle"), "gentle"), softsign.kind):
        group["kind"] = kind
        take_steps([1], optimizer, twin)
    assert_same_bits(optimizer, twin)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("make", [in_its_class, mixed])
def test_a_distributed_checkpoint_resumes_its_own_rule_only(tmp_path, make, flat):
    def made(rule):
        model = network()
        return model, make([*model.parameters()], rule)

    source, target = made(softsign), made(defined())
    run(*source, range(2))
    resume(source, target, tmp_path / "same", flat=flat)
    for pair in (source, target):
        run(*pair, range(2, 4))
    assert_models_equal(source[0], target[0])
    with pytest.raises(OptgraphError, match="the state is softsign@"):
        resume(source, made(defined(SOURCE.replace("0.1", "0.7"))), tmp_path / "other", flat=flat)


def test_its_program_is_the_manifests_and_takes_the_same_step(tmp_path):
    p = torch.ones(5, 7, requires_grad=True)
    optimizer = Softsign([("w", p)], 0.05, nesterov=True)
    optimizer.program.save(tmp_path / "step")
    manifest = {"kind": softsign, "lr": 0.05, "nesterov": True}
    expected = optgraph.compile({"parameters": {"w": [5, 7]}, "optimizer": manifest})
    assert_equivalent(optgraph.load(tmp_path / "step"), expected)
    params = {"w": np.ones((5, 7), np.float32)}
    take_steps([0], optimizer)
    optgraph.load(tmp_path / "step").bind(params).step({"w": p.grad.numpy()})
    np.testing.assert_array_equal(params["w"], p.detach().numpy())


def with_mode(factor):
    """Such rules differ only under a value of the switch that they do not list."""

    @custom.rule
    def moded(param, grad, lr=1.0, mode="plain"):
        return {"param": param - lr * (factor if mode == "new" else 1) * grad}

    weight = torch.zeros(3, requires_grad=True)
    weight.grad = torch.ones(3)
    return weight, optimizer_class(moded)([weight], mode="new")


def test_rules_that_share_a_digest_do_not_pass_for_each_other():
    (_, old), (weight, new) = with_mode(2), with_mode(7)
    with_mode(3)
    old.step()
    with pytest.raises(OptgraphError, match="the rule's graph of the group 0 was"):
        new.load_state_dict(old.state_dict())
    new.param_groups[0]["kind"] = new.state_dict()["param_groups"][0]["kind"]
    new.step()
    assert weight.tolist() == [-7] * 3

"""The step in one native call notices every change, and has the bits of the general step."""

import contextlib
import copy
import gc
import signal
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import optgraph.torch
from optgraph import OptgraphError, OptgraphWarning
from optgraph.runtime.arrays.torch_abi import tensor_functions
from optgraph.torch import AdamW
from optgraph.torch.stepping.binding import Binding

pytestmark = pytest.mark.skipif(not tensor_functions(), reason="this torch cannot be read from C")


def adamw(model):
    groups = [{"params": model[:2].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
    return AdamW(groups, 0.01, max_grad_norm=1.0, ema_decay=0.9)


class Training:
    """A small model with a frozen bias, and a log of all that its steps give or raise."""

    def __init__(self, make=adamw):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        self.weight, self.frozen = self.model[0].weight, self.model[2].bias.requires_grad_(False)
        self.optimizer, self.log = make(self.model), []

    @property
    def group(self):
        return self.optimizer.param_groups[0]

    @property
    def state(self):
        return self.optimizer.state[self.weight]

    def parameters(self):
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def give_gradients(self):
        self.optimizer.zero_grad()
        for p in self.parameters():
            if p.requires_grad:
                p.grad = torch.randn(p.shape).to(p.dtype)

    def step(self, **options):
        versions = [p._version for p in self.parameters()]
        try:
            self.optimizer.step(**options)
        except (OptgraphError, OptgraphWarning) as error:
            self.log.append(str(error))
        tensors = [x for state in self.optimizer.state.values() for x in state.values()]
        values = [x.flatten().tolist() for x in (*self.parameters(), *tensors)]
        written = [p._version != old for p, old in zip(self.parameters(), versions, strict=True)]
        self.log.append(repr((self.optimizer.report, written, values)))

    def train(self, steps):
        for _ in range(steps):
            self.give_gradients()
            self.step()


@dataclass
class Count:
    steps: int = 0


@pytest.fixture
def general(monkeypatch):
    """Counts the steps that take the general path."""
    count, real = Count(), Binding.step

    def counted(*arguments):
        count.steps += 1
        return real(*arguments)

    monkeypatch.setattr(Binding, "step", counted)
    return count


@pytest.fixture
def assert_as_general(monkeypatch, general):
    """Makes a change with and without the replay. Returns the former run's general steps."""

    def log_of(change, make):
        training = Training(make)
        training.train(2)
        general.steps = 0
        training.train(1)
        general_before = general.steps
        training.give_gradients()
        change(training)
        training.step()
        training.train(2)
        return training.log, general_before

    def compare(change, make=adamw):
        quick, general_before = log_of(change, make)
        general_after = general.steps
        assert general_before == 0
        monkeypatch.setattr(Binding, "_can_replay", lambda _: False)
        assert (quick, 1) == log_of(change, make)
        return general_after

    return compare


def setting(**values):
    return lambda x: x.group.update(values)


def data(change):
    return lambda x: setattr(x.weight, "data", change(x.weight.data))


def gradient(change):
    return lambda x: setattr(x.weight, "grad", change(x.weight.grad))


def entry(key, change):
    return lambda x: x.state.update({key: change(x.state[key])})


def scheduled(make):
    def change(training):
        scheduler = make(training.optimizer)
        for _ in range(3):
            training.train(1)
            scheduler.step()

    return change


def changed_in_place(key, holder):
    def change(training):
        training.group[key] = held = holder()
        training.train(3)
        held[0] *= 0.5

    return change


def hooked(training):
    training.optimizer.register_step_pre_hook(lambda *_: training.group.update(eps=0.1))
    training.optimizer.register_step_post_hook(lambda *_: training.log.append("after"))


def profiled(training):
    with torch.profiler.profile() as profile:
        training.train(1)
    names = {event.name for event in profile.events()}
    assert {"Optimizer.step#AdamW.step", "Optimizer.zero_grad#AdamW.zero_grad"} <= names


# These leave the tensors as they are, so no step needs the general path.
NEW_NUMBERS = {
    "nothing": lambda x: None,
    "rate": setting(lr=0.5),
    "rate of 0": setting(lr=0.0),
    "whole rate": setting(lr=1),
    "NumPy's rate": setting(lr=np.float64(0.3)),
    "negative rate": setting(lr=-0.1),
    "infinite rate": setting(lr=float("inf")),
    "rate that is NaN": setting(lr=float("nan")),
    "rate that is text": setting(lr="fast"),
    "no rate": lambda x: x.group.pop("lr"),
    "betas": setting(betas=(0.5, 0.6)),
    "bad betas": setting(betas=(0.5, 1.5)),
    "decay": setting(weight_decay=0.5),
    "own key": setting(note=object()),
    "list of betas": changed_in_place("betas", lambda: [0.8, 0.9]),
    "tensor rate": changed_in_place("lr", lambda: torch.tensor([0.1])),
    "array rate": changed_in_place("lr", lambda: np.array([0.1])),
    "exponential schedule": scheduled(lambda x: lr_scheduler.ExponentialLR(x, 0.5)),
    "one cycle": scheduled(lambda x: lr_scheduler.OneCycleLR(x, 0.1, total_steps=10)),
    "weight in place": lambda x: x.weight.data.mul_(2),
    "moment in place": lambda x: x.state["exp_avg"].zero_(),
    "count in place": lambda x: x.state["step"].fill_(100),
    "no gradient": gradient(lambda _: None),
    "new gradient": gradient(torch.ones_like),
    "gradient that is NaN": gradient(lambda x: x * torch.nan),
    "zeroed gradients": lambda x: x.optimizer.zero_grad(set_to_none=False),
    "freezing": lambda x: x.weight.requires_grad_(False),
    "a loss": lambda x: x.step(loss=torch.tensor(1.0)),
    "a bad loss": lambda x: x.step(loss="low"),
    "hooks": hooked,
    "profiler": profiled,
}


@pytest.mark.parametrize("name", NEW_NUMBERS)
def test_new_numbers_are_used_or_refused_without_the_general_path(name, assert_as_general):
    assert assert_as_general(NEW_NUMBERS[name]) == 0


def rate_returns(training):
    """The general path must not take the rate that it sent last for the one that is there."""
    training.group["lr"] = 0.5
    training.train(1)
    training.group["lr"] = 0.01
    training.weight.data = training.weight.data.clone()


def scaled(factor):
    def change(training):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        scaler.scale(torch.ones(()))
        training.weight.grad *= factor
        scaler.step(training.optimizer)

    return change


def loaded(training):
    saved = copy.deepcopy(training.optimizer.state_dict())
    training.train(3)
    training.optimizer.load_state_dict(saved)


def swapped_average(training):
    with training.optimizer.ema.applied():
        training.step()


def freed(training):
    storage = training.state["exp_avg"].untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    with pytest.raises(OptgraphError, match="no memory"):
        training.optimizer.step()
    storage.resize_(size).fill_(0)


def new_parameter(like):
    parameter = nn.Parameter(torch.ones_like(like))
    parameter.grad = torch.ones_like(like)
    return parameter


def swapped_tensor(training):
    torch.utils.swap_tensors(training.weight, new_parameter(training.weight))


def replaced_parameter(training):
    training.group["params"][0] = new_parameter(training.weight)


def moved_to_other_group(training):
    training.optimizer.param_groups[1]["params"].insert(0, training.group["params"].pop())


def other_states(training):
    training.optimizer.state = copy.copy(training.optimizer.state)
    training.optimizer.state[training.weight] = copy.deepcopy(training.state)


OTHER_CHANGES = {
    "rate that returns": rate_returns,
    "switch": setting(maximize=True),
    "differentiable": setting(differentiable=True),
    "misplaced clip": setting(max_grad_norm=2.0),
    "precision": setting(precision={"moments": "bfloat16"}),
    "average's decay": lambda x: setattr(x.optimizer.ema, "decay", 0.5),
    "moved weight": data(torch.clone),
    "transposed weight": data(torch.t),
    "weight with gaps": data(lambda x: x.repeat(1, 2)[:, ::2]),
    "reshaped weight": data(lambda x: x.view(2, 8)),
    "shared memory": lambda x: x.model.share_memory(),
    "cast": lambda x: x.model.bfloat16(),
    "swapped tensor": swapped_tensor,
    "replaced parameter": replaced_parameter,
    "removed parameter": lambda x: x.group["params"].pop(0),
    "reordered parameters": lambda x: x.group["params"].reverse(),
    "parameter in another group": moved_to_other_group,
    "reordered groups": lambda x: x.optimizer.param_groups.reverse(),
    "new group": lambda x: x.optimizer.add_param_group({"params": new_parameter(x.weight)}),
    "unfreezing": lambda x: x.frozen.requires_grad_(),
    "gradient of a frozen tensor": lambda x: setattr(x.frozen, "grad", torch.ones(2)),
    "transposed gradient": gradient(torch.t),
    "expanded gradient": gradient(lambda x: x[:1].expand(4, 4)),
    "negated gradient": gradient(torch._neg_view),
    "sparse gradient": gradient(lambda x: x.to_sparse(1)),
    "gradient that is state": lambda x: setattr(x.weight, "grad", x.state["exp_avg"]),
    "gradient of another dtype": lambda x: setattr(x.weight.grad, "data", x.weight.grad.double()),
    "no gradients": lambda x: x.optimizer.zero_grad(),
    "new moment": entry("exp_avg", torch.ones_like),
    "transposed moment": entry("exp_avg", torch.t),
    "cast moment": entry("exp_avg", torch.Tensor.double),
    "new count": entry("step", lambda _: torch.tensor(50.0)),
    "cleared state": lambda x: x.state.clear(),
    "cleared states": lambda x: x.optimizer.state.clear(),
    "other states": other_states,
    "freed moment": freed,
    "load": loaded,
    "scaler": scaled(4.0),
    "overflow": scaled(torch.inf),
    "swapped average": swapped_average,
    "statistics": lambda x: x.step(stats={"mean": torch.ones(4)}),
}


@pytest.mark.parametrize("name", OTHER_CHANGES)
def test_any_other_change_has_the_effect_that_it_has_on_the_general_path(name, assert_as_general):
    assert_as_general(OTHER_CHANGES[name])


def test_eval_mode_is_refused(assert_as_general):
    def make(model):
        return optgraph.torch.AdamWScheduleFree(model.parameters(), 0.01)

    def evaluate(training):
        training.optimizer.eval()
        training.step()
        assert "eval" in training.log[-2]
        training.optimizer.train()

    assert_as_general(evaluate, make)


def test_a_shown_state_may_be_set_back(assert_as_general):
    def set_back(training):
        for _ in range(30):
            shown = training.group["d"]
            training.step()
            training.group["d"] = shown

    assert_as_general(set_back, lambda model: optgraph.torch.Prodigy(model.parameters()))


def test_a_replaced_buffer_is_averaged(assert_as_general):
    def make(model):
        optimizer = adamw(model)
        optimizer.ema.include_buffers(model)
        return optimizer

    def replace(training):
        training.model[1].running_mean = torch.ones(4)
        training.step()
        with training.optimizer.ema.applied():
            training.log.append(training.model[1].running_mean.tolist())

    assert_as_general(replace, make)


def test_a_manifests_schedule_still_refuses_a_scheduler(assert_as_general):
    def make(model):
        schedule = {"kind": "cosine", "total_steps": 100}
        return optgraph.torch.Optimizer(model, {"optimizer": "adamw", "schedule": schedule})

    def schedule(training):
        lr_scheduler.LambdaLR(training.optimizer, lambda _: 1.0)
        training.train(3)
        training.group["lr"] /= 2
        training.step()
        assert "scheduler" in training.log[-2]

    assert_as_general(schedule, make)


def test_the_replay_returns_after_a_change(assert_as_general):
    assert assert_as_general(data(torch.clone)) == 1


def test_a_report_stays_that_of_its_own_step():
    training = Training()
    training.train(3)
    norm = torch.nn.utils.get_total_norm([p.grad for p in training.parameters()[:-1]])
    training.optimizer.step()
    training.group["lr"] = -1.0
    with pytest.raises(OptgraphError, match="lr"):
        training.optimizer.step()
    assert training.optimizer.report.lr == 0.01
    assert training.optimizer.report.grad_norm == pytest.approx(float(norm))


def test_the_replay_holds_no_tensor():
    training = Training()
    training.train(3)
    held = [weakref.ref(x) for x in (training.weight.grad, training.state["exp_avg"])]
    training.optimizer.zero_grad()
    training.state.clear()
    gc.collect()
    assert [reference() for reference in held] == [None, None]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_ctrl_c_finds_a_step_done_or_not_begun():
    interrupted, whole = Training(), Training()
    for training in (interrupted, whole):
        torch.manual_seed(1)
        training.train(3)
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.linspace(1e-6, 1e-4, 200):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    interrupted.optimizer.step()
    finally:
        signal.signal(signal.SIGALRM, handler)
    while whole.state["step"] < interrupted.state["step"]:
        whole.optimizer.step()
    interrupted.step()
    whole.step()
    assert interrupted.log[-1] == whole.log[-1]

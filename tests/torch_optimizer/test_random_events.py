"""The drop-in and torch.optim, driven through the same random events."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import optgraph.torch

OPTIONS = {
    "AdamW": {"lr": 0.01, "eps": 1e-3, "amsgrad": True},
    "Adam": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1},
    "SGD": {"lr": 0.01, "momentum": 0.9, "dampening": 0.25},
}
DECAY, LIMIT = 0.75, 2.0
SEEDS, PICKS = st.integers(0, 999), st.integers(0, 11)
SHAPES = st.sampled_from([(), (0,), (3,), (3,), (2, 3), (40,), (2, 3, 2, 2)])


def drawn(seed, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Side:
    """A model and its optimizer. On torch's side, the clip and the average are done by hand."""

    def __init__(self, is_ours, kind, is_full):
        self.is_ours, self.kind, self.is_full = is_ours, kind, is_full
        self.model, self.dtype, self.averages = nn.ParameterList(), torch.float32, {}
        self.model.register_buffer("mean", torch.zeros(3))
        self.optimizer = self.made([{"params": [self.added(0, (3,)), self.added(1, (2, 3))]}])
        self.scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)

    def made(self, groups):
        library = optgraph.torch if self.is_ours else torch.optim
        is_full = self.is_ours and self.is_full
        extra = {"max_grad_norm": LIMIT, "ema_decay": DECAY} if is_full else {}
        optimizer = getattr(library, self.kind)(groups, **OPTIONS[self.kind], **extra)
        if is_full:
            optimizer.ema.include_buffers(self.model)
        return optimizer

    def added(self, seed, shape):
        self.model.append(nn.Parameter(drawn(seed, shape).to(self.dtype)))
        return self.model[-1]

    def pick(self, number):
        return self.model[number % len(self.model)]

    def step(self, seed, missing, scaling):
        self.optimizer.zero_grad()
        used = [p for n, p in enumerate(self.model) if p.requires_grad and n not in missing]
        if not sum(p.numel() for p in used):
            return
        loss = sum((p * drawn(seed + n, p.shape)).sum() for n, p in enumerate(used))
        scale = self.scaler.get_scale()
        (self.scaler.scale(loss) if scaling else loss).backward()
        if scaling == "overflow":
            next(p for p in used if p.numel()).grad.fill_(np.inf)
        clips = self.is_full and not self.is_ours
        if scaling == "unscaled" or (scaling and clips):
            self.scaler.unscale_(self.optimizer)
        if clips:
            nn.utils.clip_grad_norm_(used, LIMIT)
        if not self.is_ours and self.averages:
            # An average that joins late starts from its weight.
            for key, tensor in self.tensors().items():
                self.averages.setdefault(key, tensor.detach().double().clone())
        if scaling:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        if not self.is_ours and self.scaler.get_scale() >= scale:
            for key, tensor in self.tensors().items():
                new = tensor.detach().double().clone()
                self.averages[key] = self.averages.get(key, new).lerp(new, 1 - DECAY)

    def tensors(self):
        return {**dict(enumerate(self.model)), "mean": self.model.mean}

    def cast(self, dtype):
        self.dtype = dtype
        self.model.to(dtype)
        if not self.is_ours:  # torch casts its state only when it loads
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def resize(self, number, seed, rows):
        p = self.pick(number)
        if p.ndim:
            p.grad, p.data = None, drawn(seed, (rows, *p.shape[1:])).to(p.dtype)
            self.optimizer.state.pop(p, None)
            self.averages.pop(number % len(self.model), None)

    def replace(self, number, seed):
        old, new = self.pick(number), nn.Parameter(drawn(seed, (3,)).to(self.dtype))
        self.model[number % len(self.model)] = new
        self.averages.pop(number % len(self.model), None)
        for group in self.optimizer.param_groups:
            group["params"] = [new if p is old else p for p in group["params"]]
        if not self.is_ours:  # torch could not save it
            self.optimizer.state.pop(old, None)

    def reload(self, saved, afresh):
        if afresh:
            self.optimizer = self.made(
                [{"params": x["params"]} for x in self.optimizer.param_groups]
            )
        torch.save(saved, file := io.BytesIO())
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


class Events(RuleBasedStateMachine):
    kind = None

    @initialize(is_full=st.booleans())
    def start(self, is_full):
        self.sides = self.ours, self.theirs = [Side(x, self.kind, is_full) for x in (True, False)]

    @rule(
        seed=SEEDS,
        missing=st.sets(PICKS, max_size=3),
        scaling=st.sampled_from([None, None, "scaled", "unscaled", "overflow"]),
    )
    def step(self, seed, missing, scaling):
        for side in self.sides:
            side.step(seed, missing, scaling)

    @precondition(lambda self: len(self.ours.model) < 8)
    @rule(shapes=st.lists(SHAPES, max_size=2), seed=SEEDS, maximize=st.booleans())
    def add_group(self, shapes, seed, maximize):
        for side in self.sides:
            members = [side.added(seed, shape) for shape in shapes]
            side.optimizer.add_param_group({"params": members, "lr": 0.03, "maximize": maximize})
        self.step(seed, set(), None)

    @rule(number=PICKS, kind=st.sampled_from([float, torch.tensor]), lr=st.floats(0, 0.1))
    def set_rate(self, number, kind, lr):
        for side in self.sides:
            groups = side.optimizer.param_groups
            groups[number % len(groups)]["lr"] = kind(lr)

    @rule(number=PICKS, trains=st.booleans())
    def freeze_or_thaw(self, number, trains):
        self.step(number, set(), None)  # a parameter that has never trained has no average
        for side in self.sides:
            side.pick(number).requires_grad_(trains)

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]))
    def cast(self, dtype):
        for side in self.sides:
            side.cast(dtype)

    @rule(number=PICKS, how=st.sampled_from(["clone", "shift", "transposed", "strided", "share"]))
    def swap_data(self, number, how):
        for side in self.sides:
            x = (p := side.pick(number)).data
            axes = list(range(x.ndim))[::-1]
            p.data = {
                "clone": x.clone,
                "shift": lambda x=x: x + 1,
                "transposed": lambda x=x, axes=axes: x.permute(axes).contiguous().permute(axes),
                "strided": lambda x=x: torch.stack([x, x], -1)[..., 0],
                "share": x.share_memory_,
            }[how]()

    @rule(number=PICKS, seed=SEEDS, rows=st.integers(0, 4))
    def resize(self, number, seed, rows):
        for side in self.sides:
            side.pick(number).requires_grad_(True)
            side.resize(number, seed, rows)
        self.step(seed, set(), None)

    @rule(number=PICKS, seed=SEEDS)
    def replace(self, number, seed):
        for side in self.sides:
            side.replace(number, seed)
        self.step(seed, set(), None)

    @rule(number=PICKS)
    def move_state(self, number):
        for side in self.sides:
            state = side.optimizer.state.get(side.pick(number), {})
            state |= {key: value.clone() for key, value in state.items()}

    @rule(seed=SEEDS)
    def reassign_buffer(self, seed):
        self.step(seed, set(), None)
        for side in self.sides:
            side.model.mean = drawn(seed, (3,)).to(side.dtype)

    @rule(afresh=st.booleans(), from_torch=st.booleans())
    def save_and_load(self, afresh, from_torch):
        ours, theirs = (side.optimizer.state_dict() for side in self.sides)
        self.ours.reload(theirs if from_torch and not self.ours.is_full else ours, afresh)
        self.theirs.reload(theirs, afresh)

    @rule(duplicate=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def copy(self, duplicate):
        self.sides = self.ours, self.theirs = list(map(duplicate, self.sides))

    @precondition(lambda self: self.ours.is_full and self.theirs.averages)
    @rule()
    def compare_averages(self):
        with self.ours.optimizer.ema.applied():
            for key, average in self.theirs.averages.items():
                assert_near(self.ours.tensors()[key], average)

    @invariant()
    def agree(self):
        assert self.ours.scaler.get_scale() == self.theirs.scaler.get_scale()
        for ours, theirs in zip(self.ours.model, self.theirs.model, strict=True):
            assert_near(ours, theirs)
            for key, value in self.theirs.optimizer.state.get(theirs, {}).items():
                assert_near(self.ours.optimizer.state[ours][key], value)


def assert_near(ours, theirs):
    torch.testing.assert_close(
        ours.detach().double(), theirs.detach().double(), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("kind", ["AdamW", "SGD", pytest.param("Adam", marks=pytest.mark.slow)])
def test_the_drop_in_agrees_with_torch_through_random_events(kind):
    machine = type("Machine", (Events,), {"kind": kind})
    run_state_machine_as_test(machine, settings=settings(max_examples=20, stateful_step_count=30))

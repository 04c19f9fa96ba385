"""Each schedule beside that of transformers or PyTorch."""

import numpy as np
import pytest
import torch

from optgraph import OptgraphError
from optgraph.compiler.graph.schedule import factor_after
from optgraph.testing import assert_equivalent
from tests.support import compiled, one_tensor

RATE, END = 0.5, {"total_steps": 9}
WSD = {"kind": "wsd", "decay_steps": 4, **END}
# Ours, the name in transformers, and its arguments.
SCHEDULES = [
    ({"kind": "constant"}, "constant_schedule_with_warmup", {}),
    ({"kind": "linear", **END}, "linear_schedule_with_warmup", {}),
    ({"kind": "cosine", **END}, "cosine_schedule_with_warmup", {}),
    (
        {"kind": "cosine", "min_factor": 0.2, **END},
        "cosine_with_min_lr_schedule_with_warmup",
        {"min_lr_rate": 0.2},
    ),
    (
        {"kind": "linear", "min_factor": 0.2, **END},
        "polynomial_decay_schedule_with_warmup",
        {"lr_end": 0.1},
    ),
    (
        {"kind": "polynomial", "power": 0.7, "min_factor": 0.2, **END},
        "polynomial_decay_schedule_with_warmup",
        {"lr_end": 0.1, "power": 0.7},
    ),
    (
        {"kind": "cosine_restarts", "cycles": 3, **END},
        "cosine_with_hard_restarts_schedule_with_warmup",
        {"num_cycles": 3},
    ),
    ({"kind": "inverse_sqrt"}, "inverse_sqrt_schedule", {}),
    ({"kind": "inverse_sqrt", "timescale": 2}, "inverse_sqrt_schedule", {"timescale": 2}),
    (WSD, "wsd_schedule", {"num_decay_steps": 4}),
    *(
        (
            WSD | {"decay_type": shape, "min_factor": 0.2},
            "wsd_schedule",
            {"num_decay_steps": 4, "decay_type": shape, "min_lr_ratio": 0.2},
        )
        for shape in ("linear", "1-sqrt")
    ),
]


def scheduled(schedule, backend="tvm"):
    return one_tensor(
        0, backend, "float64", optimizer={"kind": "sgd", "lr": RATE}, schedule=schedule
    )


def assert_follows(schedule, backend, make, last_step=13):
    (p, state), rates = scheduled(schedule, backend), []
    theirs = make(optimizer := torch.optim.SGD([torch.zeros(1)], lr=RATE))
    for step in range(13):
        rates.append(theirs.get_last_lr()[0])
        assert state.step({"p": np.ones(())}).lr == pytest.approx(rates[-1], abs=1e-15)
        outside = RATE * factor_after(state._state.spec.schedule, step, state.hyper)
        assert outside == pytest.approx(rates[-1], abs=1e-15)
        if step < last_step:
            optimizer.step()
            theirs.step()
    assert p == pytest.approx(-sum(rates))


@pytest.mark.parametrize(("schedule", "function", "arguments"), SCHEDULES)
def test_schedules_equal_transformers(backend, schedule, function, arguments):
    from transformers import optimization

    total = {"num_training_steps": 9} if "total_steps" in schedule else {}
    for warmup in (0, 3):

        def make(optimizer, warmup=warmup):
            get = getattr(optimization, f"get_{function}")
            return get(optimizer, num_warmup_steps=warmup, **total, **arguments)

        # Past its end the cosine of transformers rises again; ours stays.
        last_step = 9 if schedule["kind"] == "cosine" else 13
        assert_follows(schedule | {"warmup_steps": warmup}, backend, make, last_step)


def test_multi_step_equals_torchs(backend):
    settings = {"milestones": [7, 0, 3, 3], "gamma": 0.3}
    schedulers = torch.optim.lr_scheduler
    assert_follows(
        {"kind": "multi_step", **settings}, backend, lambda x: schedulers.MultiStepLR(x, **settings)
    )
    assert_follows(
        {"kind": "multi_step", "warmup_steps": 5, **settings},
        backend,
        lambda x: schedulers.ChainedScheduler(
            [schedulers.LinearLR(x, 1e-30, total_iters=5), schedulers.MultiStepLR(x, **settings)]
        ),
    )


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"kind": "wsd", **END}, "a wsd schedule needs `decay_steps`"),
        (WSD | {"warmup_steps": 6}, "at least warmup_steps and decay_steps together"),
        (WSD | {"decay_type": "sqrt"}, "expected one of cosine, linear, 1-sqrt"),
        ({"kind": "inverse_sqrt", **END}, "total_steps: has no effect on an inverse_sqrt"),
        ({"kind": "cosine", "cycles": 2, **END}, "cycles: has no effect"),
        ({"kind": "multi_step", "milestones": []}, "needs `milestones`"),
        ({"kind": "multi_step", "milestones": [1.5]}, "whole number"),
        ({"kind": "multi_step", "milestones": [*range(101)]}, "limit of 100"),
    ],
)
def test_a_bad_schedule_is_refused(schedule, message):
    with pytest.raises(OptgraphError, match=message):
        scheduled(schedule)


def test_a_schedule_changes_while_it_runs_and_a_record_keeps_that(tmp_path):
    schedule = {"kind": "multi_step", "milestones": [50, 100]}
    (_, state), (_, resumed) = scheduled(schedule), scheduled(schedule)
    state.hyper["schedule_milestone2"] = 1
    state.step()
    state.save(tmp_path / "record")
    resumed.load(tmp_path / "record")
    assert resumed.step().lr == pytest.approx(RATE / 10)
    with pytest.raises(OptgraphError, match="decay_steps together"):
        scheduled(WSD)[1].hyper["total_steps"] = 3


def test_verify_looks_inside_a_late_decay():
    schedule = WSD | {"total_steps": 50_000, "decay_steps": 1000}
    a, b = (
        compiled({"parameters": {"w": [3]}, "optimizer": "sgd", "schedule": schedule | other})
        for other in ({}, {"decay_type": "linear"})
    )
    with pytest.raises(AssertionError, match="the rate schedule differs"):
        assert_equivalent(a, b)

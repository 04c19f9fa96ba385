"""Real processes, on gloo over loopback."""

import os

import numpy as np
import pytest
import torch

import optgraph.torch
from optgraph import OptgraphError
from optgraph.torch import Optimizer
from tests.support import ROOT, assert_close
from tests.torch_optimizer import (
    guard_ranks,
    matrix_ranks,
    packed_ranks,
    ranks,
    rule_ranks,
    stage_ranks,
)
from tests.warm import run_ranks


def torchrun(count, folder, *jobs, script=ranks.__file__):
    return run_ranks(count, script, folder, *jobs)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Two ranks save and one of them is killed; three resume."""
    folders = {count: tmp_path_factory.mktemp("ranks") for count in (2, 3)}
    jobs = ["ddp-adamw", "sharded-adamw", "sharded-lamb"]
    first = ["replicated-adamw", "saved-lstm", "saving-packed", "replicas-packed", "killed-adamw"]
    first = ["replicated-backward", "sharded-backward", "unreduced-backward", *first]
    first = ["twice-backward", "replicated-rule", "sharded-rule", *first]
    first = ["plain-stage", "sharded-stage", "tables-sparse", *first]
    killed = torchrun(2, folders[2], *jobs, "saving-matrix", "replicas-matrix", *first)
    assert "SIGKILL" in killed.stderr and not [*folders[2].glob("killed*")], killed.stderr
    (folders[2] / "checkpoints").rename(folders[3] / "checkpoints")
    second = ["sharded-centred", "resumed-adamw", "resumed-lstm", "resuming-packed"]
    second += ["sharded-mixed", "ddp-mixed", "resuming-matrix", "ddp-matrices", "viewed-backward"]
    second += ["plain-stage", "columns-matrix", "both-matrix"]
    resumed = torchrun(3, folders[3], *jobs, *second)
    assert resumed.returncode == 0, resumed.stderr
    return {
        (n, path.stem): torch.load(path)
        for n, folder in folders.items()
        for path in folder.glob("*.pt")
    }


@pytest.mark.parametrize(
    ("rule", "jobs", "sums"),
    [
        ("adamw", 6, 1),
        ("lamb", 2, 2),
        ("lstm", 2, 1),
        ("centred", 1, 2),
        ("mixed", 2, 2),
        ("matrices", 1, 0),
    ],
)
def test_all_ranks_follow_one_process_and_skip_together(results, rule, jobs, sums):
    results = {key: value for key, value in results.items() if key[1].endswith(rule)}
    optimizer = Optimizer(model := ranks.network(), ranks.manifest_of(rule))
    reports, expected = ranks.train(model, optimizer, range(10)), ranks.outcome(model, optimizer)
    assert [applied for applied, _ in reports] == [step != ranks.POISONED for step in range(10)]
    assert len(results) == jobs
    for (count, kind), everyones in results.items():
        assert len(everyones) == count
        for own_reports, tensors, all_reduces in everyones:
            for (applied, norm), wanted in zip(own_reports[::-1], reports[::-1], strict=False):
                assert applied == wanted[0] and (
                    not applied or norm == pytest.approx(wanted[1], 1e-5)
                )
            for name, tensor in expected.items():
                assert_close(tensors[name], tensor, f"{count} {kind} {name}")
            # One for the statistics, one if the loss is read, and with shards one for each sweep
            # that sums.
            each = 1 + (rule == "lstm") + (0 if kind.startswith("ddp") else sums)
            assert all_reduces == len(own_reports) * each


@pytest.mark.parametrize(
    "job", [(2, "saving"), (2, "replicas"), (3, "resuming"), (3, "columns"), (3, "both")]
)
def test_a_matrix_rule_sees_all_its_shards(results, job):
    expected = matrix_ranks.train(*matrix_ranks.made(), range(6))
    for found in results[job[0], f"{job[1]}-matrix"]:
        for name, tensor in expected.items():
            assert_close(found[name], tensor, name)


@pytest.mark.parametrize("job", ["replicated-rule", "sharded-rule"])
def test_users_rules_follow_plain_torch_across_a_checkpoint(results, job):
    torch.testing.assert_close(results[2, job], [rule_ranks.in_torch()] * 2)


@pytest.mark.parametrize("job", [(2, "plain"), (3, "plain"), (2, "sharded")])
def test_the_stages_of_a_pipeline_clip_and_skip_as_one_model(results, job):
    count, stages = job[0], results[job[0], f"{job[1]}-stage"]
    reports, expected = stage_ranks.train(stage_ranks.layers(range(count)), count)
    assert [applied for applied, _ in reports] == [True, True, False, True, True]
    for own_reports, weights in stages:
        np.testing.assert_allclose(own_reports, reports, 1e-6)
        for name, weight in weights.items():
            assert_close(weight, expected[name], name)


@pytest.mark.slow
def test_shards_give_the_norms_of_whole_tensors_and_guards_agree(tmp_path):
    done = torchrun(2, tmp_path, script=guard_ranks.__file__)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first == second
    assert not first["zclip"][guard_ranks.SPIKE][0]
    expected = {job: guard_ranks.reports_of(job) for job in guard_ranks.JOBS}
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=0)


def test_what_a_norm_group_cannot_agree_is_refused():
    model = stage_ranks.layers([0])
    with pytest.raises(OptgraphError, match="norm_group: expected a process group"):
        optgraph.torch.AdamW(model.parameters(), norm_group=[0, 1])
    group = torch.distributed.ProcessGroup(0, 1)
    with pytest.raises(OptgraphError, match="cannot go with the rule prodigy"):
        optgraph.torch.Prodigy(model.parameters(), norm_group=group)
    optimizer = optgraph.torch.AdamW(model.parameters(), norm_group=group)
    (scaler := torch.amp.GradScaler("cpu")).scale(torch.ones(()))
    with pytest.raises(OptgraphError, match="GradScaler .* cannot go with norm_group"):
        scaler.step(optimizer)
    with pytest.raises(OptgraphError, match="cannot go with running state"):
        Optimizer(model, ranks.MANIFEST | {"groups": []}, norm_group=group)


def test_sparse_tables_under_ddp_follow_torch(results):
    for weights in results[2, "tables-sparse"]:
        torch.testing.assert_close(weights["ordinary"], weights["torch"])
        assert_same(weights["in backward"], weights["ordinary"])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("job", [(2, "replicated"), (3, "viewed"), (2, "sharded")])
def test_a_step_in_backward_has_the_bits_of_an_ordinary_one(results, job):
    for (early, found), (late, expected) in results[job[0], f"{job[1]}-backward"]:
        assert all(early) and not any(late)
        assert_same(found, expected)


@pytest.mark.slow
def test_ddp_alone_steps_in_backward(tmp_path):
    """For the oldest torch, whose FSDP2 does not run on a CPU."""
    result = torchrun(2, tmp_path, "replicated-backward", "viewed-backward")
    assert result.returncode == 0, result.stderr
    for job in ("replicated", "viewed"):
        for (early, found), (_, expected) in torch.load(tmp_path / f"{job}-backward.pt"):
            assert all(early)
            assert_same(found, expected)


def test_a_step_in_backward_is_refused_where_nothing_reduces(results):
    assert "needs DistributedDataParallel or fully_shard" in results[2, "unreduced-backward"][0]


def test_a_second_backward_is_refused_on_every_rank(results):
    for replicated, sharded in results[2, "twice-backward"]:
        assert "a second backward came" in replicated and "a second backward came" in sharded


def test_packed_replicas_stay_equal(results):
    first, second = results[2, "replicas-packed"]
    assert first["0.weight exp_avg.codes"].any()
    assert_same(first, second)


@pytest.mark.parametrize("way", packed_ranks.WAYS)
def test_packed_shards_resume_exactly_on_the_same_ranks(results, way):
    for found in results[2, "saving-packed"]:
        assert found["saved"]["1.weight exp_avg"].dtype == torch.bfloat16
        for moment in ("saved", "later"):
            assert_same(found[f"{way} {moment}"], found[moment])


@pytest.mark.parametrize("way", packed_ranks.WAYS)
def test_packed_shards_resume_on_other_ranks(results, way):
    found = results[3, "resuming-packed"][0][f"{way} saved"]
    for name, saved in results[2, "saving-packed"][0]["saved"].items():
        # In a new block, a mean far below the largest may become 0.
        least = 2**-15 * float(saved.abs().max()) if name.endswith("weight exp_avg") else 0
        torch.testing.assert_close(found[name], saved, rtol=0, atol=least)


@pytest.mark.parametrize("job", [(2, "saving-packed"), (3, "resuming-packed")])
def test_packed_shards_stay_near_one_process_in_float32(results, job):
    model, optimizer = packed_ranks.made(False, None)
    start, found = packed_ranks.whole(model, optimizer), results[job][0]["widened"]
    expected = packed_ranks.train(model, optimizer, range(6))
    assert found.keys() == expected.keys()
    for name in (x for x in expected if " " in x):
        assert (found[name] - expected[name]).norm() <= 0.15 * (expected[name] - start[name]).norm()


@pytest.mark.slow
def test_accelerates_fsdp2_matches_torch_resumes_exactly_and_yields_its_average(tmp_path):
    result = torchrun(2, tmp_path, script=ROOT / "tests/torch_optimizer/accelerated.py")
    assert result.returncode == 0 and result.stdout.count("agreed") == 4, result.stderr


def test_deepspeed_zero_matches_one_process_resumes_and_yields_its_average(tmp_path):
    result = torchrun(2, tmp_path, script=ROOT / "tests/torch_optimizer/zero.py")
    assert result.returncode == 0 and result.stdout.count("agreed") == 26, result.stderr


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif("EMULATED_CUDA" not in os.environ, reason="needs the stand-in for NCCL")
def test_offloaded_shards_need_no_group_that_sends_from_the_host(tmp_path):
    result = torchrun(2, tmp_path, "offloaded-stage")
    assert result.returncode == 0, result.stderr
    expected = stage_ranks.train_whole(None)
    for found in torch.load(tmp_path / "offloaded-stage.pt"):
        torch.testing.assert_close(found, expected)

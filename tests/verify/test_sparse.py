"""The commands on a step with sparse tables."""

import json

import onnx
import pytest

from optgraph import OptgraphError
from optgraph.testing import assert_equivalent
from optgraph.verify.steps import check_step, compare_steps
from tests.runtime.test_sparse import GUARDED, PACKED, UNDECLARED, manifest
from tests.support import HAS_A_CARD, compiled, run_command

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
MANY = manifest(["t0", "t7"], {f"t{n}": [9, 3] for n in range(1200)})


def saved(description, tmp_path):
    (path := tmp_path / "m.json").write_text(json.dumps(description))
    return path


@pytest.mark.parametrize(
    "description",
    [
        pytest.param(GUARDED, id="guarded"),
        pytest.param(PACKED, id="packed", marks=pytest.mark.slow),
        pytest.param(MANY, id="many", marks=pytest.mark.slow),
        *[pytest.param(GUARDED, id="card", marks=[pytest.mark.gpu, pytest.mark.slow])] * HAS_A_CARD,
    ],
)
def test_verify_passes_a_sparse_step(description, tmp_path):
    check = check_step(saved(description, tmp_path))
    assert check.passed, [str(x) for x in check.errors if not x.passed]
    assert check.passes.verdict == "proved"


def test_verify_finds_kernels_that_forget_a_row(tmp_path, monkeypatch):
    from optgraph.runtime.backends import sparse_sums

    group_rows = sparse_sums.runtime.group_rows
    add = sparse_sums.SparseSum.add

    def forgetful(self, gradient, adds, backend):
        loses = (lambda *x: max(group_rows(*x) - 1, 0)) if backend else group_rows
        monkeypatch.setattr(sparse_sums.runtime, "group_rows", loses)
        add(self, gradient, adds, backend)

    monkeypatch.setattr(sparse_sums.SparseSum, "add", forgetful)
    failed = {x.backend for x in check_step(saved(manifest(), tmp_path)).errors if not x.passed}
    assert failed == {"tvm"}


def test_a_sparse_step_differs_from_the_dense_one_by_name():
    with pytest.raises(AssertionError, match="'table' is sparse float32 in A, and dense in B"):
        assert_equivalent(GUARDED, UNDECLARED)


def test_another_rule_for_a_table_is_found_with_an_example():
    other = manifest() | {"optimizer": {"kind": "adamw", "lr": 0.01, "eps_mode": "raw"}}
    result = compare_steps(manifest(), other)
    assert result.verdict == "differs" and result.counterexample


def test_a_graph_that_no_longer_adds_repeated_rows_is_refused():
    model = compiled(manifest()).model
    (front,) = [x for x in model.functions if x.name.startswith("scatter_rows")]
    reduction = next(x for node in front.node for x in node.attribute if x.name == "reduction")
    reduction.s = b"none"
    onnx.checker.check_model(model)
    with pytest.raises(OptgraphError, match="reading of the rows of 'table' has been edited"):
        compare_steps(manifest(), model)


def test_inspect_names_the_tables_and_the_commands_that_need_dense_gradients_refuse(tmp_path):
    path = saved(manifest(), tmp_path)
    shown = run_command("inspect", path)
    assert "2 sparse" in shown and "if every row of table, bias is named" in shown
    for command in (["bench"], ["tune"], ["embed", "-o", "out"]):
        refused = run_command(*command, path, status=2)
        assert "'table'" in refused and "`sparse`" in refused

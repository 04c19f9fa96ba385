"""`verify` on steps with guards, norms and several averages."""

import onnx
import pytest

from optgraph.verify.steps import check_step, compare_steps
from tests.support import compiled

slow = pytest.mark.slow
STEP = {"parameters": {"w": [40, 1000], "v": [6, 7], "b": [3]}, "optimizer": "adamw"}
AVERAGES = [{}, {"name": "long", "schedule": "power", "update_after_step": 4}]
ALL = STEP | {"norms": True, "clip": "zclip", "skip_spikes": {"window": 8, "loss": True}}
ALL |= {"ema": AVERAGES}
NARROW = {"w": {"shape": [40, 1000], "dtype": "bfloat16"}}


@slow
@pytest.mark.parametrize(
    "keys",
    [
        ALL,
        {},
        {"clip": "adagc", "optimizer": "lion"},
        {"optimizer": "adafactor", "skip_spikes": {"window": 8}},
        {"parameters": NARROW, "precision": {"master": "split8", "moments": "8bit"}},
        {"parameters": NARROW, "precision": {"master": False}, "ema": AVERAGES},
        {"parameters": {f"p{n}": [2] for n in range(1200)}, "clip": "adagc"},
    ],
)
def test_a_step_agrees_with_its_equations(keys, tmp_path):
    compiled(STEP | {"norms": True} | keys).save(tmp_path)
    check = check_step(tmp_path)
    assert check.passed, [str(x) for x in check.errors if not x.passed] or str(check.passes)
    assert check.passes.verdict == "proved"


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"norms": False}, "only A has 'grad_norms'"),
        ({"skip_spikes": {"window": 9, "loss": True}}, "'overall/spikes:norms' is float64 [8]"),
        ({"ema": [{}, AVERAGES[1] | {"sigma_rel": 0.2}]}, "ema_gamma:long"),
    ],
)
def test_other_settings_are_named(other, reason):
    assert reason in str(compare_steps(ALL, ALL | other))


@slow
@pytest.mark.parametrize("output", ["update_norms", "next_overall/zclip:variance"])
def test_a_fault_in_a_report_or_a_statistic_is_found(output):
    model = compiled(ALL).model
    (node,) = (node for node in model.graph.node if output in node.output)
    node.output[list(node.output).index(output)] = "right"
    model.graph.node.append(onnx.helper.make_node("Sqrt", ["right"], [output]))
    result = compare_steps(ALL, model)
    assert (result.verdict, result.slot) == ("differs", output.removeprefix("next_"))

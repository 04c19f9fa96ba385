"""`verify` on steps with packed state."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from optgraph import OptgraphError
from optgraph.api.step import CompiledStep
from optgraph.format.artifact import Artifact
from optgraph.format.codecs import eight_bit, linear, split
from optgraph.verify.steps import compare_steps
from tests.support import PACKED, compiled, run_command, spec_of

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

SMALL = {key: PACKED[key] for key in ("optimizer", "precision")}
SMALL["parameters"] = {"a": PACKED["parameters"]["a"]}


def checked(manifest, status=0):
    Path("m.json").write_text(json.dumps(manifest))
    return json.loads(run_command("verify", "m.json", "--json", status=status))


@pytest.mark.parametrize("master", ["split8", "split16"])
def test_all_back_ends_agree_and_the_passes_are_proved(master):
    large = {"c": {"shape": [300, 400], "dtype": "bfloat16"}}
    precision = {"master": master, "moments": "8bit"}
    result = checked(PACKED | {"parameters": PACKED["parameters"] | large, "precision": precision})
    assert (result["verdict"], result["passes"]["verdict"]) == ("agrees", "proved")
    assert {master, "8bit"} <= {error["dtype"] for error in result["errors"]}


@pytest.mark.slow
def test_muons_linear_code_agrees_and_rounding_it_to_nearest_does_not(monkeypatch):
    result = checked(muon := SMALL | {"optimizer": "muon"})
    assert "linear8" in {error["dtype"] for error in result["errors"]}
    monkeypatch.setattr(linear.Linear, "encode_array", lambda self, x, y, *_: self.nearest(x, y))
    assert checked(muon, status=1)["verdict"] == "differs"


@pytest.mark.parametrize("codec", [eight_bit.EightBit, split.Split8])
def test_rounding_to_nearest_is_told_from_stochastic(monkeypatch, codec):
    monkeypatch.setattr(codec, "encode_array", lambda self, x, dtype, _: self.nearest(x, dtype))
    assert checked(SMALL, status=1)["verdict"] == "differs"


def mutant(function, old, new, occurrence=0):
    """With one operator or one constant of a function changed."""
    model = compiled(SMALL).model
    nodes = next(x for x in model.functions if x.name == function).node
    if isinstance(old, str):
        [x for x in nodes if x.op_type == old][occurrence].op_type = new
    else:
        tensors = [x.attribute[0].t for x in nodes if x.op_type == "Constant"]
        found = [x for x in tensors if np.array_equal(onnx.numpy_helper.to_array(x), old)]
        dtype = onnx.numpy_helper.to_array(found[occurrence]).dtype
        found[occurrence].CopyFrom(onnx.numpy_helper.from_array(np.array(new, dtype)))
    return model


@pytest.mark.parametrize(
    "change",
    [
        ("block_scales", "ReduceMax", "ReduceMin", -1),
        ("block_scales", "And", "Or"),
        ("block_codes_int8", 126, 125),
        ("block_codes_int8", "Neg", "Abs"),
        ("block_codes_uint8", 254, 255),
        ("block_codes_uint8", 0, 1, 1),
        ("block_values_int8", "GreaterOrEqual", "Greater"),
        ("block_values_int8", 64, 65),
        ("block_values_uint8", 254, 253),
        ("upper_half", 32768, 0),
        ("lower_half_int8", 256, 512),
        ("join_halves_int8", 256, 0),
        ("stochastic_4_bits", 65536, 65536 * 2, -1),
        ("stochastic_16_bits", 15, 14),
        ("sweep", "Sqrt", "Abs"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_mutants_are_caught(change):
    result = compare_steps(SMALL, mutant(*change), seconds=1)
    assert result.verdict == "differs" and result.tensor == "a" and result.counterexample


@pytest.mark.slow
def test_a_rewrite_of_a_codec_is_no_difference_but_is_not_covered():
    result = compare_steps(SMALL, mutant("block_scales", 2.0**128, 2.0**128 * 1.01), seconds=1)
    assert result.verdict == "undecided" and "only run" in result.reasons[0]


def test_kernels_refuse_a_codec_that_was_edited():
    graph = mutant("upper_half", 32768, 0).SerializeToString()
    with pytest.raises(OptgraphError, match="cannot lower.*upper_half"):
        CompiledStep(Artifact(spec_of(compiled(SMALL)), graph)).kernels()


def test_another_precision_and_another_rule_differ():
    assert "only A has" in str(compare_steps(SMALL, SMALL | {"precision": {}}))
    raw = SMALL | {"optimizer": {"kind": "adamw", "eps_mode": "raw"}}
    assert compare_steps(SMALL, raw, seconds=1).verdict == "differs"

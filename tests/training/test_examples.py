import re

import onnx
import pytest

from tests.support import ROOT, run_example, run_page
from tests.training.support import forward_model


def test_minilm_learns_and_its_average_is_exported(tmp_path):
    output = run_example("ort_finetune_minilm.py", tmp_path)
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 5 and "routes 8 of 8" in output


def test_digits_pass_95_percent():
    assert float(run_example("ort_digits.py").split()[-1].rstrip("%")) > 95


@pytest.mark.usefixtures("in_scratch_folder")
def test_the_code_on_the_page_runs():
    onnx.save(forward_model(), "forward.onnx")
    run_page(ROOT / "docs/guides/onnxruntime.md")

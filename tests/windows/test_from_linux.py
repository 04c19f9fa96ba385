"""What from_linux.py made runs here, with the same bits."""

import os
import subprocess

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

from examples.export import train
from tests.support import ROOT, assert_identical
from tests.windows import relay

EXCHANGE = ROOT / "exchange"


@pytest.mark.parametrize("run", relay.RUNS)
def test_a_run_goes_on_from_its_folder_and_its_record(run):
    relay.run_leg(EXCHANGE, run, 1)


@pytest.mark.usefixtures("in_scratch_folder")
def test_a_c_program_trains_through_the_dll_as_python_does():
    train.main(200, "python")
    for arguments in (["100", "first"], ["100", "last", "first"]):
        subprocess.run([EXCHANGE / "step/train.exe", *arguments], check=True)
    assert_identical(load_file("last"), load_file("python"))


def test_onnxruntime_runs_the_custom_operator():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Under Wine, onnxruntime crashes when it logs a warning.
    options.register_custom_ops_library(os.fspath(EXCHANGE / "step/liboptgraph_step.dll"))
    session = onnxruntime.InferenceSession(EXCHANGE / "step/step_in_place.onnx", options)
    arrays = {x.name: np.zeros(x.shape, np.int64) for x in session.get_inputs()}
    arrays |= {"param/w": np.zeros(99, "f"), "grad/w": np.ones(99, "f")}
    session.run(None, arrays)
    assert (arrays["param/w"] == -0.5).all()

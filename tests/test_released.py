"""What a program written against the first release may rely on."""

import json

import numpy as np
import pytest

import optgraph
from tests.support import ROOT
from tools import public_interface

FIXTURES = ROOT / "tests/fixtures"
RELEASED = json.loads((FIXTURES / "interface-first-release.json").read_text())


@pytest.fixture(scope="module")
def functions():
    return public_interface.functions()


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_every_call_still_binds(functions, name):
    old = [argument for argument in RELEASED["functions"][name] if argument[1] != "VAR_KEYWORD"]
    positional = [argument for argument in old if argument[1] != "KEYWORD_ONLY"]
    assert functions[name][: len(positional)] == positional
    assert all(argument in functions[name] for argument in old)
    added = (
        argument for argument in functions[name] if argument not in RELEASED["functions"][name]
    )
    assert all(default is not None for _, _, default in added)


def test_every_command_keeps_its_options():
    options = public_interface.options()
    assert all(set(old) <= set(options[name]) for name, old in RELEASED["options"].items())


def test_its_ema_file_goes_on():
    (ema := optgraph.EMA(0.5)).load(FIXTURES / "ema-first-release.safetensors")
    ema.update({"w": np.full(2, 6, np.float32)})
    assert ema.get_params()["w"].tolist() == [4, 4]


def test_its_running_state_file_keeps_the_pending_value():
    (mean := optgraph.RunningState(np.zeros(2))).load(
        FIXTURES / "running-first-release.safetensors"
    )
    assert mean.value().tolist() == [1, 1] and mean.valid().value().tolist() == [3, 3]

"""The classes' arguments, as the definitions, editors and type checkers see them."""

import inspect
import subprocess
import sys
import typing

import pytest

import optgraph.torch
from optgraph import optimizers
from optgraph.format.torch_optim import NAMES, STATE_KEYS
from optgraph.torch.algorithm import BUILT_IN
from tests.support import ROOT

COMMON = {
    "max_grad_norm": None,
    "ema_decay": None,
    "skip_nonfinite": None,
    "in_backward": False,
    "norm_group": None,
    "precision": None,
    "norms": False,
    "clip": None,
    "skip_spikes": False,
    "ema": None,
}
# Where the followed class spells the same default in another way.
SPELLINGS = {("muon", "adjust_lr_fn"): None, ("normuon", "adjust_lr_fn"): None}


def test_every_kind_has_its_names_and_its_class():
    assert NAMES.keys() == BUILT_IN.keys() == optimizers.OPTIMIZERS.keys()
    for formula, keys in STATE_KEYS.items():
        assert keys.keys() <= optimizers.find(formula).slots.keys()


@pytest.mark.parametrize("kind", NAMES)
def test_a_class_has_the_defaults_of_its_definition(kind):
    arguments = inspect.signature(getattr(optgraph.torch, NAMES[kind].ours)).parameters
    defaults = {key: argument.default for key, argument in arguments.items()}
    assert dict(list(defaults.items())[-len(COMMON) :]) == COMMON
    definition = optimizers.find(kind)
    shared = {key: x for key, x in definition.defaults().items() if key in defaults}
    assert "lr" in shared
    for key, value in shared.items():
        assert defaults[key] == SPELLINGS.get((kind, key), False if value == "off" else value), key


@pytest.mark.parametrize("kind", NAMES)
def test_each_argument_has_a_type_and_is_documented(kind):
    cls = getattr(optgraph.torch, NAMES[kind].ours)
    arguments = inspect.signature(cls).parameters
    assert typing.get_type_hints(cls.__init__).keys() == {*arguments, "return"}
    lines = inspect.getdoc(cls).partition("Args:")[2].splitlines()
    documented = {key.strip() for line in lines for key in line.partition(":")[0].split(",")}
    assert arguments.keys() <= documented
    assert NAMES[kind].followed in cls.__doc__


PROGRAM = """\
import torch
import optgraph.torch
from optgraph.torch import SGD

model = torch.nn.Linear(2, 2)
optimizer = optgraph.torch.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), max_grad_norm=1)
torch.optim.lr_scheduler.StepLR(optimizer, 10)
reveal_type(optimizer.in_backward)
SGD(model.parameters(), momentun=0.9)
SGD(model.parameters(), nesterov="yes")
optgraph.torch.AdamX(model.parameters())
"""


@pytest.mark.slow
def test_mypy_checks_a_users_calls(tmp_path):
    (program := tmp_path / "train.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", program]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    findings = [x for x in output.splitlines() if "train.py:" in x and "defined in" not in x]
    lines = [line.partition("train.py:")[2] for line in findings]
    assert [line.partition(":")[0] for line in lines] == ["8", "9", "10", "11"], output
    expected = ['bool"', 'did you mean "momentum"', '"nesterov"', 'no attribute "AdamX"']
    for line, words in zip(lines, expected, strict=True):
        assert words in line

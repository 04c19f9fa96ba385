"""The page of Python names lists exactly what is public, so nothing becomes public by accident."""

import importlib
import re

import pytest
import torch

import optgraph
import optgraph.torch
from tests.support import ROOT

PAGE = ROOT / "docs/reference/api.md"
MODULES = [
    "optgraph",
    "optgraph.custom",
    "optgraph.ort",
    "optgraph.testing",
    "optgraph.torch",
    "optgraph.torch.lightning",
    "optgraph.torch.transformers",
]
CLASSES = ["EMA", "Program", "RunningState", "StepReport", "TrainState"]


def listed_under(heading):
    """The names in the first column of the table under a heading."""
    section = PAGE.read_text("utf-8").split(f"# `{heading}`\n")[1].split("\n#")[0]
    first_cells = re.findall(r"^\| (.*?) \|", section, re.M)
    return {name for cell in first_cells for name in re.findall(r"`(\w+)[^`]*`", cell)}


def members_of(cls):
    names = {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("module", MODULES)
def test_a_module_exports_what_the_page_lists(module):
    assert set(importlib.import_module(module).__all__) == listed_under(module)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_the_members_that_the_page_lists(name):
    assert members_of(getattr(optgraph, name)) == listed_under(name)


def test_the_optimizers_add_to_torchs_only_what_the_page_lists():
    for name in optgraph.torch.__all__:
        if isinstance(ours := getattr(optgraph.torch, name), type):
            theirs = getattr(torch.optim, name, torch.optim.Optimizer)
            # torch sets `state` on each instance, where ours is a property.
            added = members_of(ours) - members_of(theirs) - {"state"}
            assert added == listed_under("Optimizer"), name

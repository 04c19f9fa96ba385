"""Imports run one way, and nothing becomes public by accident."""

import ast
import importlib

import pytest

import optgraph
from tests.support import ROOT, run_python

BASE = {"errors", "dtypes", "files", "guest", "contract", "plan", "rounding", "manifest"}
BASE |= {"cgroups", "unpickling"}
MAY_IMPORT = {
    "rules": {"symbolic"},
    "graph": {"symbolic", "rules"},
    "codegen": set(),
    "records": set(),
    "runtime": {"records"},
    "embed": {"graph", "rules", "symbolic", "records", "runtime"},
    "convert": {"records", "verify", "embed", "runtime"},
    "verify": {"runtime"},
    "api": {"graph", "codegen", "runtime", "verify", "embed"},
    "bench": {"api", "runtime"},
    "ort": {"api", "embed", "runtime", "verify"},
    "torch": {"api", "runtime"},
    "cli": {"api", "bench", "convert", "records", "verify"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", [*MAY_IMPORT, "manifest"])
def test_layers(package):
    found = {name for p in (ROOT / "optgraph" / package).rglob("*.py") for name in imports_of(p)}
    ours = {name.split(".")[1] for name in found if name.startswith("optgraph.")}
    allowed = BASE | MAY_IMPORT.get(package, set()) | {package, "__version__", *optgraph.__all__}
    assert ours <= allowed
    frameworks = {name.split(".")[0] for name in found} & {"torch", "onnxruntime"}
    assert frameworks <= {{"torch": "torch", "ort": "onnxruntime"}.get(package)}


def test_the_passes_stand_alone():
    found = {name for path in (ROOT / "passes").rglob("*.py") for name in imports_of(path)}
    assert "optgraph" not in {name.split(".")[0] for name in found}


PUBLIC = {
    "OptgraphError": None,
    "OptgraphWarning": None,
    "compile": None,
    "load": None,
    "StepReport": None,
    "Program": "bind merge_into model save",
    "TrainState": """
        accumulate devices ema fork groups hyper load load_state_dict loss lr metadata num_params
        params restore running save skip_count slots snapshot state_dict step step_count to
    """,
    "EMA": "applied copy_from copy_to decay export get_params load save update",
    "RunningState": "devices fork load name num_params save to update valid value value_sync",
}


def test_the_public_names():
    assert set(optgraph.__all__) == set(PUBLIC)
    for name, members in PUBLIC.items():
        found = [member for member in dir(getattr(optgraph, name)) if not member.startswith("_")]
        assert members is None or found == sorted(members.split())


EXPORTS = {
    "custom": """
        clamp equal exp log matmul maximum mean minimum norm sigmoid sign sqrt tanh total trace
        where
    """,
    "ort": "CheckpointState Module Optimizer make_artifacts",
    "testing": "assert_equivalent",
    "torch": "Adam AdamW Optimizer SGD",
    "torch.lightning": "OptgraphCallback",
    "torch.transformers": "OptgraphCallback",
}


@pytest.mark.parametrize("module", EXPORTS)
def test_the_public_names_of_the_modules(module):
    assert set(importlib.import_module(f"optgraph.{module}").__all__) == {*EXPORTS[module].split()}


def test_the_optimizers_need_none_of_the_trainers():
    hosts = {"transformers", "peft", "accelerate", "lightning", "pytorch_lightning"}
    run_python(f"import sys, optgraph.torch; assert not {hosts} & sys.modules.keys()")

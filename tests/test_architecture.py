"""Imports run one way."""

import ast
import importlib.util

import pytest

import optgraph
from tests.support import ROOT, run_python

# From the bottom up. A room imports only itself and the rooms on earlier lines.
FLOORS = """
    native
    base
    format
    language
    custom
    optimizers
    compiler
    manifest
    runtime.arrays
    runtime.records runtime.backends
    runtime.averages runtime.report
    runtime.state reference
    api
    __init__
    export
    embed verify bench torch
    convert ort testing
    cli
    __main__
"""
FLOOR = {room: n for n, line in enumerate(FLOORS.split("\n")) for room in line.split()}
# Where a room may use less than all that is below it.
ONLY = {
    "native": [],
    "runtime": ["native", "base", "format", "runtime"],
}
# No other room builds on an integration.
UNUSED_BY_OTHERS = {"torch", "ort"}
# Optional packages, and the parts of optgraph that are there to speak to them.
FRAMEWORKS = {
    "torch": ["torch", "convert.torch_files", "bench.torch_peer", "api.command_device"],
    "onnxruntime": ["ort", "runtime.backends.onnxruntime"],
}
# A training process has no use for these, so the rooms that it loads import them only in functions.
HEAVY = {"onnx", "onnx_ir", "tvm", "z3", "rich", "click", "pydantic"}
LIGHT = ["native", "base", "format", "runtime", "torch"]
# What each import of a computed name may give. The public names' homes are imports for mypy too.
COMPUTED = {
    "__init__": [],
    "ort.__init__": [],
    "api.command_device": ["torch", "cupy"],
    "compiler.process": [],  # the modules of users' extensions
    "ort._installation": ["onnxruntime.training"],
    "torch.lightning": ["lightning", "pytorch_lightning"],
}
SOURCES = {
    ".".join(path.relative_to(ROOT / "optgraph").with_suffix("").parts): path
    for path in sorted((ROOT / "optgraph").rglob("*.py"))
}


def imports_in(node, package, is_deferred=False):
    """Each name, or None for a computed one, and whether it waits for a call or a type checker."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, is_deferred) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{home}.{alias.name}", is_deferred) for alias in node.names)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
        ("import_module", "__import__")
    ):
        name = getattr(node.args[0], "value", None) if node.args else None
        is_literal = isinstance(name, str)
        yield importlib.util.resolve_name(name, package) if is_literal else None, is_deferred
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    waits = isinstance(node, ast.FunctionDef | ast.Lambda)
    for child in ast.iter_child_nodes(node):
        waits_here = waits or (is_for_types and child in node.body)
        yield from imports_in(child, package, is_deferred or waits_here)


def within(name, rooms):
    return next((room for room in rooms if f"{name}.".startswith(f"{room}.")), None)


def home_of(name):
    """The part of optgraph that a name comes from, or None for one that every room may read."""
    inner = name.removeprefix("optgraph").removeprefix(".")
    if inner == "__version__":
        return None
    return inner if inner and inner not in optgraph.__all__ else "__init__"


def violations(module, source):
    package = f"optgraph.{module}".rpartition(".")[0]
    found = set(imports_in(ast.parse(source), package))
    if (room := within(module, FLOOR)) is None:
        if found or module != "runtime.__init__":
            yield "is in no room"
        return
    if any(name is None for name, _ in found) and module not in COMPUTED:
        yield "imports a computed name"
    found |= {(name, True) for name in COMPUTED.get(module, ())}
    for name, is_deferred in sorted(x for x in found if x[0]):
        top = name.partition(".")[0]
        if top in FRAMEWORKS and not within(module, FRAMEWORKS[top]):
            yield f"imports the framework {top}"
        if top in HEAVY and within(module, LIGHT) and not is_deferred:
            yield f"imports {top} at module level"
        if top == "optgraph" and (home := home_of(name)) and not within(home, [room]):
            other, limit = within(home, FLOOR), within(module, ONLY)
            if other is None or FLOOR[other] >= FLOOR[room]:
                yield f"imports {name}, which is not below it"
            elif other in UNUSED_BY_OTHERS or (limit and not within(home, ONLY[limit])):
                yield f"imports {name}, which it may not use"


def test_imports_run_one_way():
    found = [f"{name} {x}" for name, p in SOURCES.items() for x in violations(name, p.read_text())]
    assert not found, "\n".join(found)


def test_every_rule_is_about_code_that_exists():
    named = {*FLOOR, *COMPUTED, *(x for homes in FRAMEWORKS.values() for x in homes)}
    assert [x for x in named if not any(within(module, [x]) for module in SOURCES)] == []


@pytest.mark.parametrize(
    ("module", "source", "problem"),
    [
        ("api.new", "from optgraph.verify.steps import Step", "not below"),
        ("api.new", "from optgraph import ort", "not below"),
        ("api.new", "from ..ort import Optimizer", "not below"),
        ("api.new", "def f():\n    import optgraph.ort", "not below"),
        ("api.new", "def f():\n    importlib.import_module('optgraph.ort')", "not below"),
        ("api.new", "def f():\n    import_module('..ort', __package__)", "not below"),
        ("api.new", "f = lambda: __import__('optgraph.ort')", "not below"),
        ("api.new", "importlib.import_module(f'optgraph.{name}')", "computed"),
        ("api.new", "importlib.import_module(name=which)", "computed"),
        ("format.new", "from optgraph import compile", "not below"),
        ("format.new", "if TYPE_CHECKING:\n    from optgraph.api import program", "not below"),
        ("runtime.arrays.new", "from optgraph.runtime.backends import cpu", "not below"),
        ("runtime.records.new", "from optgraph.runtime.backends import cpu", "not below"),
        ("runtime.state.new", "from optgraph.compiler.graph import step", "may not use"),
        ("runtime.state.new", "from optgraph import optimizers", "may not use"),
        ("runtime.state.new", "from optgraph.language import definition", "may not use"),
        ("runtime.state.new", "from optgraph.manifest import resolve", "may not use"),
        ("runtime.state.new", "import onnx", "module level"),
        ("runtime.state.new", "class A:\n    tvm = __import__('tvm')", "module level"),
        ("runtime.state.new", "if TYPE_CHECKING:\n    pass\nelse:\n    import z3", "module level"),
        ("convert.new", "from optgraph.torch import average", "may not use"),
        ("convert.new", "def f():\n    import torch", "framework"),
        ("custom", "from optgraph.api.loading import compile", "not below"),
        ("loose", "", "no room"),
        ("runtime.loose", "", "no room"),
    ],
)
def test_a_violation_is_seen(module, source, problem):
    (found,) = violations(module, source)
    assert problem in found


def test_the_passes_stand_alone():
    for path in (ROOT / "passes").rglob("*.py"):
        found = {name for name, _ in imports_in(ast.parse(path.read_text()), "optgraph_passes")}
        assert None not in found and not any(within(name, ["optgraph"]) for name in found)


@pytest.mark.parametrize("module", ["runtime.state.train_state", "manifest.resolve"])
def test_nothing_heavy_comes_in_through_another_room(module):
    run_python(f"import sys, optgraph.{module}; assert not {HEAVY} & sys.modules.keys()")


def test_the_optimizers_need_none_of_the_trainers():
    hosts = {"transformers", "peft", "accelerate", "lightning", "pytorch_lightning"}
    run_python(f"import sys, optgraph.torch; assert not {hosts} & sys.modules.keys()")

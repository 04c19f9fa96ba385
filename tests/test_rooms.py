"""Imports run one way between the rooms of the code generator, and between those of `verify`."""

import re

import pytest

from tests.support import ROOT

# From the bottom up. A room imports only itself and the rooms on earlier lines.
FLOORS = {
    "compiler.codegen": ["emitter planning", "arithmetic", "lowering", "cpu cuda"],
    "verify": [
        "comparison progress tolerances graphs",
        "symbolic",
        "search",
        "running",
        "equivalence",
        "steps",
    ],
}


@pytest.mark.parametrize("package", FLOORS)
def test_imports_run_one_way(package):
    floor = {room: number for number, line in enumerate(FLOORS[package]) for room in line.split()}
    folder = ROOT.joinpath("optgraph", *package.split("."))
    imports = {
        (path.relative_to(folder).with_suffix("").parts[0], other)
        for path in folder.rglob("*.py")
        for other in re.findall(rf"from optgraph\.{package}(?:\.| import )(\w+)", path.read_text())
    }
    assert imports
    assert [(a, b) for a, b in imports if a != b and floor[b] >= floor[a]] == []

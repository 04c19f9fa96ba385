"""A failed `optgraph embed --force` leaves the old files together."""

import errno
from pathlib import Path

import pytest

from optgraph.base.system import system
from tests.support import ROOT, run_command

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
COMMAND = ["embed", ROOT / "examples/linear.yaml", "-o", "out", "--force"]


def files_in_output():
    return {path.name: path.read_bytes() for path in Path("out").iterdir() if path.is_file()}


@pytest.fixture
def old_files():
    Path("out").mkdir()
    for name in ("step_in_place.onnx", "liboptgraph_step.so"):
        Path("out", name).write_bytes(b"old")
    return files_in_output()


def test_a_library_in_use_keeps_its_model(old_files, monkeypatch):
    def move_as_on_windows(source, target):
        if target.stem == "liboptgraph_step":
            raise PermissionError(errno.EACCES, "it is open in a program")
        source.replace(target)

    monkeypatch.setattr(system, "move", move_as_on_windows)
    assert "nothing was changed" in run_command(*COMMAND, status=2)
    assert files_in_output() == old_files


@pytest.mark.parametrize(
    ("name", "words"),
    [("step_in_place.onnx", "cannot write"), ("liboptgraph_step.dll", "cannot remove")],
)
def test_a_folder_in_the_way_keeps_the_old_library(old_files, name, words):
    Path("out", name).unlink(missing_ok=True)
    Path("out", name).mkdir()
    before = files_in_output()
    assert words in run_command(*COMMAND, status=2)
    assert files_in_output() == before

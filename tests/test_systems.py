"""What can be checked of other systems from any of them. `make test-windows` does the rest."""

import ast
import re
import tomllib

import pytest

from optgraph.base import cuda_extra
from tests.support import ROOT

SYSTEM = ROOT / "optgraph/base/system"
POSIX_ONLY = re.compile(
    r"import (fcntl|resource|pwd|termios)\b|CDLL\(None\)|start_new_session|signal\.SIG(?!INT|TERM)"
    r"|os\.(p(read|write)v?|fork|register_at_fork|fchmod|getuid|uname|sysconf|O_[A-Z]+)\b"
)


def public_names(path):
    names = set()
    for node in ast.parse(path.read_bytes()).body:
        match node:
            case (
                ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name))
            ):
                names.add(name)
    return {name for name in names if not name.startswith("_")}


def test_windows_has_every_name_that_posix_has():
    assert public_names(SYSTEM / "windows.py") == public_names(SYSTEM / "posix.py") > {"move"}


def test_no_other_module_uses_what_windows_lacks():
    for path in (ROOT / "optgraph").rglob("*.py"):
        assert path.parent == SYSTEM or not POSIX_ONLY.search(path.read_text("utf-8")), path


@pytest.mark.parametrize(("cuda", "extra"), [("12.6", "cuda12"), ("13.0", "cuda"), (None, "cuda")])
def test_the_advice_installs_the_extra_for_the_users_torch(cuda, extra, tmp_path, monkeypatch):
    files = {"torch/version.py": f"cuda = {cuda!r}", "torch-9.dist-info/METADATA": "Name: torch"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    packages = " ".join(f'"{x}"' for x in project["optional-dependencies"][extra])
    assert cuda_extra.install_advice().endswith(f"`{extra}` extra: pip install {packages}")

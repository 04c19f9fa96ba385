"""A cold start says on a terminal why it is silent."""

import contextlib
import os

import pytest

import optgraph
from optgraph.api import build

MANIFEST = {"parameters": {"w": [3]}, "optimizer": "sgd"}


@pytest.mark.slow
def test_only_a_terminal_is_told_once_and_only_of_kernels(tmp_path, monkeypatch, capsys):
    def told(**options):
        """What a terminal shows if a new process compiles the manifest."""
        build._announce.cache_clear()
        reader, writer = os.openpty()
        with os.fdopen(reader) as screen, os.fdopen(writer, "w") as terminal:
            with contextlib.redirect_stderr(terminal):
                optgraph.compile(MANIFEST, **options)
            print("end", file=terminal, flush=True)
            return list(iter(screen.readline, "end\n"))

    monkeypatch.setenv("OPTGRAPH_CACHE_DIR", str(tmp_path))
    assert told(target="onnx") == []
    assert told() == [f"optgraph: compiling kernels, which are cached in '{tmp_path}'\n"]
    assert told() == []

    build._announce.cache_clear()
    for kernel in (*tmp_path.glob("kernel-*"), *tmp_path.glob("object-*")):
        kernel.unlink()
    optgraph.compile(MANIFEST)
    assert build._announce.cache_info().currsize == 1 and capsys.readouterr().err == ""

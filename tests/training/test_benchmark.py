"""The benchmark of onnxruntime-training still runs, at a tiny size."""

import shutil

from tests.support import ROOT
from tools.benchmarks import publish
from tools.benchmarks.harness import rows_of


def test_the_benchmark_runs_and_fits_its_table(tmp_path):
    shutil.copy(ROOT / "docs/reference/performance.md", tmp_path / "README.md")
    assert publish.fill_tables(tmp_path, rows_of("ort", is_tiny=True)) == []
    assert len(publish.read_tables(tmp_path)["ort"]) == 3

"""Every benchmark still runs, at a tiny size, and its rows fit the docs' tables."""

import collections
import json
import shutil
import sys

import pytest
import torch

from tests.support import ROOT
from tools.benchmarks import __main__ as command
from tools.benchmarks import charts, headline, publish
from tools.benchmarks.harness import IN_TRAINING_ENVIRONMENT, NAMES, rows_of

PAGE = """Before.

<!-- measured: speed -->
| Case | ms |
|---|--:|
| old | 1 |

<!-- measured: size -->
| Case | MB |
|---|--:|
| kept | 2 |
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
@pytest.mark.parametrize("name", [name for name in NAMES if name not in IN_TRAINING_ENVIRONMENT])
def test_a_benchmark_runs_and_fits_its_tables(name, tmp_path):
    with torch.compiler.set_stance("force_eager"):
        rows = list(rows_of(name, is_tiny=True))
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    assert rows and publish.fill_tables(tmp_path, rows) == []
    tables = publish.read_tables(tmp_path)
    assert all(cells in tables[table] for table, *cells in rows)
    # The charts and the headline read the new rows.
    assert all(speed_up > 0 for speed_up in charts.speed_bars(tables).values())
    assert all(charts.memory_bars(tables))
    assert publish.fill_tables(tmp_path, headline.rows(tables)) == []
    sources = [cells for _, _, *both in headline.ROWS for cells in both]
    assert all(cells.among(tables) for cells in sources if cells.table == name)


def test_only_rows_that_fit_a_table_are_published(tmp_path):
    (page := tmp_path / "README.md").write_text(PAGE)
    rows = [("speed", "a", "3"), ("speed", "b", ""), ("size", "too few"), ("lost", "c", "5")]
    assert publish.fill_tables(tmp_path, rows) == [
        "the table size has 2 columns, and its new rows do not",
        "no page has the table lost",
    ]
    assert page.read_text() == PAGE.replace("| old | 1 |", "| a | 3 |\n| b |  |")


def test_the_headline_spans_the_rows_that_it_covers():
    tables = collections.defaultdict(list)
    tables["loop"] = [
        ["minilm", "Full", "1", "10", "10.00x", "1.10x"],
        ["gpt2", "Full", "1", "2", "2.00x", "1.10x"],
        ["gpt2", "AdamW", "1", "1", "1.00x", "1.00x"],
    ]
    assert [row[-2:] for row in headline.rows(tables)] == [("2.00x to 10.00x", "1.10x")]


def test_a_failed_benchmark_is_named_and_the_others_are_published(tmp_path, monkeypatch):
    def measure_apart(name, is_tiny):
        (tmp_path / f"{name}.json").write_text(json.dumps([["speed", name, "3"]]))
        return name != "calls"

    (page := tmp_path / "README.md").write_text(PAGE)
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(command, "SAVED", tmp_path)
    monkeypatch.setattr(command, "measure_apart", measure_apart)
    monkeypatch.setattr(command, "publish_summaries", list)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--publish", "calls", "step"])
    with pytest.raises(SystemExit, match="the benchmark calls failed"):
        command.main()
    assert page.read_text() == PAGE.replace("| old | 1 |", "| step | 3 |")

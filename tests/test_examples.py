"""The examples, and the code in the README and the docs."""

import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from optgraph.manifest import schema
from tests.needs import require
from tests.support import ROOT, compiled, run_example, run_page
from tools import optimizer_tables

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES.remove(ROOT / "docs/guides/onnxruntime.md")  # run in tests/training
PAGES = [page for page in PAGES if page.name != "hosts.md"]  # run in tests/hosts


@pytest.mark.slow
def test_minilm_learns_and_follows_torch():
    output = run_example("finetune_minilm.py")
    ours, theirs = np.array(re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.M), float).T
    assert len(ours) == 20 and ours[-1] < ours[0] / 10
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    gaps = re.findall(r"differ by (\S+) of", output)
    assert len(gaps) == 2 and all(float(gap) < 1e-3 for gap in gaps)


@pytest.mark.slow
def test_the_gpt_learns_as_it_does_in_torch():
    output = run_example("gpt/train.py")
    ours, theirs = np.array(re.findall(r"^ *\w+ +([\d.]+) +([\d.]+)$", output, re.M), float).T
    assert len(ours) == 7 and ours[-1] < ours[0] - 0.4
    np.testing.assert_allclose(ours, theirs, atol=0.01)


@pytest.mark.slow
def test_some_layers_train_and_the_best_checkpoint_returns():
    heading, *lines = run_example("train_some_layers.py").splitlines()
    trained, everything, held = map(int, re.findall(r"\d+", heading.replace(",", "")))
    assert trained < everything / 6 and held == 12 * trained
    *losses, restored = (float(line.split()[-1]) for line in lines)
    assert restored == min(losses) < losses[0] / 2


@pytest.mark.slow
def test_the_recommender_learns_as_it_does_in_torch():
    output = run_example("recommender.py")
    ours, theirs = np.array(re.findall(r"^ +\d+ +(\S+) +(\S+)$", output, re.M), float).T
    assert len(ours) == 7 and ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_the_graph_trains_in_plain_onnxruntime(tmp_path):
    compiled(ROOT / "examples/linear.yaml").save(tmp_path)
    alone = "assert not {'optgraph', 'tvm'} & sys.modules.keys()"
    output = run_example("onnxruntime_loop.py", tmp_path / "step.onnx", epilogue=alone)
    assert float(output.split()[-1]) < 1e-6


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_each_page_runs(page, tmp_path, monkeypatch):
    if page.name == "cuda.md":
        require("NVRTC")
    monkeypatch.chdir(tmp_path)
    shapes = {"fc.weight": (4, 3), "fc.bias": (4,)}
    if page.name != "README.md":  # which runs in an empty folder
        save_file({n: np.zeros(shape, "f") for n, shape in shapes.items()}, "model.safetensors")
    run_page(page)


def test_the_tables_of_optimizers_are_the_registrys():
    text = optimizer_tables.PAGE.read_text()
    assert optimizer_tables.updated(text) == text, "run tools/optimizer_tables.py"


def test_every_manifest_key_is_documented():
    text = (ROOT / "docs/reference/manifest.md").read_text() + optimizer_tables.PAGE.read_text()
    sections = [value for value in vars(schema).values() if isinstance(value, type)]
    keys = {key for s in sections if issubclass(s, schema.Section) for key in s.known_keys()}
    assert not {key for key in keys if f"`{key}`" not in text}

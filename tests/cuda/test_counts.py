"""Launches, blocks and bytes for the shapes of large models. Needs neither card nor emulator."""

import pytest

from tests.cuda.counting import CountedRun, llama

LLAMA_1B = llama(16, 2048, 8192, 512, "float32")
LLAMA_8B = llama(32, 4096, 14336, 1024, "bfloat16")
PACKED = {"moments": "8bit", "master": "split8"}
# Those of an H100.
MULTIPROCESSORS = 132


def words_sent(launches):
    return sum(launch.words for launch in launches)


def test_a_step_uploads_only_the_numbers_that_have_changed(monkeypatch):
    manifest = {"parameters": LLAMA_8B, "optimizer": "adamw", "precision": PACKED}
    run = CountedRun(monkeypatch, manifest | {"clip": {"norm": 1}})
    assert words_sent(run.step()) < 3 * len(LLAMA_8B)
    kinds = [launch.kernel.rstrip("0123456789") for launch in run.step()]
    assert kinds == ["reduce", "total", "scalars", "sweep"]
    assert words_sent(run.step(lr_factor=0.5)) == 1
    assert sum(x.nbytes for x in run.pinned) < 16 << 10


def test_a_part_costs_what_its_own_tensors_need(monkeypatch):
    run = CountedRun(
        monkeypatch, {"parameters": LLAMA_8B, "optimizer": "adamw", "precision": PACKED}
    )
    run.step_in_parts()
    first, *later = run.step_in_parts().values()
    assert [launch.kernel for launch in first] == ["write_words", "scalars", "sweep0"]
    for launches in later:
        assert [launch.kernel for launch in launches] == ["write_words", "sweep0"]
        assert words_sent(launches) == 1
    assert sum(x.nbytes for x in run.pinned) < 16 << 10


def test_adafactor_takes_few_launches_and_fills_the_card_with_one_matrix(monkeypatch):
    manifest = {"parameters": LLAMA_8B, "optimizer": "adafactor", "precision": PACKED}
    run = CountedRun(monkeypatch, manifest)
    assert len(run.step()) <= 200
    # The stages that read the whole matrix: its sums, the update's norm, and the update.
    blocks = sorted(launch.blocks for launch in run.step_in_parts()["layers.0.q"])
    assert blocks[-3] >= 3 * MULTIPROCESSORS


@pytest.mark.parametrize(("products", "has_library"), [("16bit", True), ("float32", False)])
def test_muon_multiplies_many_matrices_in_a_call(monkeypatch, products, has_library):
    groups = [{"match": ["embedding", "head"], "kind": "adamw"}]
    manifest = {"parameters": LLAMA_1B, "optimizer": "muon", "groups": groups}
    run = CountedRun(monkeypatch, manifest | {"precision": {"products": products}})
    kernels = [launch.kernel for launch in run.step()]
    assert ("bmm" in kernels) == has_library
    assert any(name.startswith("product") for name in kernels) != has_library
    assert len(kernels) <= 300
    assert run.scratch_bytes <= 1.5 * 2**30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "most"),
    # NorMuon's variances take about ten more phases.
    [({"kind": "muon", "ns_coefficients": "polar_express"}, 300), ({"kind": "normuon"}, 350)],
    ids=["polar express", "normuon"],
)
def test_muons_variants_take_few_calls_too(monkeypatch, settings, most):
    groups = [{"match": "layers.*", "ndim": 2, **settings}]
    run = CountedRun(monkeypatch, {"parameters": LLAMA_1B, "optimizer": "adamw", "groups": groups})
    assert len(run.step()) <= most

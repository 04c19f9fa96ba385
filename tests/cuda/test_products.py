"""Muon's 16-bit products, which a GPU leaves to torch or CuPy."""

import functools
import json
import os

import numpy as np
import pytest
import torch

import optgraph.torch
from optgraph import OptgraphError
from optgraph.language.steps import NAMED_TABLES
from optgraph.runtime.arrays import cuda_frameworks
from tests.cuda import frameworks
from tests.support import bound, random_grads, random_params, run_command

pytestmark = pytest.mark.gpu
IS_EMULATED = "EMULATED_CUDA" in os.environ
# The emulator is too slow for the sizes of a real model.
SIDE = 24 if IS_EMULATED else 512
MOST_ERROR = 0.03
# Several of one shape are multiplied as a batch.
SHAPES = [(SIDE, 4 * SIDE), (4 * SIDE, SIDE), (SIDE + 1, SIDE + 1), *[(SIDE, 2 * SIDE)] * 3]


@pytest.fixture(autouse=True)
def torch_on_the_card(monkeypatch):
    if IS_EMULATED:
        frameworks.install_torch(monkeypatch)


def gradient(shape, spectrum, generator):
    """A real gradient has a few large singular values and a long tail."""
    rank = min(shape)
    left, right = (torch.linalg.qr(torch.randn(n, rank, generator=generator)).Q for n in shape)
    places = torch.arange(1.0, rank + 1)
    values = {"flat": places**0, "falling": places**-1.5, "low rank": (places < 3).float()}
    values["rank one"] = (places < 2).float()
    return 1e-3 * (left * values[spectrum]) @ right.T


def first_updates(make, grads, device, dtype=torch.float32):
    params = [torch.zeros(g.shape, dtype=dtype).to(device).requires_grad_() for g in grads]
    for p, g in zip(params, grads, strict=True):
        p.grad = g.to(dtype).to(device)
    make(params).step()
    return [p.detach().cpu().double() for p in params]


def errors(updates, exact):
    return np.array([float((a - b).norm() / b.norm()) for a, b in zip(updates, exact, strict=True)])


def exact_updates(grads):
    """The authors' iteration in float64."""
    for x in grads:
        rows, columns = x.shape
        x = x.double() / x.double().norm()
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        yield -1e-3 * max(1, rows / columns) ** 0.5 * x


@pytest.mark.parametrize("spectrum", ["falling", "low rank"])
def test_the_update_is_closer_to_the_exact_one_than_torchs(spectrum):
    generator = torch.Generator().manual_seed(0)
    grads = [gradient(shape, spectrum, generator) for shape in SHAPES]
    exact = list(exact_updates(grads))
    ours = errors(first_updates(optgraph.torch.Muon, grads, "cuda"), exact)
    theirs = errors(first_updates(torch.optim.Muon, grads, "cpu" if IS_EMULATED else "cuda"), exact)
    assert (ours < theirs).all()


def in_bfloat16(grads, table):
    """The iteration in the arithmetic of torch.optim.Muon, which takes only one triple."""
    for grad in grads:
        rows, columns = grad.shape
        x = (grad.T if rows > columns else grad).bfloat16()
        x = x / x.norm()
        for a, b, c in table:
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        yield -1e-3 * max(1, rows / columns) ** 0.5 * (x.T if rows > columns else x).double()


def normalized(updates):
    """NorMuon's first step from Muon's: unit rows, or columns if wide, and then the same norm."""
    for x in updates:
        y = x / x.norm(dim=int(x.shape[0] >= x.shape[1]), keepdim=True)
        yield y * x.norm() / y.norm()


@pytest.mark.slow_on_cuda
@pytest.mark.parametrize("spectrum", ["falling", "low rank", "rank one"])
@pytest.mark.parametrize("kind", ["Muon", "NorMuon"])
def test_polar_express_is_closer_to_the_exact_update_than_in_torchs_arithmetic(kind, spectrum):
    generator = torch.Generator().manual_seed(0)
    grads = [gradient(shape, spectrum, generator) for shape in SHAPES[:3]]
    make = functools.partial(getattr(optgraph.torch, kind), ns_coefficients="polar_express")
    exact = first_updates(make, grads, "cpu", torch.float64)
    theirs = in_bfloat16(grads, NAMED_TABLES["polar_express"][:5])
    theirs = errors(normalized(theirs) if kind == "NorMuon" else theirs, exact)
    ours = errors(first_updates(make, grads, "cuda"), exact)
    assert (ours > 1e-5).all() and (ours < theirs).all()


@pytest.mark.slow_on_cuda
def test_pieces_are_multiplied_as_tensors_are():
    generator = torch.Generator().manual_seed(0)
    shapes = [(2 * SIDE, SIDE), (SIDE // 2, SIDE), (SIDE // 2, SIDE)]
    pieces = [gradient(shape, "falling", generator) for shape in shapes * 2]

    def split(params):
        return optgraph.torch.Muon([{"params": params, "split_rows": [x for x, _ in shapes]}])

    fused = first_updates(split, [torch.cat(pieces[:3]), torch.cat(pieces[3:])], "cuda")
    found = torch.cat(fused).split([len(piece) for piece in pieces])
    ours = errors(found, exact_updates(pieces))
    assert (ours > 1e-5).all() and (ours < MOST_ERROR).all()


def test_a_gradient_of_rank_one_is_the_worst_case():
    grads = [gradient((64, 256), "rank one", torch.Generator().manual_seed(0))]
    exact = list(exact_updates(grads))
    assert errors(first_updates(optgraph.torch.Muon, grads, "cuda"), exact) < 0.25
    assert errors(first_updates(torch.optim.Muon, grads, "cpu"), exact) > 1


def test_sums_are_float32_whatever_the_program_allows(monkeypatch, request):
    settings, multiply, allowed = torch.backends.cuda.matmul, torch.bmm, set()
    request.addfinalizer(lambda: setattr(settings, "allow_fp16_accumulation", False))
    settings.allow_fp16_accumulation = True

    def watched(left, right, out):
        allowed.add(settings.allow_fp16_accumulation)
        allowed.add(settings.allow_fp16_reduced_precision_reduction)
        multiply(left, right, out=out)

    monkeypatch.setattr(torch, "bmm", watched)
    first_updates(optgraph.torch.Muon, [torch.randn(8, 16)], "cuda")
    assert allowed == {False}
    assert settings.allow_fp16_accumulation and settings.allow_fp16_reduced_precision_reduction


def test_a_flat_spectrum():
    """There the last three iterations' terms nearly cancel. torch's error is 0.5% to 2.5%."""
    generator = torch.Generator().manual_seed(0)
    grads = [gradient(shape, "flat", generator) for shape in [*SHAPES, (128, 160)]]
    ours = errors(first_updates(optgraph.torch.Muon, grads, "cuda"), exact_updates(grads))
    # float32 would be a hundred times as close, so these products were narrow.
    assert (ours > 1e-4).all() and (ours < MOST_ERROR).all()


def test_float32_products_are_there_for_the_asking_and_for_float64():
    generator = torch.Generator().manual_seed(0)
    grads = [gradient(shape, "flat", generator) for shape in SHAPES[:2]]
    exact = list(exact_updates(grads))

    def one_group_of_each(params):
        groups = [{"params": params[:1], "precision": {"products": "float32"}}]
        return optgraph.torch.Muon([*groups, {"params": params[1:]}])

    wide, narrow = errors(first_updates(one_group_of_each, grads, "cuda"), exact)
    assert wide < 2e-5 and 1e-4 < narrow < MOST_ERROR
    doubles = first_updates(optgraph.torch.Muon, grads[:1], "cuda", torch.float64)
    assert errors(doubles, exact[:1]) < 1e-12


def test_a_batch_of_matrices_and_a_tensor_with_no_gradient():
    shapes = {"experts": [3, 8, 20], "idle": [2, 8, 20], "vector": [9]}
    manifest = {"parameters": shapes, "optimizer": {"kind": "muon", "batch_axes": 1, "lr": 1}}
    (program, state), (_, expected) = bound(manifest), bound(manifest, "reference")
    grads, before = random_grads(program, 0), random_params(program)
    del grads["idle"]
    state.to("cuda").step({name: torch.from_numpy(x).cuda() for name, x in grads.items()})
    expected.step(grads)
    found, wanted = (np.asarray(x.params["experts"]) - before["experts"] for x in (state, expected))
    assert np.linalg.norm(found - wanted) < MOST_ERROR * np.linalg.norm(wanted)
    np.testing.assert_array_equal(state.params["idle"], before["idle"])


def test_without_a_library_they_are_refused_by_name(monkeypatch):
    monkeypatch.setattr(cuda_frameworks, "likeliest", lambda: "")
    _, state = bound({"parameters": {"w": [8, 20]}, "optimizer": "muon"})
    with pytest.raises(OptgraphError, match="Muon's 16-bit products through torch or CuPy"):
        state.to("cuda")
    assert state.devices() == ["cpu"]


@pytest.mark.skipif(IS_EMULATED, reason="needs the real CuPy")
def test_cupy_multiplies_for_its_own_arrays():
    cupy = pytest.importorskip("cupy")
    shapes = {"wide{1..3}": [64, 200], "tall": [200, 64]}
    program, expected = bound({"parameters": shapes, "optimizer": {"kind": "muon", "lr": 1}})
    before, grads = random_params(program), random_grads(program, 0)
    with cupy.cuda.Stream(non_blocking=True):
        params = {name: cupy.asarray(x) for name, x in before.items()}
        program.bind(params).step({name: cupy.asarray(x) for name, x in grads.items()})
        after = {name: x.get() for name, x in params.items()}
    expected.step(grads)
    for name, old in before.items():
        found, wanted = after[name] - old, expected.params[name] - old
        assert np.linalg.norm(found - wanted) < MOST_ERROR * np.linalg.norm(wanted)


@pytest.mark.parametrize("is_broken", [False, True])
def test_verify_checks_them_beside_the_exact_ones(tmp_path, monkeypatch, is_broken):
    if is_broken:
        monkeypatch.setattr(torch, "bmm", lambda left, right, out: out)
    manifest = tmp_path / "m.yaml"
    manifest.write_text("parameters: {wide: [6, 20], tall: [20, 6]}\noptimizer: muon")
    check = json.loads(run_command("verify", manifest, "--json", status=int(is_broken)))
    on_card = {x["dtype"]: x for x in check["errors"] if x["backend"] == "cuda"}
    assert on_card["float32"]["error"] < on_card["float32"]["tolerance"]
    assert (1e-4 < on_card["16bit"]["error"] < MOST_ERROR) != is_broken

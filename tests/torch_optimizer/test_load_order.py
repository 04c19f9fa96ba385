"""A load gives the same run in any order, from any package, and without holding the state twice."""

import copy
import itertools
import json
import os
import pickle
import weakref

import pytest
import torch
from torch import nn

from optgraph import OptgraphWarning
from optgraph.torch import AdamW
from tests.support import run_python
from tests.torch_optimizer.test_packed import (
    assert_go_on_alike,
    assert_same,
    made,
    run,
    through_a_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*had more digits")
MASTERS = [True, False, "split16", "split8"]


def untrained(master):
    """With zero biases, which take no rest."""
    model, optimizer = made({"master": master})
    for layer in model:
        nn.init.zeros_(layer.bias)
    return model, optimizer


def in_both_orders(saved, master):
    model, optimizer = run(*made({"master": saved}))
    usual, other = untrained(master), untrained(master)
    usual[0].load_state_dict(model.state_dict())
    for _, target in (usual, other):
        target.load_state_dict(optimizer.state_dict())
    weights = copy.deepcopy(model.state_dict())
    run(model, optimizer)  # The source goes on meanwhile.
    return usual, other, weights


@pytest.mark.parametrize(("saved", "master"), [*itertools.product(MASTERS, repeat=2)])
def test_the_model_may_be_loaded_after_the_optimizer(saved, master):
    usual, other, weights = in_both_orders(saved, master)
    other[0].load_state_dict(weights)
    assert_go_on_alike(usual, other)


def test_both_may_be_copied_between_the_two_loads():
    usual, other, weights = in_both_orders("split16", True)
    other = pickle.loads(pickle.dumps(other))
    other[0].load_state_dict(weights)
    assert_go_on_alike(usual, other)


@pytest.mark.parametrize("read", ["state", "state_dict", "copy"])
def test_the_masters_are_right_before_any_step(read):
    usual, (model, optimizer), weights = in_both_orders("split16", True)
    optimizer.load_state_dict(optimizer.state_dict())  # as accelerate does
    model.load_state_dict(weights)
    readers = {
        "state": lambda: optimizer.state,
        "state_dict": lambda: optimizer.state_dict()["state"],
        "copy": lambda: copy.deepcopy(optimizer).state,
    }
    for found, expected in zip(readers[read]().values(), usual[1].state.values(), strict=True):
        assert found.keys() == expected.keys()
        assert_same(found["master"], expected["master"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_quantized_moments_load(kind, dtype):
    import torchao.optim

    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(64, 128, dtype=dtype))
    theirs = getattr(torchao.optim, kind)([weight], 0.01)
    with torch.compiler.set_stance("force_eager"):
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            theirs.step()
    packed, wide = AdamW([weight], precision={"moments": "8bit"}), AdamW([weight])
    with pytest.warns(OptgraphWarning, match="more digits"):
        packed.load_state_dict(through_a_file(theirs.state_dict()))
    wide.load_state_dict(packed.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        expected = theirs.state[weight][key].dequantize()
        limits = {"rtol": 2**-4 + 2**-7, "atol": 2**-15 * float(expected.abs().max())}
        torch.testing.assert_close(wide.state[weight][key], expected, **limits)
    packed.step()
    assert packed.state[weight]["step"] == 4 and packed.report.lr == pytest.approx(0.01)


def large(kind=AdamW):
    """With 32 MiB of moments."""
    weight = nn.Parameter(torch.ones(4 << 20))
    weight.grad = torch.linspace(-1, 1, len(weight))
    return weight, kind([weight])


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    _, optimizer = large()
    optimizer.step()
    torch.save(optimizer.state_dict(), path := tmp_path_factory.mktemp("large") / "optimizer.pt")
    return path


def test_a_large_file_is_not_copied_until_the_first_step_frees_it(large_file):
    content, (weight, optimizer) = torch.load(large_file), large()
    optimizer.load_state_dict(content)
    loaded = weakref.ref(content["state"][0]["exp_avg"])
    del content
    assert optimizer.state[weight]["exp_avg"] is loaded()
    optimizer.step()
    assert loaded() is None


def test_a_large_dict_that_is_kept_stays_as_it_was(large_file):
    content, pairs = torch.load(large_file), [large(), large()]
    for _, optimizer in pairs:
        optimizer.load_state_dict(content)
    for _, optimizer in pairs:
        optimizer.step()
    assert_same(content["state"], torch.load(large_file)["state"])
    assert_same(pairs[0][0], pairs[1][0])


@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW])
def test_a_large_live_state_is_copied_at_once(kind):
    (weight, source), (twin, target) = large(kind), large()
    source.step()
    target.load_state_dict(source.state_dict())
    expected = source.state[weight]["exp_avg"].clone()
    source.step()
    assert_same(target.state[twin]["exp_avg"], expected)


def test_a_mapped_file_may_be_saved_over(large_file, tmp_path):
    (path := tmp_path / "optimizer.pt").write_bytes(large_file.read_bytes())
    _, optimizer = large()
    optimizer.load_state_dict(torch.load(path, mmap=True))
    torch.save(optimizer.state_dict(), path)
    assert_same(torch.load(path)["state"], torch.load(large_file)["state"])


SMOL_LM = """
    import json, os, resource, sys, torch, transformers, optgraph.torch
    from optgraph.torch.transformers import OptgraphCallback

    way, folder, resumes = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
    load = transformers.AutoModelForCausalLM.from_pretrained
    before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
    model = load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
    precision = {"moments": "8bit", "master": "split8"}
    optimizer = optgraph.torch.AdamW(model.parameters(), precision=precision, in_backward=True)
    tokens = torch.arange(16)
    if way == "loop":
        path = os.path.join(folder, "checkpoint.pt")
        if resumes:
            checkpoint = torch.load(path)
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
            del checkpoint
        for _ in range(2):
            model(tokens[None], labels=tokens[None]).loss.backward()
            optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    else:
        arguments = transformers.TrainingArguments(
            folder, max_steps=2 + 2 * resumes, save_steps=2, max_grad_norm=0, use_cpu=True,
            per_device_train_batch_size=1, report_to=[], disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 4,
            optimizers=(optimizer, None),
        )
        trainer.add_callback(OptgraphCallback(trainer))
        trainer.train(resume_from_checkpoint=resumes)
    assert optimizer.state[model.lm_head.weight]["step"] == 2 + 2 * resumes
    peak = next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith("VmHWM"))
    print(json.dumps((1024 * peak - before) >> 20))
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["loop", "trainer"])
def test_smollm2_resumes_in_the_memory_that_it_trains_in(way, tmp_path):
    # Or glibc keeps the checkpoint's freed weights, which would count as memory in use.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    outputs = (run_python(SMOL_LM, way, tmp_path, x, timeout=900, env=env) for x in (False, True))
    first, resumed = (json.loads(output.splitlines()[-1]) for output in outputs)
    print(f"{way}: {first} MiB at first, and {resumed} MiB resumed")
    assert resumed < 1.15 * first

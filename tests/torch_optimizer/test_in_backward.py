"""Stepping during backward, beside the ordinary step."""

import copy
import gc
import pickle
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from optgraph import OptgraphError, OptgraphWarning
from optgraph.runtime.arrays.torch_abi import tensor_functions
from optgraph.torch import SGD, AdamW, Optimizer, Prodigy
from optgraph.torch.backward import early_step as _early_step
from optgraph.torch.backward.used_gradients import UsedGradient
from optgraph.torch.optimizer import core_of
from tests.torch_optimizer.models import assert_models_equal, loss_of, network, run, tiny_gpt
from tests.torch_optimizer.test_catalogue import CLASSES


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that these small models step in several parts."""
    monkeypatch.setattr(_early_step, "_BUCKET", 20)


def twins(make, build=network):
    models = build(), build()
    return [(model, make(model, in_backward=not n)) for n, model in enumerate(models)]


def adamw(model, **options):
    return AdamW(model.named_parameters(), 0.01, ema_decay=0.9, **options)


def is_used(parameter):
    return isinstance(parameter.grad, UsedGradient)


def assert_pairs_equal(first, second):
    assert_models_equal(first[0], second[0])
    saved = [optimizer.state_dict() for _, optimizer in (first, second)]
    for key in (lambda x: x["state"], lambda x: x["param_groups"][0]["optgraph"]):
        torch.testing.assert_close(*map(key, saved), rtol=0, atol=0)
    assert first[1].report == second[1].report


@pytest.mark.parametrize("kind", [kind for kind in CLASSES if kind != "prodigy"])
def test_every_class_has_its_ordinary_bits_with_shared_and_unused_weights(kind):
    def build():
        (model := network()).unused = nn.Parameter(torch.ones(3, 2))
        return model.to(memory_format=torch.channels_last)

    pairs = twins(lambda x, **more: CLASSES[kind](x.parameters(), ema_decay=0.9, **more), build)
    for model, optimizer in pairs:
        run(model, optimizer, range(4), torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    assert_pairs_equal(*pairs)
    assert not torch.equal(pairs[0][0][0].weight, network()[0].weight)


def test_each_gradient_is_used_and_freed_before_the_earlier_layers_have_theirs():
    (model, optimizer), seen = twins(adamw)[0], []
    before = model[4].weight.detach().clone()
    model[4].weight.register_hook(lambda grad: seen.append(weakref.ref(grad)))
    model[0].weight.register_hook(
        lambda _: seen.append((is_used(model[4].weight), torch.equal(model[4].weight, before)))
    )
    loss_of(model, 0).backward()
    assert seen[0]() is None and seen[1] == (True, False)
    assert all(map(is_used, model.parameters())) and optimizer.report is None
    optimizer.step()
    assert optimizer.report.applied and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("clip", [{"value": 0.01}, {"norm": 0.05, "scope": "tensor"}])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_packed_transformer_with_checkpoints_and_micro_batches(clip, reentrant):
    manifest = {
        "optimizer": {"kind": "adamw", "lr": 0.01},
        "groups": [{"match": "*.c_attn.weight", "kind": "muon"}],
        "schedule": {"kind": "cosine", "total_steps": 9},
        "clip": clip,
        "skip_nonfinite": "tensor",
        "ema": {},
        "precision": {"moments": "8bit", "master": "split8"},
    }

    def build():
        (model := tiny_gpt()).resize_token_embeddings(300, mean_resizing=False)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model.bfloat16()

    pairs = twins(lambda x, **more: Optimizer(x, manifest, **more), build)
    for model, optimizer in pairs:
        torch.manual_seed(0)
        for micro_batches in (1, 3, 2):
            *firsts, last = torch.randint(300, (micro_batches, 2, 8))
            with optimizer.accumulating():
                for x in firsts:
                    model(x, labels=x).loss.backward()
            model(last, labels=last).loss.backward()
            optimizer.step()
            model.zero_grad()
    assert_pairs_equal(*pairs)


def test_a_closure_a_frozen_layer_and_a_strided_parameter():
    def build():
        (model := network())[0].requires_grad_(False)
        model[4].bias = nn.Parameter(torch.ones(32)[::2])
        return model

    pairs = twins(adamw, build)
    for model, optimizer in pairs:
        for step in range(4):
            model[0].requires_grad_(step > 0)
            model.zero_grad()
            optimizer.step(lambda: loss_of(model, step).backward())  # noqa: B023
    assert_pairs_equal(*pairs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_second_backward_is_an_error_even_for_other_tensors(reentrant):
    pairs = twins(adamw, lambda: nn.Sequential(network()[4], network()[4]))
    x = torch.ones(16, requires_grad=True)
    for model, _ in pairs:
        checkpoint(model[0], x, use_reentrant=reentrant).sum().backward()
    for layer in pairs[0][0]:
        with pytest.raises(OptgraphError, match=r"second backward.*accumulating\(\)"):
            layer(x).sum().backward()
    for _, optimizer in pairs:
        optimizer.step()
    assert_pairs_equal(*pairs)


def test_a_shared_weight_in_reentrant_checkpoints_is_refused():
    (layer, _optimizer), x = (
        twins(adamw, lambda: nn.Linear(2, 2))[0],
        torch.ones(2, requires_grad=True),
    )
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(OptgraphError, match="second gradient.*use_reentrant=False"):
        x.sum().backward()


def test_autograd_grad_and_a_backward_that_keeps_its_graph_step_nothing():
    model, optimizer = twins(adamw)[0]
    torch.autograd.grad(loss_of(model, 0), list(model.parameters()))
    with pytest.raises(OptgraphError, match="create_graph"), pytest.warns(UserWarning):
        loss_of(model, 0).backward(create_graph=True)
    assert all(map(torch.equal, model.parameters(), network().parameters()))
    optimizer.state_dict()


def failing_backward(model, parameter):
    with parameter.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        loss_of(model, 9).backward()


@pytest.mark.parametrize("way_out", ["step", "load"])
def test_a_backward_that_fails_half_way(way_out):
    (model, optimizer), twin = pairs = twins(adamw)
    for pair in pairs:
        run(*pair, range(2))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with pytest.warns(OptgraphWarning, match=r"after '4.weight', .* have stepped; call step\(\)"):
        failing_backward(model, model[0].weight)
    for refused in (
        optimizer.state_dict,
        optimizer.ema.get_params,
        lambda: pickle.dumps(optimizer),
        lambda: torch.autograd.backward(model[0].weight.sum()),
    ):
        with pytest.raises(OptgraphError, match="'4.weight'.* have stepped"):
            refused()
    if way_out == "step":
        twin[1].zero_grad()
        failing_backward(twin[0], twin[0][0].weight)
        optimizer.step()
        twin[1].step()
    else:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    for pair in pairs:
        run(*pair, range(2, 4))
    assert_pairs_equal(*pairs)


def test_a_backward_that_fails_before_anything_has_stepped_can_be_forgotten(monkeypatch):
    monkeypatch.setattr(_early_step, "_BUCKET", 10**6)
    pairs = twins(adamw)
    for model, optimizer in pairs:
        failing_backward(model, model[0].weight)
        assert model[4].weight.grad is not None
        run(model, optimizer, range(2))
    assert_pairs_equal(*pairs)


def test_a_gradient_that_is_not_finite_ruins_its_tensor_unless_that_is_skipped():
    for skip in (None, "tensor"):
        model, optimizer = twins(lambda x, **more: adamw(x, skip_nonfinite=skip, **more))[0]  # noqa: B023
        model[0].weight.register_hook(lambda grad: grad * torch.inf)
        run(model, optimizer, [0])
        assert torch.equal(model[0].weight, network()[0].weight) == bool(skip)
        assert model[0].weight.isnan().any() != bool(skip)
        assert model[4].weight.isfinite().all() and not model[4].weight.equal(network()[4].weight)


@pytest.mark.parametrize("way", ["deleted", "turned off", "replaced"])
def test_the_hooks_go_with_the_optimizer(way):
    model, optimizer = twins(adamw)[0]
    run(model, optimizer, [0])
    gc.disable()
    try:
        if way == "deleted":
            del optimizer
        elif way == "turned off":
            optimizer.in_backward = False
        else:
            newer = adamw(model, in_backward=True)
            run(model, newer, range(2))
            assert [int(x.state[model[0].weight]["step"]) for x in (optimizer, newer)] == [1, 2]
            del newer
    finally:
        gc.enable()
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())


def test_a_copy_steps_its_own_model_in_backward():
    run(*(pair := twins(adamw)[0]), [0])
    for other in (copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))):
        loss_of(other[0], 1).backward()
        assert is_used(other[0][0].weight) and not other[0][0].weight.equal(pair[0][0].weight)


def test_what_needs_all_gradients_is_refused():
    model = network()
    for make, message in [
        (lambda: adamw(model, max_grad_norm=1, in_backward=True), "global norm.*adagc"),
        (lambda: adamw(model, skip_nonfinite=True, in_backward=True), "'tensor'"),
        (lambda: Prodigy(model.parameters(), in_backward=True), "prodigy.*Adafactor"),
        (lambda: AdamW([{"params": model.parameters(), "in_backward": True}]), "optimizer itself"),
    ]:
        with pytest.raises(OptgraphError, match=message):
            make()
    optimizer, scaler = adamw(model, in_backward=True), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, 0)).backward()
    with pytest.raises(OptgraphError, match="GradScaler.*bfloat16"):
        scaler.step(optimizer)


@pytest.mark.parametrize("setting", ["lr", "ema decay"])
def test_a_setting_that_changes_after_backward_is_refused_until_it_is_set_back(setting):
    (model, optimizer), twin = pairs = twins(adamw)

    def set_to(factor):
        if setting == "lr":
            optimizer.param_groups[0]["lr"] = 0.01 * factor
        else:
            optimizer.ema.decay = 0.9 * factor

    loss_of(model, 0).backward()
    set_to(0.5)
    with pytest.raises(OptgraphError, match="set it back"):
        optimizer.step()
    set_to(1)
    optimizer.step()
    run(*twin, [0])
    assert_pairs_equal(*pairs)


def test_state_that_moves_during_backward_is_not_written_where_it_was():
    model, optimizer = twins(adamw)[0]
    moment = optimizer.state[model[0].weight]["exp_avg"]
    model[0].weight.register_hook(lambda _: setattr(moment, "data", moment.clone()))
    with pytest.raises(OptgraphError, match="'0.weight' or their state moved"), pytest.warns():
        loss_of(model, 0).backward()
    optimizer.step()
    assert moment.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, optimizer: optimizer.zero_grad(), "has stepped already"),
        (lambda model, optimizer: model.zero_grad(), "'0.weight'.* were set or cleared"),
        (lambda model, optimizer: setattr(model[4].bias, "grad", torch.ones(16)), "of '4.bias' w"),
    ],
)
def test_a_used_gradient_cannot_be_cleared_or_replaced(change, message):
    (model, optimizer), twin = pairs = twins(adamw)
    loss_of(model, 0).backward()
    with pytest.raises(OptgraphError, match=message):
        change(model, optimizer)
        optimizer.step()
    optimizer.step()
    run(*twin, [0])
    assert_pairs_equal(*pairs)


def test_a_compiled_function_may_call_backward():
    pairs = twins(adamw)
    for model, optimizer in pairs:
        torch.compile(run, backend="eager")(model, optimizer, range(2))
    assert_pairs_equal(*pairs)


def test_the_hooks_survive_a_swap_of_tensors_and_turning_them_on_again():
    model, optimizer = twins(adamw)[0]
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(model[0].weight.detach().clone()))
    with optimizer.accumulating():
        optimizer.in_backward = True
        loss_of(model, 0).backward()
    assert model[0].weight.grad.any()
    loss_of(model, 1).backward()
    assert is_used(model[0].weight)


def test_a_clip_after_backward_names_the_clips_that_work():
    weight = nn.Parameter(torch.zeros(4))
    optimizer = SGD([weight], lr=1, in_backward=True)
    (50 * weight).sum().backward()
    with pytest.raises(OptgraphError, match="adagc.*scope.*value.*StableAdamW"):
        nn.utils.clip_grad_norm_([weight], 1)
    optimizer.step()


def test_every_use_of_a_used_gradient_is_an_error_that_changes_nothing():
    (model, optimizer), twin = pairs = twins(adamw)
    loss_of(model, 0).backward()
    grad, scaler = model[0].weight.grad, torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    for use in (
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True),
        lambda: nn.utils.clip_grad_value_(model.parameters(), 1),
        lambda: scaler.unscale_(optimizer),
        lambda: model.zero_grad(set_to_none=False),
        lambda: torch.optim.SGD(model.parameters(), 1).step(),
        lambda: torch.cat([torch.ones(grad.shape), grad]),
        lambda: torch.zeros(grad.shape).copy_(grad),
        lambda: torch.mul(torch.ones(grad.shape), 2, out=grad),
        lambda: grad.data.add_(1),
        lambda: grad + 1,
        lambda: grad[0],
        lambda: np.asarray(grad),
        lambda: copy.deepcopy(grad),
        lambda: pickle.dumps(grad),
        grad.norm,
        grad.tolist,
        grad.data_ptr,
    ):
        with pytest.raises(OptgraphError, match="has stepped already and its gradient is freed"):
            use()
    assert grad.shape == model[0].weight.shape and "'0.weight'" in repr(grad)
    optimizer.step()
    run(*twin, [0])
    assert_pairs_equal(*pairs)


def test_a_later_hook_learns_that_the_gradient_is_used():
    model, _optimizer = twins(adamw)[0]
    model[0].weight.register_post_accumulate_grad_hook(lambda p: nn.utils.clip_grad_value_(p, 1))
    with pytest.raises(OptgraphError, match="register_hook"), pytest.warns(OptgraphWarning):
        loss_of(model, 0).backward()


class Product(torch.autograd.Function):
    """It keeps its second factor where autograd does not look."""

    @staticmethod
    def forward(context, a, hidden):
        context.w = hidden[0]
        return a @ hidden[0]

    @staticmethod
    def backward(context, grad):
        return grad @ context.w.T, None


def factors(size=8):
    torch.manual_seed(0)
    return nn.ParameterList([torch.randn(4, size), torch.randn(size, size) / size**0.5])


@pytest.mark.parametrize(
    "product",
    [
        lambda a, w: a @ w.data,
        lambda a, w: a @ w.detach(),
        lambda a, w: a @ w.data.T,
        lambda a, w: Product.apply(a, [w.detach()]),
        lambda a, w: checkpoint(torch.matmul, a, w.detach(), use_reentrant=False),
        lambda a, w: checkpoint(torch.matmul, a, w.detach(), use_reentrant=True),
    ],
)
def test_a_weight_that_backward_still_needs_waits_for_the_step(product):
    pairs = twins(adamw, lambda: factors(1024))
    for model, optimizer in pairs:
        for _ in range(2):
            optimizer.zero_grad()
            a, w = model
            (product(a, w).tanh() @ w).square().sum().backward()
            assert is_used(a) == optimizer.in_backward and not is_used(w)
            optimizer.step()
    assert_pairs_equal(*pairs)


def without_history(a, w):
    with torch.no_grad():
        doubled = 2 * w
    return a @ doubled


@pytest.mark.parametrize(
    "product",
    [
        lambda a, w: checkpoint(lambda x: x @ w.detach(), a, use_reentrant=False),
        lambda a, w: checkpoint(lambda x: x @ w.data, a, use_reentrant=True),
        lambda a, w: checkpoint(lambda x: without_history(x, w), a, use_reentrant=False),
        lambda a, w: Product.apply(a, [w]),
    ],
)
def test_a_use_that_shows_only_after_the_weight_has_stepped_is_an_error(product):
    (a, w), optimizer = twins(adamw, factors)[0]
    with pytest.raises(OptgraphError, match="detach it outside"), pytest.warns(OptgraphWarning):
        (product(a, w).tanh() @ w).square().sum().backward()
    optimizer.step()
    assert type(w) is nn.Parameter and torch.equal(a, factors()[0])


def test_a_pretrained_model_has_no_weight_that_must_wait(tmp_path):
    (saved := tiny_gpt()).save_pretrained(tmp_path)
    model, x = type(saved).from_pretrained(tmp_path), torch.ones(1, 8, dtype=torch.int64)
    optimizer = adamw(model, in_backward=True)
    for _ in range(2):
        model(x, labels=x).loss.backward()
        assert all(map(is_used, model.parameters()))
        optimizer.step()


def test_an_offloaded_gradient_is_read_only_after_its_copy_has_ended(monkeypatch):
    """As FSDP2 calls the hook before torch 2.13, with a stand-in for the GPU's stream."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(layer := nn.Linear(8, 8, bias=False), mesh=init_device_mesh("cpu", (1,)))
        optimizer = SGD(layer.parameters(), lr=1, in_backward=True)
        expected = layer.weight.full_tensor().detach() - 1
        layer.weight.grad = torch.full_like(layer.weight, torch.nan)
        arriving = layer.weight.grad.to_local()
        stream = SimpleNamespace(synchronize=lambda: arriving.fill_(1))
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
        monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)
        for hook in layer.weight._post_accumulate_grad_hooks.values():
            hook(layer.weight)
        assert torch.equal(layer.weight.full_tensor(), expected)
        optimizer.step()
    finally:
        dist.destroy_process_group()


def after_two_steps():
    """A model whose next backward goes through the native hook, and its ordinary twin."""
    pairs = twins(adamw)
    for model, optimizer in pairs:
        run(model, optimizer, range(2))
    return pairs


@pytest.mark.skipif(not tensor_functions(), reason="this torch cannot be read from C")
def test_only_the_first_gradient_and_bucket_of_a_backward_need_python(monkeypatch):
    (model, optimizer), _ = after_two_steps()
    step, calls = _early_step._StepInProgress, []
    for real in (step.take, step.step_bucket):

        def counted(*arguments, real=real):
            calls.append(real.__name__)
            real(*arguments)

        monkeypatch.setattr(step, real.__name__, counted)
    loss_of(model, 2).backward()
    assert calls == ["take", "step_bucket"] and all(map(is_used, model.parameters()))
    optimizer.step()


def test_the_native_hook_keeps_backward_from_a_weight_that_it_has_stepped():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    optimizer = adamw(model, in_backward=True)
    for _ in range(2):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
    hidden = checkpoint(
        lambda x: model[0](x) @ model[1].weight.data, torch.ones(8), use_reentrant=False
    )
    with pytest.raises(OptgraphError, match="detach it outside"), pytest.warns(OptgraphWarning):
        model[1:](hidden).sum().backward()
    optimizer.step()
    assert type(model[1].weight) is nn.Parameter


def test_the_native_hook_leaves_a_weight_with_a_new_alias_to_the_step():
    pairs = after_two_steps()
    for model, optimizer in pairs:
        alias = model[0].weight.detach()
        before = alias.clone()
        optimizer.zero_grad()
        loss_of(model, 2).backward()
        assert torch.equal(alias, before)
        optimizer.step()
    assert_pairs_equal(*pairs)


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_the_native_hook_takes_a_gradient_of_another_layout():
    pairs = after_two_steps()
    for model, optimizer in pairs:
        optimizer.zero_grad()
        model[4].weight.grad = torch.ones(16, 16).T
        loss_of(model, 2).backward()
        optimizer.step()
        run(model, optimizer, range(3, 5))
    assert_pairs_equal(*pairs)


def test_the_native_hook_serves_only_the_backward_that_armed_it():
    (model, optimizer), _ = after_two_steps()
    model[4](torch.ones(16)).sum().backward()
    with pytest.raises(OptgraphError, match="second backward"):
        model[0].weight.sum().backward()
    optimizer.step()


def test_the_native_hook_notices_state_that_moves():
    (model, optimizer), _ = after_two_steps()
    moment = optimizer.state[model[0].weight]["exp_avg"]
    old, before = moment.data, moment.clone()
    model[0].weight.register_hook(lambda _: setattr(moment, "data", moment.clone()))
    with pytest.raises(OptgraphError, match="or their state moved"), pytest.warns():
        loss_of(model, 2).backward()
    optimizer.step()
    assert torch.equal(old, before) and not torch.equal(moment, before)


def test_a_weight_that_waits_does_not_arm_the_native_hook_for_a_second_backward():
    (model, optimizer), _ = after_two_steps()
    early, waiting = model[0].weight, model[4].weight
    before, _alias = early.detach().clone(), waiting.detach()
    waiting.sum().backward()
    with pytest.raises(OptgraphError, match="second backward"):
        (early.sum() + waiting.sum()).backward()
    optimizer.step()
    assert type(early) is nn.Parameter and torch.equal(early, before)


def test_the_native_hook_leaves_the_bucket_alone_while_another_thread_has_the_lock():
    """A GPU's hooks run on such a thread, which empties the bucket after it has stepped it."""
    (model, optimizer), _ = after_two_steps()
    has_lock, was_taken = threading.Event(), []

    def hold_lock():
        with core_of(optimizer).lock:
            has_lock.set()
            time.sleep(0.1)
            was_taken.append(is_used(model[0].weight))

    def start_holder(_):
        holder.start()
        has_lock.wait()

    holder = threading.Thread(target=hold_lock)
    model[0].weight.register_hook(start_holder)
    loss_of(model, 2).backward()
    holder.join()
    assert was_taken == [False] and is_used(model[0].weight)
    optimizer.step()

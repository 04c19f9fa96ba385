"""What people change between steps, with torch's own optimizers for the answer."""

import copy
import functools
import gc
import inspect
import io
import weakref

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from lightning import Fabric
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler

import optgraph.torch
from optgraph import OptgraphError, OptgraphWarning
from optgraph.api import hosting
from optgraph.runtime.arrays import locator
from optgraph.runtime.backends import cpu
from optgraph.torch import SGD, AdamW, Optimizer
from tests.support import ROOT, assert_close, compiled
from tests.torch_optimizer.models import assert_models_close, network, run
from tests.warm import run_with_torch

LIBRARIES = (optgraph.torch, torch.optim)


def weight(*shape):
    return nn.Parameter(torch.linspace(-1, 1, int(np.prod(shape))).reshape(shape).clone())


def step(optimizer, seed=0):
    torch.manual_seed(seed)
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.grad = torch.randn(p.shape).to(p.dtype)
    optimizer.step()


def assert_follows_torch(scenario):
    """`scenario(library)` trains, and returns the tensors to compare."""
    for ours, theirs in zip(*map(scenario, LIBRARIES), strict=True):
        assert_close(ours.detach(), theirs.detach())


@pytest.fixture
def work(monkeypatch):
    """Counts the graphs that are compiled and the tables that are made."""
    counts = {"build_sample_graph": 0, "Tables": 0}

    def count(module, name):
        real = getattr(module, name)

        def counted(*arguments):
            counts[name] += 1
            return real(*arguments)

        monkeypatch.setattr(module, name, counted)

    count(hosting, "build_sample_graph")
    count(cpu, "Tables")
    monkeypatch.setattr(hosting, "_steps", {})
    return counts


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD"])
def test_the_signatures_have_all_of_torchs_arguments(kind):
    ours, theirs = (inspect.signature(getattr(x, kind)).parameters.values() for x in LIBRARIES)
    described = [[(x.name, x.kind, x.default) for x in each] for each in (ours, theirs)]
    assert described[0][:-10] == described[1]


def test_the_report_has_the_rate_that_was_used():
    optimizer = AdamW([{"params": []}, {"params": [weight(2)]}], lr=5e-5)
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    for expected in (5e-5, 2.5e-5):
        step(optimizer)
        assert optimizer.report.lr == expected
        scheduler.step()
    manifest = {"optimizer": "adamw", "groups": [{"match": "*", "lr": 0.25}]}
    step(optimizer := Optimizer(nn.Linear(2, 2), manifest))
    assert optimizer.report.lr == 0.25


@pytest.mark.parametrize("holder", [np.array, lambda x: np.array([x]), torch.tensor])
def test_a_rate_that_is_changed_in_place_is_followed(holder):
    p, rate = nn.Parameter(torch.zeros(1)), holder(1.0)
    optimizer = SGD([p], lr=rate)
    for _ in range(3):
        p.grad = torch.ones(1)
        optimizer.step()
        rate /= 2
    assert p.item() == -1.75


def test_settings_are_stored_as_plain_values():
    class Betas(list):
        """As a configuration library gives them."""

    groups = [{"params": [weight(2)], "lr": np.float32(0.5), "amsgrad": np.True_}]
    options = {"max_grad_norm": np.float32(1), "ema_decay": torch.tensor(0.5)}
    optimizer = AdamW(groups, "1e-3", Betas([np.float64(0.5), 0.75]), np.float64(0), **options)
    optimizer.ema.decay = np.float32(0.25)
    step(optimizer)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    (group,) = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["param_groups"]
    assert (group["lr"], group["betas"], group["optgraph"]["ema_decay"]) == (0.5, (0.5, 0.75), 0.25)
    assert optimizer.defaults["lr"] == 1e-3


def test_a_bad_number_is_named_and_the_next_good_one_is_used():
    optimizer = SGD([p := weight(1)], lr=1.0)
    for key, bad in [("lr", np.ones(2)), ("lr", float("nan")), ("weight_decay", None)]:
        good, optimizer.param_groups[0][key] = optimizer.param_groups[0][key], bad
        with pytest.raises(OptgraphError, match=key):
            step(optimizer)
        optimizer.param_groups[0][key] = good
    optimizer.step()
    assert p.item() == (-1 - p.grad).item()


def test_an_infinite_limit_clips_no_norm():
    p = nn.Parameter(torch.zeros(4))
    p.grad = torch.full([4], 3e38)
    (optimizer := SGD([p], lr=1.0, max_grad_norm=np.inf)).step()
    assert torch.equal(p, -p.grad) and optimizer.report.grad_norm == pytest.approx(6e38)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "ema_decay": 0.5}])
def test_a_step_that_the_scaler_rejects_is_skipped_whatever_hides_the_overflow(options):
    optimizer, scaler = AdamW([p := weight(3)], **options), torch.amp.GradScaler("cpu")
    scaler.scale((p * torch.tensor([1, np.inf, 1])).sum()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(p, 1.0)
    scaler.step(optimizer)
    assert torch.equal(p, weight(3)) and not optimizer.report.applied
    assert optimizer.state[p]["step"] == 0


@pytest.mark.parametrize("poisoned", [0, 116, 135])
def test_any_scale_of_the_scaler_is_followed(poisoned):
    def scenario(library):
        optimizer = library.AdamW([p := weight(4)], 0.01)
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=1), []
        for number in range(150):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = (p * torch.tensor([1, -1, 0.5, 0.25])).sum()
            scaler.scale(loss * (np.nan if number < poisoned else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert min(scales) < 1e-30 if poisoned else max(scales) > 1e30
        return [p]

    assert_follows_torch(scenario)


def test_the_scaler_serves_float16_weights():
    p, scaler = nn.Parameter(torch.zeros(2).half()), torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(p.sum()).backward()
    scaler.step(SGD([p], lr=0.5))
    assert p.tolist() == [-0.5, -0.5]


@pytest.mark.slow
def test_workers_count_in_shared_state():
    code = """
        import os, torch, optgraph.torch
        torch.set_num_threads(1)

        def trained(library, first_steps, own_counter):
            shared, private = (torch.ones(3, requires_grad=True) for _ in range(2))
            optimizer = library.Adam([shared, private], 0.1)
            shared.grad, private.grad = torch.ones(3), torch.ones(3)
            for _ in range(first_steps):
                optimizer.step()
            state = optimizer.state[shared]
            if not first_steps:
                state.update(exp_avg=torch.zeros(3), exp_avg_sq=torch.zeros(3))
            if own_counter or not state.get("step", 0):
                state["step"] = torch.tensor([float(first_steps)])
            for tensor in (shared, *state.values()):
                tensor.share_memory_()
            for worker in range(2):
                if (child := os.fork()) == 0:
                    shared.grad *= 2 + worker
                    optimizer.step(), optimizer.step()
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0
            assert state["step"] == first_steps + 4
            optimizer.step()
            assert optimizer.state[private]["step"] == first_steps + 1
            return torch.cat([shared, private])

        for case in [(0, True), (1, False), (1, True)]:
            torch.testing.assert_close(trained(optgraph.torch, *case), trained(torch.optim, *case))

        (p := torch.zeros(1, requires_grad=True)).grad = torch.ones(1)
        optimizer = optgraph.torch.SGD([p], 1.0, ema_decay=0.5)
        for tensor in (p, *optimizer.state[p].values()):
            tensor.share_memory_()
        for worker in range(2):
            if (child := os.fork()) == 0:
                optimizer.step()
                os._exit(0)
            os.waitpid(child, 0)
        assert (p.item(), optimizer.ema.get_params()["0"].item()) == (-2, -1.5)
    """
    run_with_torch(code)


@pytest.mark.parametrize("looked_at", [False, True])
@pytest.mark.parametrize("from_manifest", [False, True])
def test_a_table_is_resized_before_the_first_step(looked_at, from_manifest):
    def scenario(library):
        torch.manual_seed(0)
        table = nn.Embedding(20, 3)
        is_manifest = from_manifest and library is optgraph.torch
        optimizer = (
            Optimizer(table, {"optimizer": "adamw", "ema": {}})
            if is_manifest
            else library.AdamW(table.parameters())
        )
        if looked_at:
            optimizer.state_dict()
        table.weight.data = torch.cat([table.weight.data, torch.ones(4, 3)])
        step(optimizer)
        return [table.weight]

    assert_follows_torch(scenario)


def test_a_trained_parameter_is_resized_with_its_state(work):
    optimizer = AdamW([p := weight(4, 2)], ema_decay=0.5)
    step(optimizer)
    p.data = p.data[:3].clone()
    with pytest.raises(OptgraphError, match=r"exp_avg of '0' has the shape \[4, 2\].*resized"):
        step(optimizer)
    for key in ("exp_avg", "exp_avg_sq"):
        optimizer.state[p][key] = optimizer.state[p][key][:3]
    with pytest.warns(OptgraphWarning, match="average restarts"):
        optimizer.step()
    assert optimizer.state[p]["step"] == 2 and work["build_sample_graph"] == 1


@pytest.mark.parametrize(
    "views",
    [
        lambda x: [x[:, :2]],
        lambda x: [x[:, :2], x[:, 2:]],
        lambda x: [x[::2].T, x[1::2, 3]],
        lambda x: [x[:3], x[3:]],
        lambda x: [x[:0], x[1]._neg_view()],
    ],
)
def test_parameters_that_are_views_train(views):
    def scenario(library):
        whole = weight(6, 6).detach()
        optimizer = library.AdamW(map(nn.Parameter, views(whole)), 0.1)
        for seed in range(3):
            step(optimizer, seed)
            whole *= 2
        return [whole]

    assert_follows_torch(scenario)


def test_a_subclass_of_parameter_keeps_its_tables(work):
    class Tagged(nn.Parameter):
        pass

    def scenario(library):
        optimizer = library.AdamW([p := Tagged(torch.ones(3))])
        for seed in range(3):
            step(optimizer, seed)
        return [p]

    assert_follows_torch(scenario)
    assert work["Tables"] == 1


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x[:, ::2]])
@pytest.mark.parametrize("steps", [0, 1])
def test_parameters_that_share_elements_are_refused(view, steps):
    a = weight(4, 4)
    b = nn.Parameter(view(a.data).clone())
    optimizer = AdamW([("a", a), ("b", b)])
    for _ in range(steps):
        step(optimizer)
    b.data, before = view(a.data), a.detach().clone()
    with pytest.raises(OptgraphError, match="'[ab]' and '[ab]' are two tensors .* one Parameter"):
        step(optimizer)
    assert torch.equal(a, before)


def test_state_is_offloaded_between_steps(work):
    def scenario(library):
        optimizer, spacers = library.AdamW([p := weight(50, 3)]), []
        for seed in range(3):
            step(optimizer, seed)
            moment = optimizer.state[p]["exp_avg"]
            kept = moment.clone()
            moment.untyped_storage().resize_(0)
            assert optimizer.state_dict()["state"][0]["exp_avg"] is moment
            spacers.append(kept.clone())
            moment.untyped_storage().resize_(kept.nbytes)
            moment.copy_(kept)
        return [p, moment]

    assert_follows_torch(scenario)
    assert work["Tables"] == 1


@pytest.mark.parametrize("victim", ["parameter", "moment", "bound"])
def test_a_storage_that_returns_smaller_at_its_old_address_is_refused(victim):
    # So large that the allocator maps it afresh, and finds the same gap again.
    p = torch.ones(9 << 20, requires_grad=True)
    p.grad = torch.ones_like(p)
    optimizer = SGD([p], momentum=0.5)
    tensor = optimizer.state[p]["momentum_buffer"] if victim == "moment" else p
    storage, take = tensor.untyped_storage(), optimizer.step
    for _ in range(10):
        storage.resize_(0).resize_(tensor.nbytes)
        if victim == "bound":
            program = compiled({"parameters": {"p": p.shape}, "optimizer": "sgd"})
            take = functools.partial(program.bind({"p": p}).step, {"p": p.grad})
        take()
        address = storage.data_ptr()
        if storage.resize_(0).resize_(tensor.nbytes - 64).data_ptr() == address:
            break
    assert storage.data_ptr() == address
    with pytest.raises(OptgraphError, match="no memory of its own"):
        take()


def test_new_addresses_need_no_new_tables(work):
    def scenario(library):
        optimizer = library.AdamW(parameters := [weight(n) for n in range(1, 20)])
        for seed in range(4):
            step(optimizer, seed)
            for p in parameters:
                p.data = p.data.clone()
                optimizer.state[p]["exp_avg"] = optimizer.state[p]["exp_avg"].clone()
        return parameters

    assert_follows_torch(scenario)
    assert work == {"build_sample_graph": 1, "Tables": 1}


def test_a_gradient_in_the_new_memory_of_a_parameter_is_read_before_the_step():
    a, b = weight(3), weight(3)
    step(optimizer := SGD([a, b], lr=1.0))
    a.data, b.data = torch.ones(3), torch.ones(3)
    a.grad, b.grad = torch.ones(3), a.data
    optimizer.step()
    assert not a.any() and not b.any()


def test_new_groups_need_no_compile(work):
    def scenario(library):
        optimizer = library.AdamW([{"params": []}])
        optimizer.step()
        for number in range(80):
            optimizer.add_param_group({"params": weight(number + 1), "lr": 0.001 * number})
            if number % 8 == 7:
                step(optimizer, number)
        del optimizer.param_groups[:3]
        step(optimizer)
        return [p for group in optimizer.param_groups for p in group["params"]]

    assert_follows_torch(scenario)
    assert work["build_sample_graph"] == 1


def test_nothing_is_held_of_what_the_model_has_let_go():
    optimizer = AdamW([stays := weight(3), leaves := weight(3)], ema_decay=0.5)
    step(optimizer)
    memory = weakref.ref(stays.untyped_storage())
    stays.data = stays.data.clone()
    assert memory() is None
    moment = weakref.ref(optimizer.state[leaves]["exp_avg"])
    optimizer.param_groups[0]["params"][1] = weight(5)
    assert set(optimizer.state_dict()["state"]) == {0, 1} and len(optimizer.state) == 2
    del leaves
    gc.collect()
    assert moment() is None


def test_a_parameter_that_returns_goes_on_where_it_was():
    def scenario(library):
        optimizer = library.AdamW([a := weight(3), b := weight(3)], 0.1)
        for seed, members in enumerate([[a, b], [a], [b], [b, a]]):
            optimizer.param_groups[0]["params"] = members
            step(optimizer, seed)
        return a, b

    assert_follows_torch(scenario)


@pytest.mark.parametrize("from_manifest", [False, True])
def test_state_is_made_once_parameters_leave_the_meta_device(from_manifest):
    with torch.device("meta"):
        model = nn.Linear(3, 2)
    ours = Optimizer(model, {"optimizer": "adamw"}) if from_manifest else AdamW(model.parameters())
    ours.load_state_dict(ours.state_dict())
    assert not ours.state
    model.load_state_dict(copy.deepcopy((expected := nn.Linear(3, 2)).state_dict()), assign=True)
    if not from_manifest:
        ours.param_groups[0]["params"] = list(model.parameters())
    for m, optimizer in ((model, ours), (expected, torch.optim.AdamW(expected.parameters()))):
        m(torch.ones(3)).sum().backward()
        optimizer.step()
    assert_models_close(model, expected)


def test_a_load_holds_one_copy_of_the_state_beside_the_callers():
    code = """
        import copy, re, torch, optgraph.torch
        def megabytes(key):
            return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
        weights = [torch.ones(10 << 20, requires_grad=True) for _ in range(3)]
        optimizer = optgraph.torch.AdamW(weights)
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        saved = copy.deepcopy(optimizer.state_dict())
        open("/proc/self/clear_refs", "w").write("5")
        before = megabytes("VmRSS")
        optimizer.load_state_dict(saved)
        assert megabytes("VmHWM") - before < 20, "of a state of 240"
        optimizer.step()
        assert saved["state"][0]["exp_avg"][0] < optimizer.state[weights[0]]["exp_avg"][0]
    """
    run_with_torch(code)


def test_a_load_leaves_an_earlier_state_dict_as_it_was():
    step(optimizer := AdamW([weight(3)]))
    early = copy.deepcopy(optimizer.state_dict())
    step(optimizer, 1)
    late = optimizer.state_dict()
    expected = late["state"][0]["exp_avg"].clone()
    optimizer.load_state_dict(early)
    step(optimizer, 2)
    assert torch.equal(late["state"][0]["exp_avg"], expected)


def test_a_parameter_without_a_gradient_stays_usable_to_autograd():
    optimizer = SGD([a := weight(3), b := weight(3)])
    pending = (b * b).sum()
    a.grad = torch.ones(3)
    optimizer.step()
    pending.backward()
    assert torch.equal(b.grad, 2 * b)


def test_to_torch_compile_the_step_is_one_opaque_call():
    from torch._dynamo.utils import counters

    def scenario(library):
        optimizer = library.AdamW([p := weight(3)], 0.1)
        p.grad = torch.ones(3)
        take = optimizer.step
        if library is optgraph.torch:
            take = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(3):
            take()
        return [p]

    counters.clear()
    assert_follows_torch(scenario)
    assert counters["frames"]["total"] <= 2 and sum(counters["graph_break"].values()) == 1


def test_one_cycle_cycles_the_first_beta_of_a_custom_rule():
    rule = {"kind": "custom", "graph": str(ROOT / "examples/rules/lion.onnxtxt"), "lr": 0.01}
    rule |= {"hidden_states": ["m"]}
    rule["hyperparameters"] = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1}
    model, expected = network(), network()
    cycled, by_hand = (Optimizer(m, {"optimizer": rule}) for m in (model, expected))
    scheduler = lr_scheduler.OneCycleLR(cycled, 0.01, total_steps=9, base_momentum=0.1)
    seen = set()
    for number in range(8):
        (group,) = cycled.param_groups
        by_hand.param_groups[0] |= {"lr": group["lr"], "beta1": group["betas"][0]}
        run(expected, by_hand, [number])
        run(model, cycled, [number], scheduler)
        seen.add(by_hand.param_groups[0]["betas"][0])
    assert_models_close(model, expected)
    assert len(seen) == 8
    saved = by_hand.state_dict()
    del saved["param_groups"][0]["betas"]  # as the first release saved it
    cycled.load_state_dict(saved)
    assert cycled.param_groups[0]["betas"] == by_hand.param_groups[0]["betas"]


@pytest.mark.parametrize("kind", [lr_scheduler.CosineAnnealingLR, lr_scheduler.StepLR])
def test_a_scheduler_beside_a_manifests_schedule_is_refused(kind):
    manifest = {"optimizer": "sgd", "schedule": {"kind": "linear", "total_steps": 4}}
    optimizer = Optimizer(model := nn.Linear(2, 2), manifest)
    scheduler = kind(optimizer, 1)
    step(optimizer)
    scheduler.step()
    before = model.weight.detach().clone()
    with pytest.raises(OptgraphError, match="would multiply it again; remove"):
        step(optimizer)
    assert torch.equal(model.weight, before)
    optimizer.param_groups[0]["lr"] = 1e-3
    step(optimizer)
    assert optimizer.report.lr == pytest.approx(1e-3 * 0.75)


def test_accelerate_learns_of_an_overflow_and_holds_its_scheduler_back():
    Accelerator(cpu=True)
    scaler, optimizer = torch.amp.GradScaler("cpu"), AdamW([p := weight(2)])
    wrapped = AcceleratedOptimizer(optimizer, scaler=scaler)
    for factor in (1, np.inf, 1):
        wrapped.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        wrapped.step()
        assert wrapped.step_was_skipped == (not optimizer.report.applied) == (factor != 1)


def test_a_torch_without_the_c_functions_keeps_its_tables_too(work, monkeypatch):
    monkeypatch.setattr(locator, "tensor_functions", tuple)

    def scenario(library):
        optimizer = library.AdamW([p := weight(2, 3), weight(0)])
        for seed in range(3):
            step(optimizer, seed)
            p.data = p.data.clone()
        return [p]

    assert_follows_torch(scenario)
    assert work["Tables"] == 1


def test_a_move_of_bound_parameters_is_refused():
    model = nn.Conv2d(2, 2, 2)
    shapes = {name: p.shape for name, p in model.named_parameters()}
    program = compiled({"parameters": shapes, "optimizer": "sgd"})
    state = program.bind(model.state_dict(keep_vars=True))
    model.to(memory_format=torch.channels_last)
    with pytest.raises(OptgraphError, match="'weight' has been replaced"):
        state.step({})


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
@pytest.mark.parametrize("loads_first", [False, True])
def test_a_state_dict_from_before_training_resets_the_optimizer(kind, loads_first):
    def scenario(library):
        options = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(library, kind)([p := weight(3)], 0.1, **options)
        start = optimizer.state_dict()
        for fold in range(3):
            if fold or loads_first:
                optimizer.load_state_dict(start)
            step(optimizer, fold), step(optimizer, 9)
        return [p]

    assert_follows_torch(scenario)


@pytest.mark.parametrize("way", ["subclass", "hook", "wrapper"])
@pytest.mark.parametrize("factor", [1.0, np.inf])
def test_code_around_the_step_sees_unscaled_gradients(way, factor):
    def scenario(library):
        class Clipping(library.SGD):
            def step(self):
                self._step = nn.utils.clip_grad_value_(p, 0.5)
                super().step()

        optimizer = (Clipping if way == "subclass" else library.SGD)([p := weight(2)], 0.1)
        if way == "hook":
            optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(p, 0.5))
        if way == "wrapper":
            optimizer = Fabric(accelerator="cpu").setup_optimizers(optimizer)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer)
        return [p]

    assert_follows_torch(scenario)


def test_an_error_under_the_scaler_leaves_no_scale_behind():
    optimizer, scaler = SGD([p := weight(1)], 1.0), torch.amp.GradScaler("cpu")
    scaler.scale(p.sum()).backward()
    with pytest.raises(OptgraphError, match="loss"):
        scaler.step(optimizer, loss="none")
    p.grad = torch.ones(1)
    optimizer.step()
    assert p.item() == -2


def test_state_that_is_replaced_during_a_step_outlives_it(monkeypatch):
    optimizer, run_kernels, seen = AdamW([p := weight(3)]), cpu.CpuBackend.step, []

    def as_another_thread(*arguments):
        old = weakref.ref(optimizer.state[p]["exp_avg"])
        optimizer.state[p]["exp_avg"] = torch.zeros(3)
        seen.append(old() is not None)
        run_kernels(*arguments)

    monkeypatch.setattr(cpu.CpuBackend, "step", as_another_thread)
    step(optimizer), step(optimizer)
    assert seen == [True, True]


def test_two_optimizers_may_share_a_state():
    def scenario(library):
        first = library.AdamW([a := weight(3), b := weight(3)], 0.1)
        step(first)
        (second := library.AdamW([b], 0.1)).state = first.state
        for seed in range(4):
            step((second, first)[seed % 2], seed)
        return a, b

    assert_follows_torch(scenario)


@pytest.mark.parametrize("then", ["clear", "load", "refused load"])
def test_the_state_of_a_parameter_that_left_is_reset_with_the_rest(then):
    def scenario(library):
        optimizer = library.AdamW([a := weight(3), b := weight(3)], 0.1)
        start = optimizer.state_dict()
        step(optimizer)
        optimizer.param_groups[0]["params"].pop()
        step(optimizer, 1)
        optimizer.param_groups[0]["params"].append(b)
        if then == "clear":
            optimizer.state.clear()
        elif then == "load":
            optimizer.load_state_dict(start)
        elif library is optgraph.torch:
            start["state"][0] = {"step": 1, "exp_avg": torch.ones(1), "exp_avg_sq": torch.ones(1)}
            with pytest.raises(OptgraphError, match="shape"):
                optimizer.load_state_dict(start)
        step(optimizer, 2)
        return a, b

    assert_follows_torch(scenario)


def test_names_move_with_their_parameters():
    step(optimizer := AdamW([("a", weight(3)), ("b", weight(3))]))
    optimizer.param_groups[0]["params"].reverse()
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["b", "a"]


def test_a_cast_neither_reads_the_manifest_again_nor_minds_new_names():
    manifest, model = {"optimizer": {"kind": "sgd", "lr": 1.0}}, nn.Linear(2, 2)
    optimizer, before = Optimizer(model, manifest), model.bias.detach().clone()
    manifest["optimizer"]["maximize"] = True
    prune.l1_unstructured(model, "weight", 1)
    model.double()
    step(optimizer)
    assert torch.equal(model.bias, before - model.bias.grad)
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]


def test_a_programs_own_entries_and_momentum_are_kept():
    def scenario(library):
        optimizer = library.SGD([p := weight(3)], 0.1, momentum=0.9, dampening=0.5)
        optimizer.state[p] |= {"momentum_buffer": torch.full([3], 5.0), "ema": torch.ones(3)}
        optimizer.state["epochs"] = 7
        p.grad = torch.ones(3)
        with torch.device("meta"):
            optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.state["epochs"] == 7
        return p, optimizer.state[p]["ema"]

    assert_follows_torch(scenario)

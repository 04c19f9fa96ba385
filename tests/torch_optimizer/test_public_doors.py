"""The optimizers learn of wrappers, models and scalers only through public interfaces."""

import ast
import copy
import functools
import gc
import inspect
import warnings
import weakref

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file
from torch import nn
from torch.nn.modules.module import _global_forward_pre_hooks
from torch.nn.parallel import DistributedDataParallel

from optgraph import OptgraphError, OptgraphWarning
from optgraph.torch import SGD, AdamW, Optimizer
from optgraph.torch.backward import early_step
from optgraph.torch.lightning import OptgraphCallback
from optgraph.torch.stepping.schedulers import refuse_scheduler, scheduler_switched_off
from tests.support import ROOT
from tests.torch_optimizer.models import network, run

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

FORBIDDEN_MODULES = {"gc", "traceback"}
FORBIDDEN_NAMES = {
    *("_getframe", "_getframemodulename", "_current_frames", "f_back", "f_locals", "tb_frame"),
    *("currentframe", "getouterframes", "getinnerframes", "getrefcount"),
}


def back_doors(source):
    """The ways in which this code could scan the heap or read a frame."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from {alias.name for alias in node.names} & FORBIDDEN_MODULES
        elif isinstance(node, ast.ImportFrom):
            yield from {node.module} & FORBIDDEN_MODULES
            names = {alias.name for alias in node.names}
            yield from names & FORBIDDEN_NAMES
            if node.module == "inspect":
                yield from names & {"stack", "trace"}
        elif isinstance(node, ast.Attribute):
            yield from {node.attr} & FORBIDDEN_NAMES
            yield from {ast.unparse(node)} & {"inspect.stack", "inspect.trace"}
        elif isinstance(node, ast.Constant):
            yield from {node.value} & (FORBIDDEN_MODULES | FORBIDDEN_NAMES)


def test_no_file_scans_the_heap_or_reads_a_frame():
    paths = sorted((ROOT / "optgraph/torch").rglob("*.py"))
    assert paths and not [(x.name, door) for x in paths for door in back_doors(x.read_text())]


@pytest.mark.parametrize(
    "source",
    [
        "import gc as collector",
        "from gc import get_objects",
        "sys._getframe(1)",
        "getattr(sys, '_getframe')",
        "from inspect import stack",
        "inspect.stack()",
        "import traceback",
    ],
)
def test_a_back_door_is_seen(source):
    assert list(back_doors(source))


@pytest.fixture
def new_forward_hooks():
    """Counts the global forward hooks that have come since the test began."""
    before = set(_global_forward_pre_hooks)
    return lambda: len(_global_forward_pre_hooks.keys() - before)


def transformer():
    """Its layers are deep copies, which no registration hook sees."""
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


@pytest.mark.parametrize("build", [network, transformer, lambda: nn.BatchNorm1d(2)])
def test_a_model_is_found_without_a_forward_hook(tmp_path, new_forward_hooks, build):
    model = build()
    optimizer = AdamW(model.named_parameters(), ema_decay=0.5)
    assert not new_forward_hooks()
    optimizer.ema.export(tmp_path / "m")
    assert load_file(tmp_path / "m").keys() >= dict(model.named_buffers()).keys()


@pytest.mark.parametrize("copies_optimizer", [False, True])
def test_a_copied_model_is_found_at_its_forward(tmp_path, new_forward_hooks, copies_optimizer):
    def averaging(model):
        return AdamW(model.named_parameters(), ema_decay=0.5)

    original = network()
    if copies_optimizer:
        model, optimizer = copy.deepcopy((original, averaging(original)))
    else:
        model = copy.deepcopy(original)
        optimizer = averaging(model)
    with pytest.raises(OptgraphError, match="could lack its buffers.*model=model"):
        optimizer.ema.export(tmp_path / "m")
    assert not list(tmp_path.iterdir())
    run(model, optimizer, [0])
    assert not new_forward_hooks()
    optimizer.ema.export(tmp_path / "m")
    assert torch.equal(load_file(tmp_path / "m")["1.running_mean"], model[1].running_mean)


def test_nothing_outlives_its_owner(new_forward_hooks):
    optimizer = AdamW([("loose", nn.Parameter(torch.ones(2)))], ema_decay=0.5)
    model = weakref.ref(network())
    assert new_forward_hooks() == 1 and model() is None
    del optimizer
    gc.collect()
    assert not new_forward_hooks()


def test_a_slice_of_the_model_does_not_pass_for_it(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    _first_layer = model[:1]
    AdamW(model.named_parameters(), ema_decay=0.5).ema.export(tmp_path / "m")
    assert load_file(tmp_path / "m").keys() == model.state_dict().keys()


def test_two_models_under_prefixes_are_exported_without_buffers(tmp_path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    named = dict([*first.named_parameters(prefix="a"), *second.named_parameters(prefix="b")])
    with pytest.warns(OptgraphWarning, match="not those of one model"):
        AdamW(named.items(), ema_decay=0.5).ema.export(tmp_path / "m")
    assert load_file(tmp_path / "m").keys() == named.keys()


def test_named_tensors_that_no_module_can_hold_are_exported_alone(tmp_path):
    optimizer = AdamW([("w", torch.ones(2, requires_grad=True))], ema_decay=0.5)
    optimizer.ema.export(tmp_path / "m")
    assert load_file(tmp_path / "m").keys() == {"w"}


def test_a_compiled_forward_may_build_a_module():
    class Building(nn.Sequential):
        def forward(self, x):
            return nn.Sequential(self[0], nn.Tanh())(x)

    model, x = Building(nn.Linear(2, 2)), torch.ones(2)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["before", "after", "copied", "second"])
def test_ddp_is_found_whenever_it_was_made(one_rank, monkeypatch, new_forward_hooks, wrapper):
    monkeypatch.setattr(early_step, "_BUCKET", 20)
    model = network()
    older = DistributedDataParallel(model) if wrapper != "after" else None
    if wrapper == "copied":
        older = copy.deepcopy(older)
        model = older.module
    optimizer = SGD(model.parameters(), 0.1, in_backward=True)
    ddp = DistributedDataParallel(model) if wrapper in ("after", "second") else older
    assert new_forward_hooks() == (wrapper == "copied")
    ddp(torch.randn(8, 2, 3, 3)).sum().backward()
    optimizer.step()
    assert len(ddp._comm_hooks) == 1 and not new_forward_hooks()


def scaled_step(optimizer, through=None):
    """Returns whether the gradient is still scaled afterwards, as it is if the step unscales."""
    (weight,) = optimizer.param_groups[0]["params"]
    scaler = torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(weight.sum()).backward()
    scaler.step(through or optimizer)
    assert weight.tolist() == [-1]
    return weight.grad.item() == 8


def descent():
    return SGD([nn.Parameter(torch.zeros(1))], 1.0)


def test_the_step_unscales_beside_a_scheduler_and_after_lightning_ran_another_optimizer():
    lightning.Fabric(accelerator="cpu").setup_optimizers(descent())
    optimizer = descent()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert scaled_step(optimizer)


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_a_replaced_step_sees_unscaled_gradients(has_scheduler):
    optimizer = descent()
    if has_scheduler:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step = optimizer.step
    optimizer.step = functools.wraps(step)(lambda: step())
    assert not scaled_step(optimizer)


def test_fabric_can_clip_in_float16():
    plugin = lightning.fabric.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    fabric, model = lightning.Fabric(accelerator="cpu", plugins=plugin), nn.Linear(1, 1, bias=False)
    before = model.weight.item()
    wrapped, optimizer = fabric.setup(model, SGD(model.parameters(), 1.0))
    fabric.backward(wrapped(torch.ones(1)).sum() / 2)
    fabric.clip_gradients(wrapped, optimizer, clip_val=0.25)
    optimizer.step()
    assert model.weight.item() == pytest.approx(before - 0.25)


def test_a_wrapper_that_would_keep_the_scale_is_refused_until_it_declines_it():
    class Forwarding:
        def __getattr__(self, name):
            return getattr(optimizer, name)

    optimizer, wrapper = descent(), Forwarding()
    with pytest.raises(OptgraphError, match="_step_supports_amp_scaling = False"):
        scaled_step(optimizer, wrapper)
    optimizer.zero_grad()
    wrapper._step_supports_amp_scaling = False
    assert not scaled_step(optimizer, wrapper)


def test_a_wrapper_that_makes_the_gradients_in_its_step_gets_them_unscaled():
    optimizer, weight = descent(), nn.Parameter(torch.zeros(1))
    (master,) = optimizer.param_groups[0]["params"]

    class WithMasters:
        param_groups = [{"params": [weight]}]

        def __getattr__(self, name):
            return getattr(optimizer, name)

        def step(self):
            master.grad = weight.grad
            optimizer.step()

    scaler = torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(weight.sum()).backward()
    scaler.step(WithMasters())
    assert master.tolist() == [-1]


def test_a_wrapper_that_copies_the_attributes_has_the_loaded_groups():
    optimizer, wrapper = descent(), SGD.__new__(SGD)
    vars(wrapper).update(vars(optimizer))
    wrapper.load_state_dict(wrapper.state_dict())
    assert wrapper.param_groups is optimizer.param_groups


@pytest.mark.parametrize("has_hook", [False, True])
def test_looking_at_the_optimizer_as_a_debugger_does_changes_nothing(has_hook):
    optimizer = descent()
    if has_hook:
        optimizer.register_step_pre_hook(lambda *_: None)
    optimizer.param_groups[0]["params"][0].sum().backward()
    for _ in range(2):
        inspect.getmembers(optimizer)
        optimizer.step()
        inspect.getmembers(optimizer)
        assert optimizer.report.applied


class Halving(lightning.LightningModule):
    """Its gradient is 0.5, and overflows in the second batch."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.zeros(1)), []

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), 1.0)
        optimizer.register_step_post_hook(lambda *_: self.seen.append("step"))
        return optimizer

    def training_step(self, batch, index):
        return self.weight.sum() * (torch.inf if index == 1 else 0.5)

    def on_train_batch_end(self, *_):
        self.seen.append(self.optimizers().report.applied)


class Clipping(Halving):
    def on_before_optimizer_step(self, optimizer):
        self.clip_gradients(optimizer, 0.25, "value")


@pytest.mark.parametrize("has_callback", [False, True])
@pytest.mark.parametrize("clip", [None, "trainer's", "module's"])
def test_lightning_clips_in_float16_and_waits_only_if_it_may(tmp_path, has_callback, clip):
    trainer = lightning.Trainer(
        default_root_dir=tmp_path,
        max_epochs=1,
        plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0)),
        callbacks=[OptgraphCallback()] if has_callback else [],
        gradient_clip_val=0.25 if clip == "trainer's" else None,
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False),
    )
    module = Clipping() if clip == "module's" else Halving()
    trainer.fit(module, [0, 1, 2])
    assert module.weight.item() == pytest.approx(-0.5 if clip else -1, abs=1e-5)
    # GradScaler calls the step after an overflow only if it has not waited for its verdict.
    overflow = ["step", False] if has_callback and not clip else [False]
    assert module.seen == ["step", True, *overflow, "step", True]


def test_accelerate_makes_no_state_for_a_model_that_it_has_yet_to_shard(monkeypatch):
    Accelerator(cpu=True)
    for state in (AcceleratorState(), PartialState()):
        monkeypatch.setattr(state, "distributed_type", DistributedType.FSDP)
    optimizer = AdamW(network().parameters())
    AcceleratedOptimizer(optimizer)
    assert not vars(optimizer)["state"]


def test_accelerates_save_and_load_changes_no_result():
    def trained(is_prepared):
        model = network(torch.bfloat16)
        optimizer = AdamW(model.parameters(), 0.1, ema_decay=0.5)
        if is_prepared:
            Accelerator(cpu=True).prepare(optimizer)
        model[0].weight.data.mul_(2)  # as when a Trainer then loads the model
        run(model, optimizer, range(2))
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


class OnGpu(torch.Tensor):
    """A rate that the host may not read."""

    is_cuda = True


@pytest.mark.parametrize("kind", [torch.Tensor, OnGpu])
def test_a_tensor_rate_is_accepted_only_while_its_scheduler_is_switched_off(kind):
    manifest = {"optimizer": "sgd", "schedule": {"kind": "linear", "total_steps": 4}}
    optimizer = Optimizer(nn.Linear(2, 2), manifest)
    rate = optimizer.param_groups[0]["lr"] = torch.tensor(0.5).as_subclass(kind)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.25)
    with scheduler_switched_off(optimizer):
        refuse_scheduler(optimizer)
        assert optimizer.param_groups[0]["lr"] is rate and rate.item() == 0.5
    with warnings.catch_warnings(action="ignore"):  # that it comes before a step
        scheduler.step()
    with pytest.raises(OptgraphError, match="would multiply it again"):
        refuse_scheduler(optimizer)

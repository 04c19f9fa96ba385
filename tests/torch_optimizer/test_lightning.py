"""Real runs of Lightning, beside the same runs with torch's optimizer."""

import csv
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import schedulefree
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from optgraph import OptgraphError, OptgraphWarning
from optgraph.torch import AdamW, AdamWScheduleFree, Optimizer
from optgraph.torch.lightning import OptgraphCallback
from tests.torch_optimizer.models import (
    Average,
    assert_models_equal,
    loss_of,
    network,
    run,
    watch_reports,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

SETTINGS = {"lr": 0.01, "eps": 1e-3}
BATCHES, LIMIT, OVERFLOWING = [0, 1, 2], 0.1, 1


class Steps:
    def __init__(self, make=None):
        super().__init__()
        self.net, self.make = network(), make
        self.average = Average(self, 0.5)

    def configure_optimizers(self):
        optimizer = self.make(self)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def training_step(self, batch, _):
        self.overflows = self.global_step == OVERFLOWING and self.trainer.scaler is not None
        return loss_of(self.net, self.global_step) * (torch.inf if self.overflows else 1)

    def on_train_batch_end(self, *_):
        if not self.overflows:
            self.average.update()

    def validation_step(self, batch, _):
        self.log("sum", self.net[0].weight.sum(), batch_size=1)


class Module(Steps, lightning.LightningModule):
    pass


class OldModule(Steps, pytorch_lightning.LightningModule):
    pass


def fit(make, folder, precision="32", resume=None, kind=Module, **options):
    package = lightning if issubclass(kind, lightning.LightningModule) else pytorch_lightning
    if precision == "16-mixed":  # which Lightning would turn into bfloat16 on a CPU
        options["plugins"] = MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 64.0))
    else:
        options["precision"] = precision
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = package.Trainer(default_root_dir=folder, max_epochs=3, **quiet | options)
    trainer.fit(module := kind(make), BATCHES, [0], ckpt_path=resume)
    return trainer, module


def stock(module):
    return torch.optim.AdamW(module.parameters(), **SETTINGS)


def ours(**options):
    return lambda module: AdamW(module.parameters(), **SETTINGS, ema_decay=0.5, **options)


def assert_near(found, expected):
    """An autocast forward turns a last bit of a weight into a last bit of 16."""
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def trained_in(path):
    return torch.load(path)["optgraph_weights"]


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("own_clip", [None, LIMIT])
def test_a_run_matches_torch_resumes_exactly_and_yields_its_average(tmp_path, precision, own_clip):
    _, expected = fit(stock, tmp_path, precision, gradient_clip_val=LIMIT)

    def fitted(folder, resume=None):
        saving = ModelCheckpoint(tmp_path / folder, "{epoch}", save_top_k=-1)
        options = {"gradient_clip_val": LIMIT, "callbacks": [OptgraphCallback(), saving]}
        return fit(ours(max_grad_norm=own_clip), tmp_path, precision, resume, **options)

    trainer, module = fitted("whole")
    trained = trained_in(tmp_path / "whole/epoch=2.ckpt")
    assert_near(trained, dict(expected.named_parameters()))
    average = Module.load_from_checkpoint(tmp_path / "whole/epoch=2.ckpt", weights_only=True)
    assert_near(average.state_dict(), expected.average.state_dict())
    assert_models_equal(module, average)
    total = average.net[0].weight.sum().item()
    assert trainer.callback_metrics["sum"] == total != trained["net.0.weight"].sum().item()
    assert trainer.validate(module, [0], verbose=False) == [{"sum": total}]

    _, resumed = fitted("resumed", tmp_path / "whole/epoch=0.ckpt")
    assert_same(trained_in(tmp_path / "resumed/epoch=2.ckpt"), trained)
    assert_models_equal(resumed, average)

    earlier = Module.load_from_checkpoint(tmp_path / "whole/epoch=0.ckpt").net[0].weight.sum()
    found = trainer.validate(module, [0], tmp_path / "whole/epoch=0.ckpt", verbose=False)
    assert found == [{"sum": earlier.item()}]


def test_a_packed_run_resumes_exactly(tmp_path):
    class Large(Module):
        def __init__(self, make):
            super().__init__(make)
            self.table = torch.nn.Parameter(torch.linspace(-1, 1, 5000))

        def training_step(self, *arguments):
            return super().training_step(*arguments) + self.table.square().mean()

    def trained(resume=None):
        make = ours(max_grad_norm=LIMIT, precision={"moments": "8bit", "master": "split16"})
        callbacks = [OptgraphCallback(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
        trainer, module = fit(make, tmp_path, "bf16-true", resume, Large, callbacks=callbacks)
        assert trainer.optimizers[0].state[module.table]["exp_avg.codes"].any()
        return module.state_dict(), trainer.optimizers[0].state_dict()["state"]

    whole = trained()
    assert_same(trained(tmp_path / "epoch=0.ckpt"), whole)


@pytest.mark.parametrize("kind", [Module, OldModule])
def test_every_way_of_saving_keeps_the_average_and_the_weights_apart(tmp_path, kind):
    class Saving(kind):
        def configure_callbacks(self):
            return [OptgraphCallback()]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {"weight": self.net[0].weight.detach()}

        def validation_step(self, *_):
            if self.trainer.state.fn == "fit":
                self.trainer.save_checkpoint(tmp_path / "inside.ckpt")

        def on_train_end(self):
            self.last = self.net[0].weight.detach().clone()
            self.trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)

    trainer, module = fit(ours(), tmp_path, kind=Saving)
    trainer.validate(module, [0], verbose=False)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    for name in ("inside", "after", "weights"):
        path = tmp_path / f"{name}.ckpt"
        saved = torch.load(path)["state_dict"]["weight"]
        torch.testing.assert_close(saved, module.average.values["net.0.weight"])
        assert name == "weights" or torch.equal(trained_in(path)["net.0.weight"], module.last)


def test_an_error_in_validation_loses_neither_the_weights_nor_the_average(tmp_path):
    class Failing(Module):
        def validation_step(self, *_):
            raise KeyError(self)

        def on_train_batch_end(self, *_):
            super().on_train_batch_end()
            self.last = self.net[0].weight.detach().clone()

    with pytest.raises(KeyError) as caught:
        fit(ours(), tmp_path, kind=Failing, callbacks=[OptgraphCallback()], num_sanity_val_steps=0)
    (module,) = caught.value.args
    torch.testing.assert_close(module.net[0].weight, module.average.values["net.0.weight"])
    module.trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.equal(trained_in(tmp_path / "last.ckpt")["net.0.weight"], module.last)


class ChangingModes:
    """A user's own hooks, as for the package schedulefree."""

    def on_validation_start(self, *_):
        self.own_optimizer().eval()

    def on_validation_end(self, *_):
        self.own_optimizer().train()

    on_train_batch_start = on_train_end = on_fit_end = on_save_checkpoint = on_validation_end


class ModesCallback(ChangingModes, lightning.Callback):
    def setup(self, trainer, module, stage):
        self.own_optimizer = lambda: trainer.optimizers[0]


class ModesModule(ChangingModes, Module):
    def own_optimizer(self):
        return self.optimizers()


@pytest.mark.parametrize("decay", [None, 0.5])
@pytest.mark.parametrize("hooks", ["none", "first", "last", "module"])
def test_a_schedule_free_run_validates_saves_and_ends_in_eval_mode(tmp_path, decay, hooks):
    theirs = schedulefree.AdamWScheduleFree((net := network()).parameters(), **SETTINGS)
    scheduler = torch.optim.lr_scheduler.StepLR(theirs, 1, 0.9)
    average, epochs = Average(net, decay or 0), []
    for step in range(9):
        theirs.train()
        run(net, theirs, [step], scheduler if step % 3 == 2 else None)
        theirs.eval()
        average.update()
        epochs += [dict(average.values)] * (step % 3 == 2)

    def trained(folder, resume=None):
        own = [OptgraphCallback(), ModesCallback()]
        callbacks = {"first": own[::-1], "last": own}.get(hooks, own[:1])
        return fit(
            lambda module: AdamWScheduleFree(module.parameters(), **SETTINGS, ema_decay=decay),
            tmp_path,
            resume=resume,
            kind=ModesModule if hooks == "module" else Module,
            callbacks=[*callbacks, ModelCheckpoint(tmp_path / folder, "{epoch}", save_top_k=-1)],
        )

    def assert_holds(module, weights):
        found = dict(module.net.named_parameters(remove_duplicate=False))
        torch.testing.assert_close(found, weights)

    trainer, module = trained("whole")
    for epoch, weights in enumerate(epochs):
        assert_holds(Module.load_from_checkpoint(tmp_path / f"whole/epoch={epoch}.ckpt"), weights)
    assert_holds(module, epochs[-1])
    torch.testing.assert_close(trainer.callback_metrics["sum"], epochs[-1]["0.weight"].sum())
    trainer.validate(module, [0], verbose=False)
    assert_holds(module, epochs[-1])
    assert_models_equal(trained("resumed", tmp_path / "whole/epoch=0.ckpt")[1], module)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_resume_from_the_average_without_the_callback_is_refused(tmp_path):
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(ours(), tmp_path, callbacks=[OptgraphCallback(), saving])
    with pytest.raises(OptgraphError, match="resume with optgraph's callback"):
        fit(ours(), tmp_path, resume=tmp_path / "epoch=0.ckpt")


def test_trained_weights_that_have_no_place_are_refused(tmp_path):
    trainer, _ = fit(ours(), tmp_path, callbacks=[OptgraphCallback()])
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    torch.save(torch.load(path) | {"optgraph_weights": {"other": torch.ones(1)}}, path)
    with pytest.raises(OptgraphError, match="no place for the trained weights of 'other'"):
        fit(ours(), tmp_path, resume=path, callbacks=[OptgraphCallback()])


def test_a_manifests_clip_and_schedule_are_the_only_ones(tmp_path):
    schedule = {"kind": "linear", "total_steps": 10}
    manifest = {"optimizer": {"kind": "sgd", "lr": 0.1}, "clip": {"norm": 9}, "schedule": schedule}
    options = {"gradient_clip_val": 1e-3, "logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
    with pytest.warns(OptgraphWarning) as caught:
        trainer, module = fit(
            lambda m: Optimizer(m, manifest), tmp_path, callbacks=[OptgraphCallback()], **options
        )
    said = " ".join(str(warning.message) for warning in caught)
    assert "gradient_clip_val=0.001 is ignored" in said and "scheduler is ignored" in said
    optimizer = Optimizer(expected := network(), manifest)
    for step in range(9):
        optimizer.zero_grad()
        loss_of(expected, step).backward()
        optimizer.step()
    assert_models_equal(module.net, expected)
    assert trainer.callback_metrics["lr"] == pytest.approx(0.02)


@pytest.mark.parametrize("way", ["plain", "accumulating", "manual"])
def test_the_rate_is_read_only_when_the_trainer_logs(tmp_path, monkeypatch, way):
    manifest = {"optimizer": {"kind": "sgd", "lr": 0.1}}
    manifest |= {"schedule": {"kind": "linear", "total_steps": 10}}

    class Scheduled(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = network(), way != "manual"

        def configure_optimizers(self):
            return Optimizer(self, manifest)

        def training_step(self, batch, _):
            loss = loss_of(self.net, batch)
            if way == "manual":
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

    read, logger = watch_reports(monkeypatch), CSVLogger(tmp_path)
    each = 2 if way == "accumulating" else 1
    trainer = lightning.Trainer(
        logger=logger,
        callbacks=[OptgraphCallback()],
        max_epochs=1,
        limit_train_batches=7 * each,
        accumulate_grad_batches=each,
        log_every_n_steps=3,
        accelerator="cpu",
        enable_checkpointing=False,
    )
    trainer.fit(Scheduled(), list(range(20)))
    with Path(logger.log_dir, "metrics.csv").open() as file:
        assert [float(row["lr"]) for row in csv.DictReader(file)] == pytest.approx([0.08, 0.05])
    assert read == {3, 6, 7} and trainer.callback_metrics["lr"] == pytest.approx(0.04)


def test_a_module_reaches_the_average_through_lightnings_wrapper(tmp_path):
    class Manual(Module):
        def on_train_end(self):
            with self.optimizers().ema.applied():
                self.found = self.net[0].weight.detach().clone()
            assert len(self.optimizers().state) == len(self.optimizers().state_dict()["state"])

    _, module = fit(ours(), tmp_path, kind=Manual)
    torch.testing.assert_close(module.found, module.average.values["net.0.weight"])


def test_the_callback_drives_a_step_in_backward_and_refuses_what_needs_gradients(tmp_path):
    def fitted(in_backward, **options):
        options |= {"callbacks": [OptgraphCallback()], "accumulate_grad_batches": 2}
        return fit(ours(in_backward=in_backward), tmp_path, **options)[1]

    assert_models_equal(fitted(True), fitted(False))
    with pytest.raises(OptgraphError, match="gradient_clip_val=0.1 would find no gradients"):
        fitted(True, gradient_clip_val=LIMIT)

    class Clipping(Module):
        def configure_gradient_clipping(self, optimizer, *_, **__):
            self.clip_gradients(optimizer, 0.5)

    with pytest.raises(OptgraphError, match="gradient_clip_val=0.5 would find no gradients"):
        fitted(True, kind=Clipping)
    with pytest.raises(OptgraphError, match="float16.*use bfloat16"):
        fitted(True, precision="16-mixed")


@pytest.mark.slow
def test_norms_are_logged_by_the_names_of_the_module(tmp_path):
    logger = CSVLogger(tmp_path)
    options = {"callbacks": [OptgraphCallback()], "logger": logger, "log_every_n_steps": 3}
    trainer, _ = fit(ours(norms=True), tmp_path, **options)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        logged = [x for row in csv.DictReader(file) if (x := row["update_norm/net.0.weight"])]
    assert len(logged) == 3
    assert float(logged[-1]) == pytest.approx(trainer.optimizers[0].report.norms["0"].update)

"""A callback for Lightning, installed as `lightning` or as `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

import torch

from optgraph.base.errors import OptgraphError, warn
from optgraph.torch import modules, versions
from optgraph.torch.checkpoint.saving import NEEDS_CALLBACK
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.optimizer import FusedOptimizer, core_of
from optgraph.torch.stepping.schedulers import scheduler_switched_off
from optgraph.torch.trainers import callbacks, final_weights, lightning_private
from optgraph.torch.trainers.callbacks import averaging, has_schedule
from optgraph.torch.trainers.evaluation import Run
from optgraph.torch.trainers.logged_norms import norms_to_log
from optgraph.torch.trainers.overrides import overridden

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["OptgraphCallback"]

# In a checkpoint: the weights that training goes on from, where `state_dict` has averages.
_TRAINED_WEIGHTS = "optgraph_weights"
_CLIP_SETTING = "gradient_clip_val"
# Each of the two packages accepts only its own class, and `lightning` brings both.
_BASES: Any = [
    importlib.import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _BASES:
    raise ModuleNotFoundError("this callback needs: pip install lightning", name="lightning")


class OptgraphCallback(*_BASES):  # type: ignore[misc]
    """Fits Lightning's trainer to our optimizers, as `Trainer(callbacks=[OptgraphCallback()])`.

    The trainer then validates on the optimizer's EMA, and leaves the clip and the schedule to an
    optimizer that has them. A checkpoint's `state_dict` is the averaged model, and beside it are
    the weights that training goes on from. When `fit` ends, the module holds the average.
    A schedule-free optimizer is validated, saved and left in `eval()` mode.
    """

    def __init__(self) -> None:
        # Each of these undoes, when its part of the run ends, what was set up for that part.
        self._stage = contextlib.ExitStack()
        self._fit = contextlib.ExitStack()
        self._validation = contextlib.ExitStack()
        self._backward = contextlib.ExitStack()
        # It has the optimizers only during `fit`.
        self._run = Run()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickles as a new callback, since a process that is spawned has a run of its own."""
        return type(self), ()

    def state_dict(self) -> dict[str, int]:
        """Returns something, so that Lightning warns of a resume without this callback."""
        return {"format": 1}

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Checks Lightning's version, and keeps a finished module in eval mode outside `fit`."""
        for package in {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}:
            if package in versions.LEAST:
                versions.require(package)
        # Lightning never calls the module itself, so `ema.export` could not find it otherwise.
        modules.note_model(module)
        if stage != "fit":
            # The user's hooks for validation would take the finished module back to train mode.
            finished = Run([x for x in trainer.optimizers if isinstance(x, FusedOptimizer)])
            self._stage.enter_context(finished.in_eval_mode())

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._stage.close()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Leaves the schedule and the clip to the optimizers, and has checkpoints hold the EMA."""
        optimizers = callbacks.ours_among(trainer.optimizers)
        if averaging(optimizers):
            _refuse_sharding(trainer, module)
        self._remove_schedulers(trainer, module, optimizers)
        self._settle_clip(trainer, module, optimizers)
        saving = lightning_private.around_saving(trainer, lambda: self._run.evaluated())
        self._fit.enter_context(saving)
        final_weights.restore_trained(module)
        self._run = Run(optimizers)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        callbacks.refuse_outdated(trainer.optimizers, module)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self._run.begin_batch()

    def on_before_backward(
        self, trainer: Trainer, module: LightningModule, loss: torch.Tensor
    ) -> None:
        """Keeps a step in backward from taking the gradients of an earlier micro-batch."""
        if _scaler_of(trainer) is not None:
            for optimizer in self._run.optimizers:
                core_of(optimizer).scaler.note_scaled_backward()
        if module.automatic_optimization and lightning_private.is_accumulating(trainer):
            for optimizer in callbacks.ours_among(trainer.optimizers):
                self._backward.enter_context(optimizer.accumulating())

    def on_after_backward(self, trainer: Trainer, module: LightningModule) -> None:
        self._backward.close()

    def on_before_optimizer_step(
        self, trainer: Trainer, module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        """Spares GradScaler its wait for the GPU, unless Lightning may still be asked to clip."""
        if _scaler_of(trainer) is None:
            return
        if isinstance(optimizer, FusedOptimizer) and optimizer in self._run.optimizers:
            may_clip = trainer.gradient_clip_val or self._has_users_hook_before_step(
                trainer, module
            )
            core_of(optimizer).scaler.note_unscaled_by_lightning(is_done=not may_clip)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        """Logs the rate of each optimizer whose manifest has a schedule, and any `norms`."""
        self._run.end_batch()
        # To read a report is to wait for a GPU, so that is left until the trainer logs.
        if not (trainer.loggers and _is_time_to_log(trainer, module)):
            return
        optimizers = callbacks.ours_among(trainer.optimizers)
        for optimizer in optimizers:
            if norms := norms_to_log(optimizer, module):
                module.log_dict(norms)
        for number, optimizer in enumerate(filter(has_schedule, optimizers)):
            if optimizer.report and optimizer.report.lr is not None:
                module.log(f"lr-{number}" if number else "lr", optimizer.report.lr)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._validation.enter_context(self._run.evaluated())

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._validation.close()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._run.end_batch()
        self._run.enter_eval_mode()

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Gives the trainer back its own settings, and leaves the module with the average."""
        self._run.end_batch()
        self._validation.close()
        self._backward.close()
        self._fit.close()
        run, self._run = self._run, Run()
        if run.optimizers:
            run.enter_eval_mode()
            # The hooks that follow this one may still call `train()`.
            self._stage.enter_context(run.keeping_mode())
            final_weights.leave_average(module, run.optimizers)

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        # The error at hand may be that the optimizer's state does not fit.
        with contextlib.suppress(OptgraphError):
            self.on_fit_end(trainer, module)
        self._stage.close()

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Adds the trained weights, and marks the optimizers' states as useless without them."""
        if self._run.optimizers:
            weights = final_weights.trained_weights(module, trainer.optimizers)
        else:
            weights = final_weights.weights_set_aside(module)
        checkpoint[_TRAINED_WEIGHTS] = weights
        if weights:
            states = checkpoint.get("optimizer_states", ())
            for optimizer, state in zip(trainer.optimizers, states, strict=False):
                if averaging([optimizer]):
                    state[NEEDS_CALLBACK] = True

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Puts the trained weights in the place of the average, if training is to go on."""
        if trainer.state.fn == "fit":
            final_weights.restore_trained(module, checkpoint.get(_TRAINED_WEIGHTS, {}))
            for state in checkpoint.get("optimizer_states", ()):
                state.pop(NEEDS_CALLBACK, None)

    def _remove_schedulers(
        self, trainer: Trainer, module: LightningModule, optimizers: list[FusedOptimizer]
    ) -> None:
        """Takes from the trainer the scheduler of each optimizer that has its own schedule."""
        for config in list(trainer.lr_scheduler_configs):
            optimizer = config.scheduler.optimizer
            if not (isinstance(optimizer, FusedOptimizer) and optimizer in optimizers):
                continue
            if has_schedule(optimizer):
                if not module.automatic_optimization:
                    raise OptgraphError(
                        "the manifest has a `schedule` and the module a scheduler; drop one of them"
                    )
                warn("the module's scheduler is ignored, since the manifest has its own schedule")
                trainer.lr_scheduler_configs.remove(config)
                self._fit.enter_context(scheduler_switched_off(optimizer))

    def _settle_clip(
        self, trainer: Trainer, module: LightningModule, optimizers: list[FusedOptimizer]
    ) -> None:
        """Turns Lightning's clip off if the optimizer clips, and refuses it with `in_backward`."""
        limit = trainer.gradient_clip_val
        if limit and callbacks.takes_over_clip(optimizers[0], _CLIP_SETTING, limit, default=None):
            self._fit.enter_context(overridden(trainer, _CLIP_SETTING, None))
        scaler = _scaler_of(trainer)
        for optimizer in optimizers:
            callbacks.prepare_in_backward(
                optimizer, _CLIP_SETTING, trainer.gradient_clip_val, scaler
            )

        def refuse_in_backward(clipped: torch.optim.Optimizer, limit: float | None) -> None:
            optimizer = callbacks.unwrapped(clipped)
            if optimizer in optimizers:
                callbacks.refuse_clip_in_backward(optimizer, _CLIP_SETTING, limit)

        if any(optimizer.in_backward for optimizer in optimizers):
            self._fit.enter_context(lightning_private.before_clipping(module, refuse_in_backward))

    def _has_users_hook_before_step(self, trainer: Trainer, module: LightningModule) -> bool:
        """Whether code of the user's, which might clip, runs between the unscaling and the step."""
        hooks = [module.configure_gradient_clipping, module.on_before_optimizer_step]
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback is not self:
                hooks.append(callback.on_before_optimizer_step)
        return not all(map(lightning_private.is_lightnings, hooks))


def _scaler_of(trainer: Trainer) -> torch.amp.GradScaler | None:
    return getattr(trainer.precision_plugin, "scaler", None)


def _refuse_sharding(trainer: Trainer, module: LightningModule) -> None:
    """Raises an error if no rank holds the whole model, whose average a checkpoint must have."""
    strategy = type(trainer.strategy).__name__
    if "FSDP" in strategy or "DeepSpeed" in strategy or any(map(is_sharded, module.parameters())):
        raise OptgraphError(
            f"OptgraphCallback cannot save an average under {strategy}; "
            "leave it out, and evaluate and save inside optimizer.ema.applied()"
        )


def _is_time_to_log(trainer: Trainer, module: LightningModule) -> bool:
    """Whether the loggers get this batch's metrics, or it is the last of an epoch or of the run."""
    if not module.automatic_optimization:
        steps = trainer.fit_loop.total_batch_idx + 1
    elif lightning_private.is_accumulating(trainer):
        return False
    else:
        steps = trainer.global_step
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    is_due = interval > 0 and steps % interval == 0
    batches_done = trainer.fit_loop.batch_idx + 1
    ends_epoch = trainer.is_last_batch or batches_done == trainer.num_training_batches
    ends_run = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    return is_due or ends_epoch or ends_run

"""A callback for Lightning, installed as `lightning` or as `pytorch_lightning`."""

import contextlib
import importlib
import importlib.util
from typing import Any

from optgraph.base.errors import OptgraphError, warn
from optgraph.torch import versions as _versions
from optgraph.torch.checkpoint.saving import NEEDS_CALLBACK
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.optimizer import FusedOptimizer
from optgraph.torch.trainers import callbacks as _callbacks
from optgraph.torch.trainers.callbacks import averaging, has_schedule
from optgraph.torch.trainers.evaluation import Run

__all__ = ["OptgraphCallback"]

# In a checkpoint: the weights that training goes on from, where `state_dict` has averages.
_WEIGHTS = "optgraph_weights"
# Each of the two packages accepts only its own class, and `lightning` brings both.
_BASES: Any = [
    importlib.import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _BASES:
    raise ModuleNotFoundError("this callback needs: pip install lightning", name="lightning")


def _is_time_to_log(trainer: Any, module: Any) -> bool:
    """Whether the loggers get this batch's metrics, or it is the last of an epoch or of the run."""
    if not module.automatic_optimization:
        batches = trainer.fit_loop.total_batch_idx + 1
    elif trainer.fit_loop._should_accumulate():
        return False
    else:
        batches = trainer.global_step
    interval = trainer.log_every_n_steps
    is_last = trainer.is_last_batch or 0 <= trainer.max_steps <= trainer.global_step
    is_last = is_last or trainer.fit_loop.batch_idx + 1 == trainer.num_training_batches
    return bool(is_last or trainer.should_stop or (interval and batches % interval == 0))


class OptgraphCallback(*_BASES):  # type: ignore[misc]
    """Use as `Trainer(callbacks=[OptgraphCallback()])`.

    The trainer then validates on the optimizer's EMA, and leaves the clip and the schedule to an
    optimizer that has them. A checkpoint's `state_dict` is the averaged model, and beside it are
    the weights that training goes on from. When `fit` ends, the module holds the average.
    A schedule-free optimizer is validated, saved and left in `eval()` mode.
    """

    def __init__(self) -> None:
        self._validation, self._fit = contextlib.ExitStack(), contextlib.ExitStack()
        self._micro_batch, self._stage = contextlib.ExitStack(), contextlib.ExitStack()
        # It has the optimizers only during `fit`.
        self._run = Run()

    def __reduce__(self) -> Any:
        """A process that is spawned has a run of its own."""
        return type(self), ()

    def state_dict(self) -> dict[str, Any]:
        """Not empty, so that Lightning warns of a resume without this callback."""
        return {"format": 1}

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        for package in {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}:
            if package in _versions.LEAST:
                _versions.require(package)
        if stage != "fit":
            # The user's hooks for validation would take the finished module back to train mode.
            finished = Run([x for x in trainer.optimizers if isinstance(x, FusedOptimizer)])
            self._stage.enter_context(finished.in_eval_mode())

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._stage.close()

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        optimizers, strategy = _callbacks.ours_among(trainer.optimizers), type(trainer.strategy)
        is_split = any(kind in strategy.__name__ for kind in ("FSDP", "DeepSpeed"))
        if averaging(optimizers) and (is_split or any(map(is_sharded, module.parameters()))):
            raise OptgraphError(
                f"OptgraphCallback cannot save an average under {strategy.__name__}; "
                "leave it out, and evaluate and save inside optimizer.ema.applied()"
            )
        for config in list(trainer.lr_scheduler_configs):
            optimizer = config.scheduler.optimizer
            if optimizer in optimizers and has_schedule(optimizer):
                if not module.automatic_optimization:
                    raise OptgraphError(
                        "the manifest has a `schedule` and the module a scheduler; drop one of them"
                    )
                warn("the module's scheduler is ignored, since the manifest has its own schedule")
                trainer.lr_scheduler_configs.remove(config)
                _callbacks.undo_scheduler(optimizer)
        limit = trainer.gradient_clip_val
        if limit and _callbacks.takes_over_clip(optimizers[0], "gradient_clip_val", limit, None):
            _callbacks.replace_for_now(self._fit, trainer, "gradient_clip_val", None)
        for optimizer in optimizers:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            limit = trainer.gradient_clip_val
            _callbacks.prepare_in_backward(optimizer, "gradient_clip_val", limit, scaler)

        def clip_gradients(
            optimizer: Any, gradient_clip_val: Any = None, *more: Any, **options: Any
        ) -> None:
            if (own := _callbacks.unwrapped(optimizer)) in optimizers and gradient_clip_val:
                _callbacks.prepare_in_backward(own, "gradient_clip_val", gradient_clip_val, None)
            clip(optimizer, gradient_clip_val, *more, **options)

        if any(optimizer.in_backward for optimizer in optimizers):
            clip = module.clip_gradients
            _callbacks.replace_for_now(self._fit, module, "clip_gradients", clip_gradients)

        def save_average(*arguments: Any, **options: Any) -> None:
            with self._run.evaluated():
                save(*arguments, **options)

        # Callbacks hear nothing of a checkpoint of the weights alone.
        save = trainer.save_checkpoint
        _callbacks.replace_for_now(self._fit, trainer, "save_checkpoint", save_average)
        _callbacks.take_up_training(module)
        self._run = Run(optimizers)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        _callbacks.refuse_outdated(trainer.optimizers, module)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self._run.begin_batch()

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if module.automatic_optimization and trainer.fit_loop._should_accumulate():
            for optimizer in _callbacks.ours_among(trainer.optimizers):
                self._micro_batch.enter_context(optimizer.accumulating())

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self._micro_batch.close()

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._run.end_batch()
        # To read a report is to wait for a GPU, so that is left until the trainer logs.
        if not (trainer.loggers and _is_time_to_log(trainer, module)):
            return
        ours = _callbacks.ours_among(trainer.optimizers)
        for number, optimizer in enumerate(x for x in ours if has_schedule(x)):
            if optimizer.report and optimizer.report.lr is not None:
                module.log(f"lr-{number}" if number else "lr", optimizer.report.lr)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._validation.enter_context(self._run.evaluated())

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._validation.close()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._run.end_batch()
        self._run.enter_eval_mode()

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._run.end_batch()
        self._validation.close()
        self._micro_batch.close()
        self._fit.close()
        run, self._run = self._run, Run()
        if run.optimizers:
            run.enter_eval_mode()
            # The hooks that follow this one may still call `train()`.
            self._stage.enter_context(run.keeping_mode())
            _callbacks.leave_average(module, run.optimizers)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        # The error at hand may be that the optimizer's state does not fit.
        with contextlib.suppress(OptgraphError):
            self.on_fit_end(trainer, module)
        self._stage.close()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_WEIGHTS] = (
            _callbacks.trained_weights(module, trainer.optimizers)
            if self._run.optimizers
            else _callbacks.weights_set_aside(module)
        )
        if checkpoint[_WEIGHTS]:
            for optimizer, saved in zip(
                trainer.optimizers, checkpoint.get("optimizer_states", ()), strict=False
            ):
                if averaging([optimizer]):
                    saved[NEEDS_CALLBACK] = True

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            _callbacks.take_up_training(module, checkpoint.get(_WEIGHTS, {}))
            for saved in checkpoint.get("optimizer_states", ()):
                saved.pop(NEEDS_CALLBACK, None)

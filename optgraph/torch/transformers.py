"""A callback for transformers' `Trainer`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from optgraph.errors import OptgraphError, brief
from optgraph.torch._callbacks import Run, takes_over_clip, undo_scheduler, unwrapped
from optgraph.torch._state import warn

__all__ = ["OptgraphCallback"]

# Two levels down, or a resume would load an averaged adapter as one more adapter.
_AVERAGE = Path("ema", "model")
_TRAINERS_CLIP = 1.0


class OptgraphCallback(TrainerCallback):  # type: ignore[misc]
    """Use as `trainer.add_callback(OptgraphCallback(trainer))`.

    The trainer then evaluates, predicts and saves with the optimizer's EMA, and leaves the clip
    and the schedule to an optimizer that has them. A checkpoint holds the weights that training
    goes on from, and the averaged model in its folder `ema/model`.
    """

    def __init__(self, trainer: Any) -> None:
        if not hasattr(trainer, "evaluation_loop"):
            raise OptgraphError(f"expected a transformers.Trainer, got {brief(trainer)}")
        self._trainer, self._run = trainer, Run()
        self._own_clip: float | None = None
        # The trainer has no event before an evaluation, and none that names a checkpoint's folder.
        self._evaluate, self._save = trainer.evaluation_loop, trainer.save_model

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer, self._run = self._trainer, Run.start([given["optimizer"]])
        (optimizer,) = self._run.optimizers
        if self._run.averaging and trainer.is_fsdp_enabled and args.load_best_model_at_end:
            raise OptgraphError(
                "under FSDP, load_best_model_at_end cannot load an average; turn it off, and open "
                f"the folder {_AVERAGE} of trainer.state.best_model_checkpoint afterwards"
            )
        if optimizer._spec.schedule:
            self._hold_still(unwrapped(given["lr_scheduler"], "scheduler"), args)
        if args.max_grad_norm and takes_over_clip(
            optimizer, "max_grad_norm", args.max_grad_norm, _TRAINERS_CLIP
        ):
            self._own_clip, args.max_grad_norm = args.max_grad_norm, 0.0
        trainer.evaluation_loop = self._on_average(self._evaluate)
        trainer.save_model = self._save_model

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        (optimizer,) = self._run.optimizers
        scheduler, report = unwrapped(given["lr_scheduler"], "scheduler"), optimizer.report
        if optimizer._spec.schedule and report and report.lr is not None:
            # What the trainer logs.
            scheduler._last_lr = [report.lr] * len(optimizer.param_groups)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._own_clip is not None:
            args.max_grad_norm, self._own_clip = self._own_clip, None
        best = state.best_model_checkpoint
        if self._run.averaging and args.load_best_model_at_end and best:
            # It was the average that scored best.
            self._trainer._load_from_checkpoint(str(best / _AVERAGE))
            self._run = Run()
        self._run.end()

    def _hold_still(self, scheduler: Any, args: Any) -> None:
        if not isinstance(scheduler, LambdaLR):
            raise OptgraphError(
                f"the manifest has a `schedule` and the trainer a {type(scheduler).__name__}; "
                "drop one of the two"
            )
        kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
        is_default = self._trainer._created_lr_scheduler and kind in ("linear", "constant")
        if args.warmup_steps or not is_default:
            warn("the trainer's schedule is ignored, since the manifest has its own")
        scheduler.lr_lambdas = [lambda step: 1.0] * len(scheduler.lr_lambdas)
        undo_scheduler(self._run.optimizers[0])

    def _on_average(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def averaged(*arguments: Any, **options: Any) -> Any:
            with self._run.averaged():
                return function(*arguments, **options)

        return averaged

    def _save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        trainer = self._trainer
        is_checkpoint = _internal_call and trainer.is_in_train and output_dir is not None
        if not is_checkpoint:
            self._on_average(self._save)(output_dir, _internal_call)
            return
        self._save(output_dir, _internal_call)
        if self._run.averaging:
            folder = str(Path(str(output_dir), _AVERAGE))
            with self._run.averaged():
                if trainer.is_fsdp_enabled:  # whose sharded checkpoints `save_model` leaves out
                    trainer._save(folder, trainer.accelerator.get_state_dict(trainer.model))
                else:
                    self._save(folder, _internal_call)

"""A callback for transformers' `Trainer`."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from optgraph.base.errors import OptgraphError, brief, warn
from optgraph.torch import versions as _versions
from optgraph.torch.distributed.fsdp import is_flattened
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.optimizer import FusedOptimizer, core_of
from optgraph.torch.trainers import callbacks as _callbacks
from optgraph.torch.trainers.callbacks import averaging, has_schedule, unwrapped
from optgraph.torch.trainers.evaluation import Run

__all__ = ["OptgraphCallback"]

# Two levels down, or a resume would load an averaged adapter as one more adapter.
_AVERAGE = Path("ema", "model")
_TRAINERS_CLIP, _TRAINERS_RATE = 1.0, 5e-5
# transformers 5 has only the second.
_WARM_UPS = ("warmup_ratio", "warmup_steps")


class OptgraphCallback(TrainerCallback):  # type: ignore[misc]
    """Use as `trainer.add_callback(OptgraphCallback(trainer))`.

    The trainer then evaluates on the optimizer's EMA, and leaves the clip and the schedule to an
    optimizer that has them. A checkpoint holds the weights that training goes on from, and the
    averaged model in its folder `ema/model`. When training ends, the model holds the average.
    A schedule-free optimizer is evaluated, saved and left in `eval()` mode.
    """

    def __init__(self, trainer: Any) -> None:
        if not hasattr(trainer, "evaluation_loop"):
            raise OptgraphError(f"expected a transformers.Trainer, got {brief(trainer)}")
        _versions.require("transformers")
        _versions.require("accelerate")
        self._trainer = trainer
        # It has the optimizer only during training.
        self._run = Run()
        self._training = contextlib.ExitStack()
        # The trainer has no event before an evaluation, for a checkpoint's folder, or for an error.
        self._wrap("evaluation_loop", self._evaluated)
        self._wrap("_load_best_model", self._load_best_model)
        self._wrap("_save_checkpoint", self._in_eval_mode)
        self._wrap("save_model", self._save_model)
        self._wrap("train", self._train)
        self._wrap("training_step", self._training_step)
        self._wrap("log", self._log)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer, (optimizer,) = self._trainer, _callbacks.ours_among([given["optimizer"]])
        _callbacks.refuse_outdated([optimizer], trainer.model)
        if averaging([optimizer]) and trainer.is_fsdp_enabled and args.load_best_model_at_end:
            raise OptgraphError(
                "under FSDP, load_best_model_at_end cannot load an average; turn it off, and open "
                f"the folder {_AVERAGE} of trainer.state.best_model_checkpoint afterwards"
            )
        if has_schedule(optimizer):
            self._hold_still(unwrapped(given["lr_scheduler"], "scheduler"), args)
            _callbacks.undo_scheduler(optimizer)
        self._warn_of_unused_numbers(optimizer, args)
        limit = args.max_grad_norm
        if _callbacks.takes_over_clip(optimizer, "max_grad_norm", limit, _TRAINERS_CLIP):
            limit = 0
        _callbacks.prepare_in_backward(
            optimizer, "max_grad_norm", limit, trainer.accelerator.scaler
        )
        if not limit:
            self._replace_clip(optimizer)
        _callbacks.take_up_training(trainer.model)
        self._run = Run([optimizer])

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._run.end_batch()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        run, self._run = self._run, Run()
        run.enter_eval_mode()
        # The callbacks that follow this one may still call `train()`.
        self._training.enter_context(run.keeping_mode())
        best = state.best_model_checkpoint
        if averaging(run.optimizers) and args.load_best_model_at_end and best:
            # It was the average that scored best.
            self._trainer._load_from_checkpoint(str(best / _AVERAGE))
        else:
            _callbacks.leave_average(self._trainer.model, run.optimizers)

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        own = getattr(self._trainer, name)
        setattr(self._trainer, name, functools.update_wrapper(functools.partial(around, own), own))

    def _train(self, train: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return train(*arguments, **options)
        finally:
            self._run = Run()
            self._training.close()

    def _training_step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._run.begin_batch()
        if self._trainer.accelerator.sync_gradients or not self._run.optimizers:
            return step(*arguments, **options)
        with self._run.optimizers[0].accumulating():
            return step(*arguments, **options)

    def _replace_clip(self, optimizer: FusedOptimizer) -> None:
        """Where the trainer is not to clip, its calls for the norm must leave the gradients alone.

        Even a clip to infinity writes to all of them, and makes them NaN if one is infinite.
        """
        trainer, accelerator = self._trainer, self._trainer.accelerator
        if trainer.is_deepspeed_enabled:
            return  # DeepSpeed measures and clips by itself.
        clip = accelerator.clip_grad_norm_

        def measure(parameters: Iterable[torch.Tensor]) -> torch.Tensor | None:
            if optimizer.in_backward or core_of(optimizer).spec.computes_norm:
                return None  # `_log` takes it from the report.
            return _norm_of_gradients(accelerator, list(parameters))

        def clip_grad_norm_(
            parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
        ) -> Any:
            if max_norm in (trainer.args.max_grad_norm, math.inf) and norm_type == 2:
                return measure(parameters)
            return clip(parameters, max_norm, norm_type)

        if hasattr(trainer, "_get_grad_norm"):  # Newer versions have a method for each use.
            replace = functools.partial(_callbacks.replace_for_now, self._training, trainer)
            replace("_clip_grad_norm", lambda model: None)
            replace("_get_grad_norm", lambda model, grad_norm=None: measure(model.parameters()))
        else:
            _callbacks.replace_for_now(
                self._training, accelerator, "clip_grad_norm_", clip_grad_norm_
            )

    def _log(
        self, log: Callable[..., None], logs: dict[str, Any], *more: Any, **options: Any
    ) -> None:
        """To read a report is to wait for a GPU, so that is left until the trainer logs."""
        for optimizer in self._run.optimizers:
            report = optimizer.report
            lacks_norm = "loss" in logs and "grad_norm" not in logs
            if lacks_norm and report and report.grad_norm is not None:
                logs["grad_norm"] = report.grad_norm
            is_our_rate = "learning_rate" in logs and has_schedule(optimizer)
            if is_our_rate and report and report.lr is not None:
                logs["learning_rate"] = report.lr
        log(logs, *more, **options)

    def _load_best_model(self, load: Callable[[], None]) -> None:
        """Its weights are those of `eval()`, and a later change of mode would move them."""
        self._run.enter_eval_mode()
        self._training.enter_context(self._run.keeping_mode())
        load()

    def _in_eval_mode(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._run.in_eval_mode():
            return function(*arguments, **options)

    def _evaluated(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._run.evaluated():
            return function(*arguments, **options)

    def _save_model(
        self, save: Callable[..., None], output_dir: Any = None, _internal_call: bool = False
    ) -> None:
        if not _internal_call or output_dir is None:  # and so no checkpoint
            self._evaluated(save, output_dir, _internal_call)
            return
        save(output_dir, _internal_call)
        if averaging(self._run.optimizers):
            trainer, folder = self._trainer, str(Path(output_dir, _AVERAGE))
            with self._run.evaluated():
                if trainer.is_fsdp_enabled:  # whose sharded checkpoints `save_model` leaves out
                    trainer._save(folder, trainer.accelerator.get_state_dict(trainer.model))
                else:
                    save(folder, _internal_call)

    def _warn_of_unused_numbers(self, optimizer: FusedOptimizer, args: Any) -> None:
        """The trainer passes its weight decay to an optimizer's class, but not its rate."""
        rates = [x.get("initial_lr", x["lr"]) for x in optimizer.param_groups]
        if args.learning_rate not in (_TRAINERS_RATE, optimizer.defaults.get("lr"), *rates):
            warn(
                f"TrainingArguments' learning_rate of {args.learning_rate:g} is ignored, and the "
                f"optimizer's own is {float(rates[0]):g}; give the rate to the optimizer as `lr`"
            )
        given = self._trainer.optimizer_cls_and_kwargs
        settings = given[1] if given else {}
        if settings.get("weight_decay", args.weight_decay) != args.weight_decay:
            warn(
                f"the optimizer's weight_decay of {settings['weight_decay']:g} is ignored, since "
                f"the trainer replaces it by {args.weight_decay:g}; set it in TrainingArguments"
            )

    def _hold_still(self, scheduler: Any, args: Any) -> None:
        """Only the trainer's default schedule gives way. One that the user chose is not dropped."""
        kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
        if not (isinstance(scheduler, LambdaLR) and self._trainer._created_lr_scheduler):
            chosen = f"a {type(scheduler).__name__}"
        elif kind not in ("linear", "constant"):
            chosen = f"lr_scheduler_type={kind!r}"
        elif key := next((key for key in _WARM_UPS if getattr(args, key, None)), None):
            chosen = f"{key}={getattr(args, key):g}"
        else:
            scheduler.lr_lambdas = [lambda step: 1.0] * len(scheduler.lr_lambdas)
            return
        raise OptgraphError(
            f"the manifest has a `schedule` and the trainer {chosen}; drop one of the two"
        )


def _norm_of_gradients(accelerator: Any, parameters: list[torch.Tensor]) -> torch.Tensor | None:
    """None under FSDP1, where a rank's gradients are only a part, and nothing says which."""
    if any(map(is_flattened, parameters)):
        return None
    accelerator.unscale_gradients()
    by_mesh = collections.defaultdict[object, list[torch.Tensor]](list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter.grad, "device_mesh", None)].append(parameter.grad)
    norms = map(torch.nn.utils.get_total_norm, by_mesh.values())
    return torch.nn.utils.get_total_norm([x.full_tensor() if is_sharded(x) else x for x in norms])

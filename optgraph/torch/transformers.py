"""`attach`, which gives transformers' `Trainer` our optimizer, and the callback behind it."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from optgraph.base.errors import OptgraphError, brief, warn
from optgraph.language.definition import Definition
from optgraph.manifest.resolve import ManifestSource
from optgraph.torch import versions
from optgraph.torch.aliases import StateDict
from optgraph.torch.checkpoint.loading import resume_decays
from optgraph.torch.distributed.fsdp import is_flattened
from optgraph.torch.memory.tensors import is_sharded
from optgraph.torch.optimizer import FusedOptimizer, core_of
from optgraph.torch.stepping.schedulers import scheduler_switched_off
from optgraph.torch.trainers import callbacks, final_weights, transformers_private
from optgraph.torch.trainers.attach.replacement import Replacement, refuse_other_optimizer
from optgraph.torch.trainers.callbacks import averaging, has_schedule, unwrapped
from optgraph.torch.trainers.evaluation import Run
from optgraph.torch.trainers.logged_norms import norms_to_log
from optgraph.torch.trainers.overrides import overridden

__all__ = ["OptgraphCallback", "attach"]

_Result = TypeVar("_Result")
# Two levels below a checkpoint, or a resume would load an averaged adapter as one more adapter.
_AVERAGE_FOLDER = Path("ema", "model")
# The defaults of `TrainingArguments`.
_DEFAULT_CLIP, _DEFAULT_RATE = 1.0, 5e-5
# transformers 5 has only the second.
_WARM_UP_SETTINGS = ("warmup_ratio", "warmup_steps")


def attach(
    trainer: Trainer, optimizer: Definition | ManifestSource = "adamw", **settings: object
) -> None:
    """Has a `Trainer`, or any subclass of it, train with one fused step. Call it before `train`.

    The optimizer is made when the trainer would make its own. `TrainingArguments` gives the rate,
    the betas, `eps`, the weight decay with its groups, the clip and the schedule. A matrix rule
    such as Muon takes the hidden layers, and AdamW the rest. All that `OptgraphCallback` does is
    done too.

    Args:
        trainer: A trainer that has not been given an optimizer.
        optimizer: A kind such as "muon", a rule of your own, or a manifest as a dict or a path.
        **settings: Arguments of that kind's class in `optgraph.torch`, such as `ema_decay`,
            `precision` or `momentum`. They win over `TrainingArguments`.
    """
    _require_trainer(trainer)
    if any(isinstance(x, OptgraphCallback) for x in transformers_private.callbacks_of(trainer)):
        raise OptgraphError("this trainer has been attached already, or has an OptgraphCallback")
    refuse_other_optimizer(trainer)
    trainer.add_callback(_AttachedCallback(trainer, Replacement(optimizer, settings)))


class OptgraphCallback(TrainerCallback):  # type: ignore[misc]
    """Fits a `Trainer` to an optimizer of ours that you have given it. `attach` needs none.

    Add it as `trainer.add_callback(OptgraphCallback(trainer))`.

    The trainer then evaluates on the optimizer's EMA, and leaves the clip and the schedule to an
    optimizer that has them. A checkpoint holds the weights that training goes on from, and the
    averaged model in its folder `ema/model`. When training ends, the model holds the average.
    A schedule-free optimizer is evaluated, saved and left in `eval()` mode.

    Args:
        trainer: The trainer to which this callback is added.
    """

    def __init__(self, trainer: Trainer) -> None:
        _require_trainer(trainer)
        if any(
            isinstance(x, _AttachedCallback) for x in transformers_private.callbacks_of(trainer)
        ):
            raise OptgraphError("this trainer has been attached, so it needs no OptgraphCallback")
        self._trainer = trainer
        # It has the optimizer only during training.
        self._run = Run()
        # Undoes what was set up for training, when `train()` returns or raises.
        self._training = contextlib.ExitStack()
        # Those of the micro-batches since the last step. The trainer has scaled them to be summed.
        self._losses: list[torch.Tensor] = []
        transformers_private.wrap_methods(
            trainer,
            train=self._train,
            training_step=self._training_step,
            evaluation_loop=self._evaluation_loop,
            save_checkpoint=self._save_checkpoint,
            save_model=self._save_model,
            load_best_model=self._load_best_model,
            load_optimizer=self._load_optimizer,
            log=self._log,
        )

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        """Checks the trainer's settings, and leaves the schedule and the clip to the optimizer."""
        trainer = self._trainer
        (optimizer,) = callbacks.ours_among([given["optimizer"]])
        callbacks.refuse_outdated([optimizer], trainer.model)
        if averaging([optimizer]) and trainer.is_fsdp_enabled and args.load_best_model_at_end:
            raise OptgraphError(
                "under FSDP, load_best_model_at_end cannot load an average; turn it off, and open "
                f"the folder {_AVERAGE_FOLDER} of trainer.state.best_model_checkpoint afterwards"
            )
        if has_schedule(optimizer):
            _make_constant(unwrapped(given["lr_scheduler"], "scheduler"), trainer, args)
            self._training.enter_context(scheduler_switched_off(optimizer))
        self._settle_arguments(optimizer, args)
        if callbacks.reads_loss(optimizer):
            self._training.callback(optimizer.register_step_pre_hook(self._add_loss).remove)
        self._losses.clear()
        final_weights.restore_trained(trainer.model)
        self._run = Run([optimizer])

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        self._run.end_batch()
        self._losses.clear()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        """Leaves the model with the weights to evaluate."""
        run, self._run = self._run, Run()
        run.enter_eval_mode()
        # The callbacks that follow this one may still call `train()`.
        self._training.enter_context(run.keeping_mode())
        best = state.best_model_checkpoint
        if averaging(run.optimizers) and args.load_best_model_at_end and best:
            # It was the average that scored best.
            transformers_private.load_weights(self._trainer, Path(best, _AVERAGE_FOLDER))
        else:
            final_weights.leave_average(self._trainer.model, run.optimizers)

    def _settle_arguments(self, optimizer: FusedOptimizer, args: TrainingArguments) -> None:
        _warn_of_ignored_settings(optimizer, self._trainer, args)
        self._settle_clip(optimizer, args.max_grad_norm)

    def _settle_clip(self, optimizer: FusedOptimizer, limit: float | None) -> None:
        """Keeps the trainer away from the gradients, unless it is the one that must clip them."""
        trainer = self._trainer
        if callbacks.takes_over_clip(optimizer, "max_grad_norm", limit, _DEFAULT_CLIP):
            limit = None
        callbacks.prepare_in_backward(optimizer, "max_grad_norm", limit, trainer.accelerator.scaler)
        # DeepSpeed measures and clips by itself.
        if not limit and not trainer.is_deepspeed_enabled:
            measure = functools.partial(_norm_to_log, optimizer, trainer)
            self._training.enter_context(
                transformers_private.measuring_instead_of_clipping(trainer, measure)
            )

    def _add_loss(
        self, optimizer: object, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Gives a step the loss, for a rule or a guard that reads it. The trainer passes none."""
        return arguments, {"loss": sum(self._losses)} | options

    # Each of the methods below wraps the trainer's of the same name, which it is given first.

    def _train(
        self, train: Callable[..., _Result], *arguments: object, **options: object
    ) -> _Result:
        """Trains, and cleans up even after an error, of which a callback is not told."""
        try:
            return train(*arguments, **options)
        finally:
            self._run = Run()
            self._training.close()

    def _training_step(
        self, step: Callable[..., torch.Tensor], *arguments: object, **options: object
    ) -> torch.Tensor:
        """Runs one micro-batch. Only the last of a step may step during its backward."""
        self._run.begin_batch()
        if not self._run.optimizers:
            return step(*arguments, **options)
        is_last = self._trainer.accelerator.sync_gradients
        with contextlib.nullcontext() if is_last else self._run.optimizers[0].accumulating():
            self._losses.append(step(*arguments, **options))
        return self._losses[-1]

    def _evaluation_loop(
        self, evaluate: Callable[..., _Result], *arguments: object, **options: object
    ) -> _Result:
        with self._run.evaluated():
            return evaluate(*arguments, **options)

    def _save_checkpoint(
        self, save: Callable[..., _Result], *arguments: object, **options: object
    ) -> _Result:
        with self._run.in_eval_mode():
            return save(*arguments, **options)

    def _save_model(
        self, save: Callable[[str | None], None], folder: str | None, is_checkpoint: bool
    ) -> None:
        """Saves the average. A checkpoint gets the trained weights, with the average below them."""
        if folder is None or not is_checkpoint:
            with self._run.evaluated():
                save(folder)
            return
        save(folder)
        if averaging(self._run.optimizers):
            average_folder = str(Path(folder, _AVERAGE_FOLDER))
            with self._run.evaluated():
                if self._trainer.is_fsdp_enabled:
                    transformers_private.save_gathered_model(self._trainer, average_folder)
                else:
                    save(average_folder)

    def _load_best_model(self, load: Callable[[], None]) -> None:
        """Loads weights that were saved in eval mode, which a later change of mode would move."""
        self._run.enter_eval_mode()
        self._training.enter_context(self._run.keeping_mode())
        load()

    def _load_optimizer(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        """Lets go of the unused state that accelerate has made, before the saved one is read."""
        trainer, optimizer = self._trainer, unwrapped(self._trainer.optimizer)
        # Those two load into the tensors that are there.
        is_replaced = checkpoint and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
        if is_replaced and isinstance(optimizer, FusedOptimizer):
            states = core_of(optimizer).states
            if not any(state.get("step", 1) for state in states.values() if state):
                states.clear()
        load(checkpoint)

    def _log(
        self, log: Callable[..., None], logs: dict[str, float], *more: object, **options: object
    ) -> None:
        """Adds the optimizer's norms and rate to an entry of the log."""
        # To read a report is to wait for a GPU, so that is left until the trainer logs.
        for optimizer in self._run.optimizers:
            report = optimizer.report
            lacks_norm = "loss" in logs and "grad_norm" not in logs
            if lacks_norm and report and report.grad_norm is not None:
                logs["grad_norm"] = report.grad_norm
            is_our_rate = "learning_rate" in logs and has_schedule(optimizer)
            if is_our_rate and report and report.lr is not None:
                logs["learning_rate"] = report.lr
        log(logs, *more, **options)
        for optimizer in self._run.optimizers:
            if "loss" in logs and (norms := norms_to_log(optimizer, self._trainer.model)):
                transformers_private.log_without_printing(self._trainer, norms)


class _AttachedCallback(OptgraphCallback):
    """The callback of `attach`, which also makes the optimizer."""

    def __init__(self, trainer: Trainer, replacement: Replacement) -> None:
        super().__init__(trainer)
        self._replacement = replacement
        transformers_private.wrap_method(trainer, "create_optimizer", self._create_optimizer)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        found = unwrapped(given["optimizer"])
        if not self._replacement.has_made(found):
            raise OptgraphError(
                f"the trainer has made a {type(found).__name__} without its create_optimizer, "
                "which attach replaces; remove the `optimizer` of DeepSpeed's configuration, or "
                "have your subclass call that method"
            )
        super().on_train_begin(args, state, control, **given)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        """Keeps the fused clip in line with what other callbacks have changed."""
        for optimizer in self._run.optimizers:
            self._replacement.refuse_unfrozen(optimizer, self._trainer.model)
            self._replacement.follow_limit(optimizer, args.max_grad_norm)

    def _settle_arguments(self, optimizer: FusedOptimizer, args: TrainingArguments) -> None:
        limit = args.max_grad_norm
        self._replacement.follow_limit(optimizer, limit)
        if self._replacement.overrides_limit and not callbacks.has_clip(optimizer):
            if limit and limit != _DEFAULT_CLIP:
                warn(f"max_grad_norm={limit:g} is ignored, since attach has turned the clip off")
            limit = None
        self._settle_clip(optimizer, limit)

    def _create_optimizer(
        self, create: Callable[..., object], *arguments: object, **options: object
    ) -> object:
        """Makes ours in the place of the trainer's. A second `train()` keeps it, as it would."""
        trainer = self._trainer
        if not self._replacement.has_made(unwrapped(trainer.optimizer)):
            create_stock = functools.partial(create, *arguments, **options)
            trainer.optimizer = self._replacement.make(trainer, create_stock)
        return trainer.optimizer

    def _load_optimizer(self, load: Callable[[str | None], None], checkpoint: str | None) -> None:
        """Resumes with the clip, the guards, the schedule and the EMA that `attach` has now.

        A plain load would put the checkpoint's in their place, or refuse it if they differ.
        Only a decay that was assigned during the run goes on from the checkpoint.
        """
        optimizer = unwrapped(self._trainer.optimizer)

        def load_state_dict(state_dict: StateDict) -> None:
            try:
                type(optimizer).load_state_dict(optimizer, state_dict, keep_settings=True)
                resume_decays(core_of(optimizer), state_dict)
            except (OptgraphError, ValueError) as error:
                raise OptgraphError(
                    f"the optimizer of attach cannot resume from {checkpoint}: {error}. Attach "
                    "what that run had, or load only its model and start a new run"
                ) from None

        if not self._replacement.has_made(optimizer):
            load(checkpoint)  # `on_train_begin` then refuses that optimizer.
            return
        with overridden(optimizer, "load_state_dict", load_state_dict):
            super()._load_optimizer(load, checkpoint)


def _require_trainer(trainer: object) -> None:
    if not hasattr(trainer, "evaluation_loop"):
        raise OptgraphError(f"expected a transformers.Trainer, got {brief(trainer)}")
    versions.require("transformers")
    versions.require("accelerate")


def _warn_of_ignored_settings(
    optimizer: FusedOptimizer, trainer: Trainer, args: TrainingArguments
) -> None:
    """Warns of a rate or a weight decay that the user has set where it has no effect."""
    # The trainer passes its weight decay to an optimizer's class, but not its rate.
    rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    if args.learning_rate not in (_DEFAULT_RATE, optimizer.defaults.get("lr"), *rates):
        warn(
            f"TrainingArguments' learning_rate of {args.learning_rate:g} is ignored, and the "
            f"optimizer's own is {float(rates[0]):g}; give the rate to the optimizer as `lr`"
        )
    class_and_settings = trainer.optimizer_cls_and_kwargs
    settings = class_and_settings[1] if class_and_settings else {}
    if settings.get("weight_decay", args.weight_decay) != args.weight_decay:
        warn(
            f"the optimizer's weight_decay of {settings['weight_decay']:g} is ignored, since "
            f"the trainer replaces it by {args.weight_decay:g}; set it in TrainingArguments"
        )


def _make_constant(scheduler: LRScheduler, trainer: Trainer, args: TrainingArguments) -> None:
    """Has the trainer's default scheduler keep the rate. One that the user chose is an error."""
    kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    warm_ups = [key for key in _WARM_UP_SETTINGS if getattr(args, key, None)]
    if not (isinstance(scheduler, LambdaLR) and transformers_private.has_made_scheduler(trainer)):
        chosen = f"a {type(scheduler).__name__}"
    elif kind not in ("linear", "constant"):
        chosen = f"lr_scheduler_type={kind!r}"
    elif warm_ups:
        chosen = f"{warm_ups[0]}={getattr(args, warm_ups[0]):g}"
    else:
        scheduler.lr_lambdas = [lambda step: 1.0] * len(scheduler.lr_lambdas)
        return
    raise OptgraphError(
        f"the manifest has a `schedule` and the trainer {chosen}; drop one of the two"
    )


def _norm_to_log(
    optimizer: FusedOptimizer, trainer: Trainer, parameters: Iterable[torch.Tensor]
) -> torch.Tensor | None:
    """Returns the norm of the gradients without writing to them, or None if it is not to be had."""
    if optimizer.in_backward or core_of(optimizer).spec.reports_norm:
        return None  # The log takes it from the optimizer's report.
    parameters = list(parameters)
    if any(map(is_flattened, parameters)):
        return None  # Under FSDP1 a rank's gradients are only a part, and nothing says which.
    trainer.accelerator.unscale_gradients()
    by_mesh = collections.defaultdict[object, list[torch.Tensor]](list)
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            # torch takes no norm of a sparse tensor.
            values = grad.coalesce().values() if grad.is_sparse else grad
            by_mesh[getattr(grad, "device_mesh", None)].append(values)
    norms: list[Any] = [torch.nn.utils.get_total_norm(grads) for grads in by_mesh.values()]
    return torch.nn.utils.get_total_norm([x.full_tensor() if is_sharded(x) else x for x in norms])

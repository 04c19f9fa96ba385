"""All that optgraph does with transformers' `Trainer` beyond its public interface.

The module is tested with the oldest transformers that `versions.py` allows, and with the newest.

A `TrainerCallback` gets no event before an evaluation, around a save or after an error. It is not
told a checkpoint's folder, or whether a batch ends a step, and cannot add to a log entry before the
trainer stores it. So the callback wraps the methods that do these things, on its one trainer.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer

from optgraph.torch.trainers.overrides import overridden

_Measure = Callable[[Iterable[torch.Tensor]], torch.Tensor | None]


def wrap_methods(
    trainer: Trainer,
    *,
    train: Callable[..., object],
    training_step: Callable[..., object],
    evaluation_loop: Callable[..., object],
    save_checkpoint: Callable[..., object],
    save_model: Callable[..., object],
    load_best_model: Callable[..., object],
    load_optimizer: Callable[..., object],
    log: Callable[..., object],
) -> None:
    """Has the trainer call each function in the place of its method of that name.

    A function is given the trainer's own method, and then that method's arguments.
    """
    wrappers = {
        "train": train,
        "training_step": training_step,
        "evaluation_loop": evaluation_loop,
        "_save_checkpoint": save_checkpoint,
        "save_model": _telling_checkpoints_apart(save_model),
        "_load_best_model": load_best_model,
        "_load_optimizer_and_scheduler": load_optimizer,
        "log": log,
    }
    for name, wrapper in wrappers.items():
        wrap_method(trainer, name, wrapper)


def wrap_method(trainer: Trainer, name: str, wrapper: Callable[..., object]) -> None:
    """As `wrap_methods`, for one method."""
    method = getattr(trainer, name)
    setattr(trainer, name, functools.update_wrapper(functools.partial(wrapper, method), method))


def callbacks_of(trainer: Trainer) -> list[object]:
    """Returns the trainer's callbacks. Its own methods can only add and remove one."""
    return list(trainer.callback_handler.callbacks)


def _telling_checkpoints_apart(save_model: Callable[..., object]) -> Callable[..., object]:
    """Adapts a function of `(save, folder, is_checkpoint)` to the arguments of `save_model`."""

    def wrapper(
        method: Callable[..., object], output_dir: str | None = None, _internal_call: bool = False
    ) -> object:
        is_checkpoint = _internal_call and output_dir is not None
        return save_model(lambda folder: method(folder, _internal_call), output_dir, is_checkpoint)

    return wrapper


def load_weights(trainer: Trainer, folder: Path) -> None:
    """Loads the model in this folder into the trainer's, as a resume does."""
    trainer._load_from_checkpoint(str(folder))


def save_gathered_model(trainer: Trainer, folder: str) -> None:
    """Saves the whole model under FSDP, where `save_model` skips it if checkpoints are sharded."""
    trainer._save(folder, trainer.accelerator.get_state_dict(trainer.model))


def has_made_scheduler(trainer: Trainer) -> bool:
    """Whether the scheduler is from the trainer's arguments, and not one that it was given."""
    return bool(trainer._created_lr_scheduler)


@contextlib.contextmanager
def measuring_instead_of_clipping(trainer: Trainer, measure: _Measure) -> Iterator[None]:
    """Inside the block the trainer does not clip, and logs `measure(parameters)` as the norm.

    A `max_grad_norm` of 0 is not enough. Newer versions then measure the norm by a clip to
    infinity, which writes to all gradients and makes them NaN if one is infinite.
    """
    if hasattr(trainer, "_get_grad_norm"):  # Newer versions have a method for each job.
        with (
            overridden(trainer, "_clip_grad_norm", lambda model: None),
            overridden(
                trainer, "_get_grad_norm", lambda model, grad_norm=None: measure(model.parameters())
            ),
        ):
            yield
        return
    clip = trainer.accelerator.clip_grad_norm_

    def clip_grad_norm_(
        parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> object:
        is_trainers_call = max_norm in (trainer.args.max_grad_norm, math.inf) and norm_type == 2
        return measure(parameters) if is_trainers_call else clip(parameters, max_norm, norm_type)

    with overridden(trainer.accelerator, "clip_grad_norm_", clip_grad_norm_):
        yield


def log_without_printing(trainer: Trainer, entries: dict[str, float]) -> None:
    """Gives entries to TensorBoard and its kin, and spares the console and `log_history` them."""
    handler = trainer.callback_handler
    others = [x for x in handler.callbacks if not isinstance(x, PrinterCallback | ProgressCallback)]
    with overridden(handler, "callbacks", others):
        trainer.control = handler.on_log(trainer.args, trainer.state, trainer.control, entries)

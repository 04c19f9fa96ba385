"""Puts our optimizer in the place of a trainer's own.

The trainer first makes its AdamW, which costs nothing since that has no state yet. Its groups then
say what a subclass trains and with which numbers, in whichever method the subclass decides that.
"""

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from optgraph import optimizers
from optgraph.base.errors import OptgraphError, brief, checked, listing
from optgraph.format import values
from optgraph.language.definition import Definition
from optgraph.manifest.resolve import ManifestSource
from optgraph.torch.checkpoint.saved_settings import NO_LIMIT
from optgraph.torch.groups.members import parameters_of
from optgraph.torch.optimizer import FusedOptimizer, core_of
from optgraph.torch.trainers.attach import numbers
from optgraph.torch.trainers.attach.from_kind import FromKind
from optgraph.torch.trainers.attach.from_manifest import FromManifest, has_others
from optgraph.torch.trainers.callbacks import has_clip
from optgraph.torch.trainers.overrides import overridden

_LIMIT = "max_grad_norm"


class Replacement:
    """What `attach` was asked for. It makes an optimizer whenever the trainer would."""

    def __init__(self, choice: Definition | ManifestSource, given: Mapping[str, Any]) -> None:
        self._given = dict(given)
        # As in `TrainingArguments`, a limit of 0 stands for none.
        if given.get(_LIMIT) not in (None, math.inf):
            self._given[_LIMIT] = checked(_LIMIT, given[_LIMIT], values.NOT_NEGATIVE) or None
        rule = _rule_of(choice)
        if rule is None:
            assert not isinstance(choice, Definition)
            self._maker: FromKind | FromManifest = FromManifest(choice, given)
        else:
            self._maker = FromKind(rule, given)
        # Whether the optimizer's clip is the one of `TrainingArguments`.
        self._has_trainers_clip = False
        # The names of the parameters that were frozen when the last optimizer was made.
        self._frozen: set[str] = set()
        # They are held weakly, so that each trial of a search can free its state.
        self._made = weakref.WeakSet[FusedOptimizer]()

    @property
    def overrides_limit(self) -> bool:
        """Whether `attach` was given a `max_grad_norm`, even one that turns the clip off."""
        return _LIMIT in self._given

    def has_made(self, optimizer: object) -> bool:
        """Whether `make` has returned this optimizer. Another would lack the given settings."""
        return optimizer in self._made

    def make(self, trainer: Trainer, create_stock: Callable[[], object]) -> FusedOptimizer:
        """Returns our optimizer. `create_stock` sets `trainer.optimizer` to the trainer's own."""
        refuse_other_optimizer(trainer)
        args, replaced = trainer.args, self._maker.replaced_numbers
        with contextlib.ExitStack() as stack:
            for key, value in replaced.items():
                stack.enter_context(overridden(args, numbers.ARGUMENT_NAMES[key], value))
            stock = _stock_optimizer(trainer, create_stock)
            settings = self._given | self._clip_for(trainer, stock)
            optimizer = self._maker.make(stock, trainer.model, args, settings)
        _refuse_diverging_ranks(optimizer, trainer)

        passed_over = {key: getattr(args, numbers.ARGUMENT_NAMES[key]) for key in replaced}
        numbers.warn_of_unused(args, [*stock.param_groups, passed_over], optimizer.param_groups)
        # Averaged weights need statistics that were averaged with them.
        has_statistics = any(
            getattr(x, "track_running_stats", False) for x in trainer.model.modules()
        )
        if has_statistics and hasattr(optimizer, "ema"):
            optimizer.ema.include_buffers(trainer.model)
        self._frozen = {name for name, p in trainer.model.named_parameters() if not p.requires_grad}
        self._made.add(optimizer)
        return optimizer

    def refuse_unfrozen(self, optimizer: FusedOptimizer, model: torch.nn.Module) -> None:
        """Raises an error for gradients that the trainer's clip would count and ours cannot."""
        if not self._frozen:
            return
        named = model.named_parameters()
        unfrozen = {name: p for name, p in named if name in self._frozen and p.grad is not None}
        if not (unfrozen and has_clip(optimizer)):
            return
        held = set(map(id, parameters_of(optimizer.param_groups)))
        if lacking := [name for name, p in unfrozen.items() if id(p) not in held]:
            raise OptgraphError(
                f"the optimizer lacks {listing(lacking)}, which had no requires_grad when it was "
                "made, so it can neither train them nor count their gradients in its clip. To "
                "unfreeze a parameter during a run, leave it trainable when you call train(), and "
                "freeze it in a callback's on_train_begin"
            )

    def follow_limit(self, optimizer: FusedOptimizer, limit: float | None) -> None:
        """Gives a fused clip the trainer's present limit, which may change during a run."""
        core, norm = core_of(optimizer), min(_as_limit(limit), NO_LIMIT)
        if self._has_trainers_clip and core.spec.hyper.get("clip_norm") != norm:
            with core.lock:
                core.progress.loaded_numbers = {**core.progress.loaded_numbers, "clip_norm": norm}
                core.binding = None

    def _clip_for(self, trainer: Trainer, stock: torch.optim.Optimizer) -> dict[str, float]:
        """Returns the argument that fuses the trainer's clip, if the step can do the same."""
        given = self._maker.sections | {key: x for key, x in self._given.items() if x is not None}
        limit = _as_limit(trainer.args.max_grad_norm)
        if trainer.is_deepspeed_enabled and self.overrides_limit:
            raise OptgraphError(f"DeepSpeed clips by itself, so give {_LIMIT} to TrainingArguments")
        has_own_clip = self.overrides_limit or given.get("clip") is not None
        # Without a limit, the norm is only for the log, and must not stand in a setting's way.
        is_unwanted = limit == math.inf and given.get("skip_nonfinite") == "tensor"
        self._has_trainers_clip = _sees_same_gradients(stock, trainer) and not (
            has_own_clip or is_unwanted or given.get("in_backward")
        )
        return {_LIMIT: limit} if self._has_trainers_clip else {}


def refuse_other_optimizer(trainer: Trainer) -> None:
    """Raises an error if the trainer has been given an optimizer, which ours would replace."""
    kind = getattr(trainer.args.optim, "value", trainer.args.optim)
    if trainer.optimizer is not None or trainer.lr_scheduler is not None:
        problem = "has an optimizer or a scheduler already; attach before it trains, and leave out "
        problem += "`optimizers`"
    elif trainer.optimizer_cls_and_kwargs is not None:
        problem = "has optimizer_cls_and_kwargs; leave that out, and give the settings to attach"
    elif kind not in ("adamw_torch", "adamw_torch_fused"):
        problem = f"has optim={kind!r}; leave that out, and give attach a kind or a `precision`"
    else:
        return
    raise OptgraphError(f"attach makes the optimizer, but the trainer {problem}")


def _rule_of(choice: object) -> Definition | None:
    """Returns the rule that the user has chosen, or None for a manifest."""
    if isinstance(choice, Definition):
        return choice
    if isinstance(choice, str):
        is_kind = choice.lower() in optimizers.OPTIMIZERS
        is_path = bool(Path(choice).suffix) or os.path.exists(choice)  # noqa: PTH110
        return optimizers.find(choice.lower()) if is_kind or not is_path else None
    if isinstance(choice, Mapping | os.PathLike):
        return None
    raise OptgraphError(
        f"attach takes a kind such as 'muon', a function that is decorated with "
        f"@optgraph.custom.rule, or a manifest, and got {brief(choice)}"
    )


def _stock_optimizer(trainer: Trainer, create: Callable[[], object]) -> torch.optim.Optimizer:
    """Returns the AdamW that the trainer makes, and leaves the trainer without it."""
    try:
        create()
        stock, scheduler = trainer.optimizer, trainer.lr_scheduler
    finally:
        trainer.optimizer = trainer.lr_scheduler = None
    if type(stock) is not torch.optim.AdamW:
        raise OptgraphError(
            f"attach takes its settings from the trainer's torch.optim.AdamW, but this "
            f"{type(trainer).__name__} makes a {type(stock).__name__}"
        )
    if scheduler is not None:
        raise OptgraphError(
            f"this {type(trainer).__name__} makes its scheduler in create_optimizer, for the "
            "optimizer that attach replaces; make it in create_scheduler"
        )
    return stock


def _as_limit(max_grad_norm: float | None) -> float:
    return max_grad_norm if max_grad_norm and max_grad_norm > 0 else math.inf


def _sees_same_gradients(stock: torch.optim.Optimizer, trainer: Trainer) -> bool:
    """Whether a step's norm is the trainer's, which is that of the whole model and of no more."""
    # Under DeepSpeed and FSDP1, a rank has flat parts that do not say what they are parts of.
    fsdp = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    if trainer.is_deepspeed_enabled or (fsdp and getattr(fsdp, "fsdp_version", 1) == 1):
        return False
    held = parameters_of(stock.param_groups)
    return set(map(id, held)) == {id(p) for p in trainer.model.parameters() if p.requires_grad}


def _refuse_diverging_ranks(optimizer: FusedOptimizer, trainer: Trainer) -> None:
    """Nothing averages gradients outside the model, so each rank would have its own norm."""
    is_at_risk = trainer.args.world_size > 1 and core_of(optimizer).spec.computes_norm
    if is_at_risk and has_others(optimizer.param_groups, trainer.model):
        raise OptgraphError(
            "the trainer has parameters outside its model, such as a loss's, whose gradients "
            "differ between ranks. The optimizer's clip or skip would then differ too; leave it "
            "out, and give max_grad_norm to TrainingArguments"
        )

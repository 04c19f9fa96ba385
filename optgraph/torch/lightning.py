"""A callback for Lightning, installed as `lightning` or as `pytorch_lightning`."""

import contextlib
import importlib
import importlib.util
from typing import Any

from optgraph.errors import OptgraphError
from optgraph.torch._callbacks import Run, takes_over_clip, undo_scheduler
from optgraph.torch._state import warn
from optgraph.torch._tensors import is_sharded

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


class OptgraphCallback(*_BASES):  # type: ignore[misc]
    """Use as `Trainer(callbacks=[OptgraphCallback()])`.

    The trainer then validates, tests, predicts and saves with the optimizer's EMA, and leaves the
    clip and the schedule to an optimizer that has them. A checkpoint's `state_dict` is the
    averaged model, and beside it are the weights that training goes on from.
    """

    def __init__(self) -> None:
        self._run, self._block = Run(), contextlib.ExitStack()
        self._own_clip: float | None = None

    def __reduce__(self) -> Any:
        """A process that is spawned has a run of its own."""
        return type(self), ()

    def state_dict(self) -> dict[str, Any]:
        """Not empty, so that Lightning warns of a resume without this callback."""
        return {"format": 1}

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._run = run = Run.start(trainer.optimizers)
        is_split = any(map(is_sharded, module.parameters())) or any(
            kind in type(trainer.strategy).__name__ for kind in ("FSDP", "DeepSpeed")
        )
        if run.averaging and is_split:
            raise OptgraphError(
                f"OptgraphCallback cannot save an average under {type(trainer.strategy).__name__}; "
                "leave it out, and evaluate and save inside optimizer.ema.applied()"
            )
        limit = trainer.gradient_clip_val
        if limit and takes_over_clip(run.optimizers[0], "gradient_clip_val", limit, None):
            self._own_clip, trainer.gradient_clip_val = limit, None
        for config in list(trainer.lr_scheduler_configs):
            optimizer = config.scheduler.optimizer
            if optimizer in run.optimizers and optimizer._spec.schedule:
                if not module.automatic_optimization:
                    raise OptgraphError(
                        "the manifest has a `schedule` and the module a scheduler; drop one of them"
                    )
                warn("the module's scheduler is ignored, since the manifest has its own schedule")
                trainer.lr_scheduler_configs.remove(config)
                undo_scheduler(optimizer)
        # Callbacks hear nothing of a checkpoint of the weights alone.
        strategy = trainer.strategy
        strategy.lightning_module_state_dict = _AveragedState(self, strategy)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        scheduled = [optimizer for optimizer in self._run.optimizers if optimizer._spec.schedule]
        for number, optimizer in enumerate(scheduled if trainer.loggers else ()):
            if optimizer.report and optimizer.report.lr is not None:
                module.log(f"lr-{number}" if number else "lr", optimizer.report.lr)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._leave()
        if self._own_clip is not None:
            trainer.gradient_clip_val, self._own_clip = self._own_clip, None
        self._run.end()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_fit_end(trainer, module)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_WEIGHTS] = {name: own for name, (own, _) in self._pairs(module).items()}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            module.load_state_dict(checkpoint.get(_WEIGHTS, {}), strict=False)

    def _enter(self, *_: Any) -> None:
        self._block.enter_context(self._run.averaged())

    def _leave(self, *_: Any) -> None:
        self._block.close()

    on_validation_start = on_test_start = on_predict_start = _enter
    on_validation_end = on_test_end = on_predict_end = _leave

    def _pairs(self, module: Any) -> dict[str, tuple[Any, Any]]:
        """The own values and the average of each tensor of the module that has one."""
        pairs: dict[int, tuple[Any, Any]] = {}
        for optimizer in self._run.averaging:
            pairs |= optimizer.ema._beside_weights()
        tensors = module.state_dict(keep_vars=True).items()
        return {name: pairs[id(tensor)] for name, tensor in tensors if id(tensor) in pairs}


class _AveragedState:
    def __init__(self, callback: OptgraphCallback, strategy: Any) -> None:
        self._callback, self._strategy = callback, strategy

    def __call__(self) -> Any:
        state = type(self._strategy).lightning_module_state_dict(self._strategy)
        for name, (own, average) in self._callback._pairs(self._strategy.lightning_module).items():
            if name in state:
                state[name] = average.to(own.dtype)
        return state

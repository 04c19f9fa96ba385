"""The optimizer that steps an onnxruntime-training module's buffers in place, from Python."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from optgraph.api.loading import compile_spec
from optgraph.base.errors import OptgraphError, brief, checked
from optgraph.compiler.graph.schedule import factor_after
from optgraph.embed.checkpoint import Checkpoint, read_checkpoint
from optgraph.embed.state import (
    FIXED_RATE,
    PREFIX,
    embedded_info,
    embedded_record,
    embedded_state,
    stepped_stock,
    stock_record,
)
from optgraph.format import values
from optgraph.format.contract import Count
from optgraph.manifest.host import host_tensors
from optgraph.manifest.resolve import ManifestSource, read_manifest
from optgraph.ort._training import CheckpointState
from optgraph.runtime.records.memory_record import MemoryRecord
from optgraph.runtime.report import StepReport
from optgraph.runtime.state.checkpoint import restore
from optgraph.runtime.state.train_state import TrainState, bound_state


class Optimizer:
    """Takes the place of onnxruntime's `Optimizer`, and updates the module's own buffers.

    It goes on from the stock optimizer's state or an embedded step's, if the checkpoint has one.

    Args:
        manifest: A path or a dict. It may leave the tensors to the checkpoint.
        checkpoint_state: The `CheckpointState` that the `Module` has.
        threads: At most this many; by default all the cores that the process may use.
    """

    def __init__(
        self,
        manifest: ManifestSource,
        checkpoint_state: CheckpointState,
        *,
        threads: int | None = None,
    ) -> None:
        if not isinstance(checkpoint_state, CheckpointState):
            raise OptgraphError(f"expected a CheckpointState, got {brief(checkpoint_state)}")
        parameters = {n: x for n, x in checkpoint_state.parameters if not n.startswith(PREFIX)}
        data = {name: parameter.data for name, parameter in parameters.items()}
        trainable = {name: x for name, x in data.items() if parameters[name].requires_grad}
        frozen = {name: x for name, x in data.items() if name not in trainable}
        self._spec = spec = read_manifest(manifest, host_tensors(trainable, frozen))
        if not spec.optimizer:
            raise OptgraphError("the manifest has no `optimizer`")
        known = {tensor.name for tensor in (*spec.parameters, *spec.frozen, *spec.running)}
        bound = {name: x for name, x in data.items() if name in known}
        self._state = compile_spec(spec).bind(bound, threads=threads)
        self._bound = bound_state(self._state)
        self._go_on_from(_contents(checkpoint_state))
        # BatchNorm's statistics are among these. Each is kept with its last value that was finite.
        vectors = (x for x in frozen.values() if x.ndim == 1 and x.dtype.kind == "f")
        self._statistics = [(x, x.copy()) for x in vectors if spec.skip_nonfinite]
        self._trained = {p.name: parameters[p.name] for p in spec.parameters}

    @property
    def state(self) -> TrainState:
        """The state behind the steps: to save and load it, change settings or read the EMA."""
        return self._state

    def step(
        self,
        batches: int = 1,
        *,
        grad_scale: float = 1.0,
        stats: Mapping[str, object] | None = None,
        loss: float | None = None,
    ) -> StepReport:
        """Take one step on the module's gradients.

        Args:
            batches: How many calls of the module have been summed in its gradients.
            grad_scale: What the loss was multiplied by.
            stats: For each running state, an array or a list with one for each replica.
            loss: Kept as `state.loss`, and given to a custom rule that reads it.
        """
        count = int(checked("batches", batches, values.POSITIVE_COUNT))
        # Each new Module brings new gradient buffers.
        grads = {name: parameter.grad for name, parameter in self._trained.items()}
        if any(grad is None for grad in grads.values()):
            raise OptgraphError(
                "there are no gradients yet; make a Module of this checkpoint state"
            )
        report = self._bound.step(grads, self._fixed_rate(), grad_scale, stats, loss, summed=count)
        for live, kept in self._statistics:
            if not report.applied:
                np.copyto(live, kept, where=~np.isfinite(live))
            kept[...] = live
        return report

    def get_learning_rate(self) -> float:
        """The rate that the group `default` will have in the next step."""
        if (rate := self._fixed_rate()) is not None:
            return rate
        state = self._state
        factor = factor_after(self._spec.schedule, state.step_count, state.hyper)
        return float(state.groups["default"].lr * factor)

    def set_learning_rate(self, learning_rate: float | None) -> None:
        """Replace the schedule's rate from now on.

        Args:
            learning_rate: The rate of the group `default`, to which the other groups keep their
                ratios. None gives the rate back to the schedule.
        """
        if learning_rate is None:
            self._state.metadata.pop(FIXED_RATE, None)
        else:
            self._bound.lr_factor(learning_rate)  # It raises for a rate that no step could take.
            self._state.metadata[FIXED_RATE] = repr(values.number(learning_rate))

    def _go_on_from(self, checkpoint: Checkpoint) -> None:
        """Load the state of an embedded step or of the stock optimizer, if one has stepped."""
        info = embedded_info(checkpoint)
        if info and embedded_state(checkpoint)[Count.APPLIED]:
            record, is_whole = MemoryRecord(*embedded_record(checkpoint, info)), True
        elif stock := stepped_stock(self._spec, checkpoint):
            record, is_whole = MemoryRecord(*stock_record(self._spec, stock)), False
        else:
            return
        record.label = "the checkpoint's optimizer state"
        restore(self._bound, record, strict=is_whole, params=False, convert=True)

    def _fixed_rate(self) -> float | None:
        metadata = self._state.metadata
        return float(metadata[FIXED_RATE]) if FIXED_RATE in list(metadata) else None


def _contents(checkpoint_state: CheckpointState) -> Checkpoint:
    """All that a `CheckpointState` holds. It shows its optimizer's state only by saving it."""
    with tempfile.TemporaryDirectory(prefix="optgraph-") as folder:
        path = Path(folder, "checkpoint")
        CheckpointState.save_checkpoint(checkpoint_state, path, include_optimizer_state=True)
        return read_checkpoint(path)

"""Which weights a model holds under a trainer: those that train, or those to evaluate and ship.

The two differ for a rule with modes, such as schedule-free AdamW, and for an optimizer with an EMA.
Both callbacks tell a `Run` what their trainer is about to do, and it does the rest.
"""

import contextlib
from collections.abc import Iterator, Sequence

from optgraph.torch.optimizer import FusedOptimizer, core_of
from optgraph.torch.trainers.callbacks import averaging


class Run:
    """Switches the optimizers of one training run between training and evaluation.

    A change of mode rounds the weights, so the way back waits until the next batch needs it. A run
    then has the same bits however often it is saved or evaluated between two batches, and a
    checkpoint resumes exactly. Without optimizers, every method does nothing.
    """

    def __init__(self, optimizers: Sequence[FusedOptimizer] = ()) -> None:
        self.optimizers = optimizers
        self._is_in_batch = False

    def begin_batch(self) -> None:
        """Puts the optimizers in train mode, to which they return by themselves until its end."""
        for optimizer in self.optimizers:
            optimizer.train()
        self._is_in_batch = True

    def end_batch(self) -> None:
        self._is_in_batch = False

    def enter_eval_mode(self) -> None:
        for optimizer in self.optimizers:
            # Inside the user's own `ema.applied()`, the model has the weights to evaluate already.
            if not core_of(optimizer).swap.is_on:
                optimizer.eval()

    @contextlib.contextmanager
    def keeping_mode(self) -> Iterator[None]:
        """Inside this block, a call of an optimizer's `train()` or `eval()` does nothing."""
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(core_of(optimizer).mode_hold.held())
            yield

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Inside this block the optimizers are in eval mode, and stay in it."""
        self.enter_eval_mode()
        try:
            with self.keeping_mode():
                yield
        finally:
            if self._is_in_batch:
                self.begin_batch()

    @contextlib.contextmanager
    def evaluated(self) -> Iterator[None]:
        """Inside this block the model has its EMA, or without one the weights of `eval()`."""
        with self.in_eval_mode(), contextlib.ExitStack() as stack:
            for optimizer in averaging(self.optimizers):
                stack.enter_context(optimizer.ema.applied())
            yield

"""Which run took each step, so that the snapshots of two runs can be told apart.

A run gets a random name when it starts, and a new one whenever it loads a checkpoint. Its
checkpoints and snapshots list each name with the last step that was taken under it. Two runs that
resume from one checkpoint at step 100 thus share their snapshots up to that step, and no later one:

    (("5f0c...", 100), ("a1d3...", 250))        (("5f0c...", 100), ("77be...", 180))
"""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from optgraph.format.averages import Ema

#: The names of a run in their order, each with its last step.
Stretches: TypeAlias = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Lineage:
    """The stretches that a run has loaded, and the name under which it steps now."""

    loaded: Stretches = ()
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def to_save(self, emas: Iterable[Ema], step: int) -> Stretches:
        """The stretches of a run that has these averages, and has come to this step."""
        # Without power averages there are no snapshots, and equal runs can save equal files.
        if not any(ema.schedule == "power" for ema in emas):
            return ()
        last_loaded = self.loaded[-1][1] if self.loaded else 0
        return (*self.loaded, (self.name, step)) if step > last_loaded else self.loaded


def leads_to(earlier: Stretches, later: Stretches) -> bool:
    """Whether the run that saved `later` went through the step at which `earlier` was saved."""
    if not earlier:
        return True  # No step had been taken.
    name, step = earlier[-1]
    return step <= dict(later).get(name, 0)

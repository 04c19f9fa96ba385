"""DeepSpeed, which puts float32 copies in the place of an optimizer's parameters.

Nothing leads from an optimizer to DeepSpeed's engine, and none is needed. The optimizer remembers
the parameters and the groups that it had, and notices when its groups hold other tensors:

    before        [{"params": [weight1, weight2]}, {"params": [bias1, bias2]}]
    ZeRO 1 or 2   [{"params": [flat partition]}, {"params": [flat partition]}]

ZeRO then calls `step` once for each group, with `param_groups` cut down to that one. Those calls
are the parts of one step. The model's own parameters stay linked to the partitions, and DeepSpeed's
`safe_get_full_fp32_param` gathers their values.

This module holds all that optgraph knows of DeepSpeed's insides: the private `_hp_mapping`, and the
attributes `ds_id` and `get_full_hp_param`, by which it marks parameters.
"""

import contextlib
import enum
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import nn

from optgraph.base.errors import OptgraphError
from optgraph.format.spec import Spec
from optgraph.torch import versions
from optgraph.torch.algorithm import summing_rules

Groups: TypeAlias = list[dict[str, Any]]

_CANNOT_TELL = (
    "DeepSpeed has replaced the optimizer's parameters, and optgraph cannot tell how they belong "
    "to the model. If the optimizer's groups were edited after it was made, make it with the final "
    "groups instead; otherwise this configuration or version of DeepSpeed is not supported"
)


class Layout(enum.Enum):
    """What DeepSpeed has given an optimizer to step."""

    COPIES = "a copy of each parameter, for float16 without ZeRO"
    PARTITIONS = "this rank's flat part of each group, under ZeRO 1 or 2"
    STAGE_3 = "one flat part at a time, under ZeRO 3"
    UNKNOWN = "tensors that cannot be traced to the model"


@dataclass(frozen=True)
class Replacement:
    """How DeepSpeed has replaced an optimizer's parameters."""

    layout: Layout
    #: The model's parameters that are linked to the partitions, and those partitions.
    parameters: Sequence[torch.Tensor] = ()
    partitions: Sequence[torch.Tensor] = ()


class ReplacementWatch:
    """Remembers one optimizer's own groups and parameters, to notice what DeepSpeed does to them.

    It holds the groups' lists and not copies of them, so it sees edits that are made in place, and
    keeps no parameter alive that such an edit has removed. DeepSpeed assigns new lists.
    """

    def __init__(self) -> None:
        self._groups: Groups = []
        self._own_lists: list[list[torch.Tensor]] = []
        self._replacement: Replacement | None = None

    def follow(self, groups: Groups) -> None:
        """Takes these for all of the optimizer's groups. Call it when they are added or loaded."""
        self._groups = groups
        if not self._are_replaced(groups):
            self._remember(groups)

    def find(self, groups: Groups) -> Replacement | None:
        """Returns what DeepSpeed has done to the optimizer, whose `param_groups` are given."""
        if not self._are_replaced(groups):
            self._remember(groups)
            return None
        if len(groups) > 1:  # A single group may be all that ZeRO shows.
            self._groups = groups
        if self._replacement is None:
            versions.require("deepspeed")
            if not sys.modules["deepspeed"].comm.is_initialized():
                self._remember(groups)  # No engine exists, so the program itself has done this.
                return None
            self._replacement = self._identify()
        return self._replacement

    def is_partitioned(self, groups: Groups) -> bool:
        """Whether the groups hold the flat partitions of ZeRO 1 or 2."""
        if "deepspeed" not in sys.modules:
            return False
        replacement = self.find(groups)
        return replacement is not None and replacement.layout is Layout.PARTITIONS

    def all_groups(self, shown: Groups) -> Groups | None:
        """Returns all groups if ZeRO has cut `param_groups` down to `shown`, and otherwise None."""
        if not self.is_partitioned(shown) or len(shown) > 1:
            return None
        groups = self._replaced_groups()
        if not any(group is shown[0] for group in groups):
            raise OptgraphError(_CANNOT_TELL)
        return groups if len(groups) > 1 else None

    def _remember(self, groups: Groups) -> None:
        self._groups = groups
        self._own_lists = [group["params"] for group in groups]
        self._replacement = None

    def _are_replaced(self, groups: Groups) -> bool:
        """Whether the groups hold tensors that may be DeepSpeed's, or ZeRO 3 has emptied them."""
        if "deepspeed" not in sys.modules or not any(self._own_lists):
            return False
        first = next((p for group in groups for p in group["params"]), None)
        if first is None:
            return self._is_stage_3()
        return not self._is_own(first)

    def _is_own(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is the program's. DeepSpeed's are never `Parameter`s."""
        if isinstance(tensor, nn.Parameter):
            return True
        if self._replacement and any(tensor is x for x in self._replacement.partitions):
            return False  # This spares each step the search below.
        return any(tensor is own for own in self._own_parameters())

    def _own_parameters(self) -> Iterator[torch.Tensor]:
        return (parameter for own in self._own_lists for parameter in own)

    def _is_stage_3(self) -> bool:
        return any(hasattr(parameter, "ds_id") for parameter in self._own_parameters())

    def _replaced_groups(self) -> Groups:
        """Returns the groups without those that the program took out before DeepSpeed saw them."""
        return [x for x in self._groups if x["params"] and not self._is_own(x["params"][0])]

    def _identify(self) -> Replacement:
        if self._is_stage_3():
            return Replacement(Layout.STAGE_3)
        stand_ins = [tensor for group in self._replaced_groups() for tensor in group["params"]]
        own = list(self._own_parameters())
        linked = [parameter for parameter in own if hasattr(parameter, "get_full_hp_param")]
        if linked:
            return Replacement(Layout.PARTITIONS, linked, stand_ins)
        # Depending on its version, DeepSpeed copies the frozen parameters or leaves them out.
        shapes = [tensor.shape for tensor in stand_ins]
        if shapes in ([p.shape for p in own], [p.shape for p in own if p.requires_grad]):
            return Replacement(Layout.COPIES)
        return Replacement(Layout.UNKNOWN)


def refuse_wrong(replacement: Replacement, spec: Spec) -> None:
    """Raises an error if the step would take a flat partition for a tensor, or for the model."""
    if replacement.layout is Layout.COPIES:
        return
    if replacement.layout is Layout.UNKNOWN:
        raise OptgraphError(_CANNOT_TELL)
    if replacement.layout is Layout.STAGE_3:
        raise OptgraphError("DeepSpeed ZeRO 3 is not supported; use stage 1 or 2, or fully_shard")
    if spec.computes_norm:
        raise OptgraphError(
            "under DeepSpeed ZeRO the optimizer sees one partition at a time, so a clip by norm, "
            "such as max_grad_norm, and skip_nonfinite or skip_spikes cannot be right; set "
            "gradient_clipping in DeepSpeed's configuration, "
            "and bf16.check_grad_overflow with bfloat16"
        )
    if spec.norms:
        raise OptgraphError(
            "norms needs whole tensors, and DeepSpeed ZeRO gives the optimizer flat partitions; "
            "leave it out, or use fully_shard"
        )
    if names := summing_rules(spec):
        raise OptgraphError(
            f"{names[0]} needs whole tensors, and DeepSpeed ZeRO gives it flat partitions; "
            "use a rule that takes each element alone, such as AdamW or Lion, or fully_shard"
        )


def gatherer(replacement: Replacement | None) -> Callable[[], None]:
    """Returns a function that gives the model the values of the optimizer's tensors.

    All ranks must call that function together. If it could not do its job, this one raises an
    error, so call this one before anything is changed.
    """
    if replacement is None:
        return lambda: None
    if replacement.layout is not Layout.PARTITIONS:
        raise OptgraphError(
            "DeepSpeed steps float32 copies of this model, and only with ZeRO 1 or 2 can the "
            "model be given their average"
        )
    _require_all_parameters(replacement)
    full_value = sys.modules["deepspeed.utils"].safe_get_full_fp32_param

    def gather() -> None:
        for parameter in replacement.parameters:
            parameter.data.copy_(full_value(parameter))

    return gather


@contextlib.contextmanager
def model_following(
    replacement: Replacement | None, block: contextlib.AbstractContextManager[None]
) -> Iterator[None]:
    """Enters `block`, and gathers the model both then and after `block` has been left."""
    gather = gatherer(replacement)
    with contextlib.ExitStack() as afterwards, block:
        afterwards.callback(gather)
        gather()
        yield


def _require_all_parameters(replacement: Replacement) -> None:
    """Raises an error if the partitions hold a parameter that the optimizer has never seen.

    A gather would leave that one out. All else that the known parameters do not cover is padding,
    which is zero, so the two sides must have equally many other values.
    """
    links = (getattr(parameter, "_hp_mapping", None) for parameter in replacement.parameters)
    fragments = [link.hp_fragment for link in links if link is not None]
    if _count_nonzero(fragments) != _count_nonzero(replacement.partitions):
        raise OptgraphError(_CANNOT_TELL)


def _count_nonzero(tensors: Sequence[torch.Tensor]) -> int:
    # With an `eps` of 0, a step turns the padding into NaN.
    return int(sum(x.count_nonzero() - x.isnan().count_nonzero() for x in tensors))

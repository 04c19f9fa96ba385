"""An optimizer's groups and settings as the `Spec` that they come to now."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from optgraph import optimizers
from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, brief
from optgraph.format import codecs
from optgraph.format.contract import tensor_name
from optgraph.format.spec import Parameter, Rule, Spec, Tensor
from optgraph.torch.algorithm import Algorithm, algorithm_of
from optgraph.torch.memory.tensors import has_values, local

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Description:
    """A spec, and the model's tensors that it is about.

    It is made for each use and never kept, since it would keep alive what the model has let go.
    """

    # With whole shapes. The parameters that have never needed a gradient count as frozen.
    spec: Spec
    # The model's tensors, by their names in `spec`.
    tensors: dict[str, torch.Tensor]
    # Those of the spec's parameters that are buffers, and are only averaged.
    buffers: frozenset[str]
    # For each of the spec's groups, its index in `param_groups` if it has one.
    groups: list[int | None]
    norm_group: "ProcessGroup | None" = None
    # The buffers whose averages may be dropped: the model has lost them, or the user has said so.
    disposable: frozenset[str] = frozenset()

    @property
    def trained(self) -> list[Parameter]:
        return [p for p in self.spec.parameters if p.name not in self.buffers]

    @property
    def devices(self) -> list[torch.device]:
        """All those on which a step writes."""
        stepped = (x.name for x in (*self.spec.parameters, *self.spec.running))
        return [*dict.fromkeys(local(self.tensors[x]).device for x in stepped if x in self.tensors)]

    @property
    def device(self) -> torch.device:
        """Where the counters are, and whatever else belongs to no tensor of the model."""
        first, *others = self.devices
        return torch.device("cpu") if others else first

    @property
    def shares_norm(self) -> bool:
        """Whether the gradients' norm also spans ranks that hold other tensors."""
        spec = self.spec
        return self.norm_group is not None and (spec.clips_together or spec.skip_nonfinite)

    @property
    def reported_group(self) -> int:
        """The group whose rate a report gives: `default`, or else the first with parameters."""
        used = {p.group for p in self.trained}
        return self.spec.default_group if self.spec.default_group in used else min(used)

    def algorithm_of(self, parameter: Parameter) -> Algorithm:
        return algorithm_of(self.spec.groups[parameter.group])


def merged_precision(*levels: object) -> dict[str, object]:
    """One `precision` from several, each of which overrides those before it. Any may be None."""
    merged: dict[str, object] = {}
    for level in levels:
        if isinstance(level, Mapping):
            merged.update(level)
        elif level is not None:
            raise OptgraphError(
                f'precision: expected a dict such as {{"moments": "8bit"}}, got {brief(level)}'
            )
    return merged


def describe(
    spec: Spec,
    tensors: Mapping[str, torch.Tensor],
    groups: list[int | None],
    buffers: Mapping[str, torch.Tensor | None],
    is_dormant: Callable[[torch.Tensor], bool],
) -> Description | None:
    """Narrow a spec of all parameters to those that step, and add the buffers to average.

    Returns None while no parameter has values.
    """
    ready = [p for p in spec.parameters if has_values(tensors[p.name])]
    parameters = [p for p in ready if not is_dormant(tensors[p.name])] or ready
    if not parameters:
        return None
    stepped = {p.name for p in parameters}
    frozen = [Tensor(p.name, p.shape, p.dtype) for p in ready if p.name not in stepped]
    frozen += [tensor for tensor in spec.frozen if tensor.name in tensors]

    taken = {id(tensors.get(tensor.name)) for tensor in (*spec.parameters, *spec.running)}
    averaged = {
        name: buffer
        for name, buffer in buffers.items()
        if buffer is not None
        and dtypes.name_of(buffer) in dtypes.FLOATS
        and has_values(buffer)
        and id(buffer) not in taken
    }
    like, rule = parameters[0], spec.groups[parameters[0].group].rule
    parameters += [_as_parameter(name, x, like, rule) for name, x in averaged.items()]

    spec = replace(
        spec,
        parameters=tuple(parameters),
        frozen=tuple(tensor for tensor in frozen if tensor.name not in averaged),
        # GradScaler finds the overflows where the step does not.
        skip_declined=True,
        hyper=({"seed": 0.0} if codecs.rounded(parameters) else {}) | spec.hyper,
    )
    everything = {**tensors, **averaged}
    names = [tensor.name for tensor in (*spec.parameters, *spec.frozen, *spec.running)]
    used = {name: everything[name] for name in names if name in everything}
    return Description(spec, used, frozenset(averaged), groups)


def _as_parameter(name: str, buffer: torch.Tensor, like: Parameter, rule: Rule | None) -> Parameter:
    """A buffer as a parameter that never has a gradient, which a step then only averages."""
    dtype, shape = dtypes.name_of(buffer), tuple(buffer.shape)
    values = codecs.storages(Spec((like,), ()))
    slots = [slot for slot in like.slots if tensor_name(slot, like.name) in values]
    matrices = like.matrices and replace(like.matrices, batch_axes=0)
    # Pieces fit only their own tensor, and square states can be far larger than the buffer.
    if rule and matrices and (matrices.pieces or matrices.other_states):
        moments, matrices = optimizers.of_rule(rule).idle_layout(rule, shape)
        slots = [*moments, *(slot for slot in slots if slot not in rule.slots)]
    return replace(
        like,
        name=name,
        shape=shape,
        dtype=dtype,
        grad_dtype=dtype,
        slots=dict.fromkeys(slots, dtypes.arithmetic_type(dtype)),
        matrices=matrices,
        is_sparse=False,
    )

"""What an optimizer's groups and settings come to, as they are now."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, brief
from optgraph.compiler import codecs
from optgraph.format.contract import tensor_name
from optgraph.format.spec import Parameter, Spec, Tensor
from optgraph.torch.memory.tensors import has_values, local


@dataclass(frozen=True)
class Description:
    """Never kept, since it would keep alive tensors that the model has let go."""

    # With whole shapes. The parameters that have never needed a gradient count as frozen.
    spec: Spec
    # The model's tensors, by their names in `spec`.
    tensors: dict[str, Any]
    # Those of its parameters that are buffers, and only averaged.
    buffers: frozenset[str]
    # For each of its groups, the index in `param_groups`.
    groups: list[int | None]
    norm_group: Any = None
    # The buffers whose averages may be dropped: the model has lost them, or the user has said so.
    disposable: frozenset[str] = frozenset()

    @property
    def trained(self) -> list[Parameter]:
        return [p for p in self.spec.parameters if p.name not in self.buffers]

    @property
    def devices(self) -> list[Any]:
        stepped = (x.name for x in (*self.spec.parameters, *self.spec.running))
        return [*dict.fromkeys(local(self.tensors[x]).device for x in stepped if x in self.tensors)]

    @property
    def device(self) -> Any:
        """That of the counters, and of whatever else belongs to no tensor of the model."""
        first, *others = self.devices
        return torch.device("cpu") if others else first

    @property
    def shares_norm(self) -> bool:
        """With ranks that hold other tensors."""
        spec = self.spec
        return self.norm_group is not None and (spec.clip == "global" or spec.skip_nonfinite)

    @property
    def reported_group(self) -> int:
        """The group `default` if it has parameters, and else the first that has."""
        used = {p.group for p in self.trained}
        return self.spec.default_group if self.spec.default_group in used else min(used)


def merged_precision(*levels: Any) -> dict[str, Any]:
    """Each overrides those before it."""
    if wrong := [x for x in levels if x is not None and not isinstance(x, Mapping)]:
        raise OptgraphError(
            f'precision: expected a dict such as {{"moments": "8bit"}}, got {brief(wrong[0])}'
        )
    return {key: value for level in levels for key, value in (level or {}).items()}


def own_precision(group: Mapping[str, Any]) -> Mapping[str, Any]:
    """A program may keep something of its own under that key."""
    precision = group.get("precision")
    return precision if isinstance(precision, Mapping) else {}


def describe(
    spec: Spec,
    tensors: Mapping[str, Any],
    buffers: Mapping[str, Any],
    is_dormant: Callable[[Any], bool],
    groups: list[int | None],
) -> Description | None:
    """None while no parameter has values.

    `buffers` are to be averaged, which the step does for any parameter with no gradient.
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
        if dtypes.name_of(buffer) in dtypes.FLOATS
        and has_values(buffer)
        and id(buffer) not in taken
    }
    for name, buffer in averaged.items():
        dtype, like = dtypes.name_of(buffer), parameters[0]
        wide = dtypes.arithmetic_type(dtype)
        stored = codecs.storages(Spec((like,), ()))
        slots = {slot: wide for slot in like.slots if tensor_name(slot, like.name) in stored}
        parameters.append(
            replace(
                like,
                name=name,
                shape=tuple(buffer.shape),
                dtype=dtype,
                grad_dtype=dtype,
                slots=slots,
                matrices=like.matrices and replace(like.matrices, batch_axes=0),
            )
        )
    spec = replace(
        spec,
        parameters=tuple(parameters),
        frozen=tuple(tensor for tensor in frozen if tensor.name not in averaged),
        # GradScaler finds the overflows where the step does not.
        skip_declined=True,
        hyper=({"seed": 0.0} if codecs.rounded(parameters) else {}) | spec.hyper,
    )
    known = [tensor.name for tensor in (*spec.parameters, *spec.frozen, *spec.running)]
    everything = {**tensors, **averaged}
    return Description(
        spec, {n: everything[n] for n in known if n in everything}, frozenset(averaged), groups
    )

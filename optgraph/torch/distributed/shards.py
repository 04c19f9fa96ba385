"""What a matrix rule needs to know of a tensor that is sharded."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from optgraph.base.errors import OptgraphError
from optgraph.format.matrices import COLUMN, Shards
from optgraph.format.spec import Parameter
from optgraph.torch.memory.tensors import is_sharded, local


def _dividing_axis(tensor: Any) -> int | None:
    """The first axis of its mesh along which ranks hold different parts."""
    placements = tensor.placements if is_sharded(tensor) else ()
    return next((axis for axis, x in enumerate(placements) if not x.is_replicate()), None)


def shard_group(tensor: Any) -> Any:
    """The ranks among which the kernels have it divided, or None if each has all of it."""
    axis = _dividing_axis(tensor)
    return None if axis is None else tensor.device_mesh.get_group(axis)


def by_rows(tensor: Any) -> tuple[Any, ...]:
    """The placements in which the kernels step a sharded tensor. fully_shard's are such."""
    api, dividing = sys.modules["torch.distributed.tensor"], _dividing_axis(tensor)
    axes = range(len(tensor.placements))
    return tuple(api.Shard(0) if axis == dividing else api.Replicate() for axis in axes)


def shape_by_rows(tensor: Any) -> tuple[int, ...]:
    """Of this rank's part in those placements."""
    if (group := shard_group(tensor)) is None:
        return tuple(tensor.shape)
    return (_lengths(len(tensor), group.size())[dist.get_rank(group)], *tensor.shape[1:])


def _lengths(length: int, ranks: int) -> tuple[int, ...]:
    each = -(-length // ranks)
    return tuple(min(each, max(length - each * n, 0)) for n in range(ranks))


def shards_of(parameter: Parameter, tensor: Any) -> Shards | None:
    if not parameter.matrices or (group := shard_group(tensor)) is None:
        return None
    if by_rows(tensor) == tensor.placements and local(tensor).shape != shape_by_rows(tensor):
        raise OptgraphError(f"the shards of {parameter.name!r} are not those of torch.chunk")
    ranks = dist.get_process_group_ranks(group)
    return Shards(tuple(ranks), _lengths(len(tensor), len(ranks)), dist.get_rank(group))


def kernel_shape(parameter: Parameter, tensor: Any) -> tuple[int, ...]:
    """Of the part that this rank's kernels step."""
    return shape_by_rows(tensor) if parameter.matrices else tuple(local(tensor).shape)


def stand_in(parameter: Parameter, slot: str, tensor: Any) -> Any:
    """For a state of rows or columns: a tensor with its shape and shards, and no memory."""
    assert parameter.matrices
    view, own = parameter.matrices, local(tensor)
    part = torch.empty((), device=own.device).expand(view.shape_of(slot, shape_by_rows(tensor)))
    if not is_sharded(tensor):
        return part
    api, placements = sys.modules["torch.distributed.tensor"], list(by_rows(tensor))
    if view.extent_of(slot) == COLUMN and not view.batch_axes:
        placements = [api.Replicate()] * len(placements)
    whole = torch.empty(parameter.shape_of(slot), device="meta")
    return api.DTensor.from_local(
        part, tensor.device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )

"""How the kernels of a matrix rule see a tensor that is sharded.

They take a tensor that is divided by rows, as `torch.chunk` divides it, among the ranks of one axis
of its mesh. A matrix of 5 rows on 3 ranks has shards of 2, 2 and 1 rows.
"""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from optgraph.base.errors import OptgraphError
from optgraph.format.matrices import ROWS, Shards
from optgraph.format.spec import Parameter
from optgraph.torch.memory.tensors import is_sharded, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

# It is slow to import, and whoever has made a DTensor has imported it.
_DTENSOR_MODULE = "torch.distributed.tensor"


def as_dtensor(tensor: torch.Tensor) -> DTensor | None:
    """Returns the tensor itself if it is a DTensor, and otherwise None."""
    return tensor if is_sharded(tensor) else None


def shard_group(tensor: torch.Tensor) -> dist.ProcessGroup | None:
    """Returns the ranks among which the kernels divide a tensor, or None if each has all of it."""
    sharded = as_dtensor(tensor)
    if sharded is None:
        return None
    axis = _dividing_axis(sharded)
    return None if axis is None else sharded.device_mesh.get_group(axis)


def row_placements(tensor: DTensor) -> tuple[Placement, ...]:
    """Returns the placements in which the kernels step a DTensor. Those of FSDP2 are such."""
    api, dividing = sys.modules[_DTENSOR_MODULE], _dividing_axis(tensor)
    axes = range(len(tensor.placements))
    return tuple(api.Shard(0) if axis == dividing else api.Replicate() for axis in axes)


def row_shard_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the shape of this rank's part of a tensor, once that is divided by rows."""
    group = shard_group(tensor)
    if group is None:
        return tuple(tensor.shape)
    rows = _chunk_lengths(len(tensor), group.size())[dist.get_rank(group)]
    return (rows, *tensor.shape[1:])


def shards_of(parameter: Parameter, tensor: torch.Tensor) -> Shards | None:
    """Says which rank has which rows of a matrix rule's parameter, if it is divided."""
    if not parameter.matrices:
        return None
    sharded, group = as_dtensor(tensor), shard_group(tensor)
    if sharded is None or group is None:
        return None
    is_by_rows = row_placements(sharded) == sharded.placements
    if is_by_rows and local(tensor).shape != row_shard_shape(tensor):
        raise OptgraphError(f"the shards of {parameter.name!r} are not those of torch.chunk")
    ranks = dist.get_process_group_ranks(group)
    return Shards(tuple(ranks), _chunk_lengths(len(tensor), len(ranks)), dist.get_rank(group))


def kernel_shape(parameter: Parameter, tensor: torch.Tensor) -> tuple[int, ...]:
    """Returns the shape of the part of a parameter that this rank's kernels step."""
    return row_shard_shape(tensor) if parameter.matrices else tuple(local(tensor).shape)


def stand_in(parameter: Parameter, slot: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor without memory that is shaped and sharded as one of a matrix's states.

    Args:
        parameter: A parameter of a matrix rule.
        slot: The name of a state that has another shape than the parameter.
        tensor: The parameter's tensor.
    """
    matrices = parameter.matrices
    assert matrices
    local_shape = matrices.shape_of(slot, row_shard_shape(tensor), math.prod(tensor.shape[:1]))
    part = torch.empty((), device=local(tensor).device).expand(local_shape)
    sharded = as_dtensor(tensor)
    if sharded is None:
        return part
    placements = row_placements(sharded)
    if matrices.extent_of(slot)[0] != ROWS and not matrices.batch_axes:
        # Only the tensor's rows are divided, so each rank keeps all of this state.
        placements = (sys.modules[_DTENSOR_MODULE].Replicate(),) * len(placements)
    return from_part(part, sharded, placements, parameter.shape_of(slot))


def from_part(
    part: torch.Tensor, like: DTensor, placements: tuple[Placement, ...], shape: tuple[int, ...]
) -> DTensor:
    """Makes a row-major DTensor of this shape on the mesh of `like`, from this rank's part."""
    whole = torch.empty(shape, device="meta")
    result: DTensor = sys.modules[_DTENSOR_MODULE].DTensor.from_local(
        part, like.device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )
    return result


def _dividing_axis(tensor: DTensor) -> int | None:
    """Returns the first axis of the tensor's mesh along which ranks hold different parts."""
    return next((axis for axis, x in enumerate(tensor.placements) if not x.is_replicate()), None)


def _chunk_lengths(length: int, ranks: int) -> tuple[int, ...]:
    """Returns each rank's number of rows. The last ranks may have none."""
    full = (length + ranks - 1) // ranks
    return tuple(min(full, max(length - full * rank, 0)) for rank in range(ranks))

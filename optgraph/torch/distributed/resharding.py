"""Matrix rules on tensors that are not sharded by rows alone, as under tensor parallelism.

The kernels step copies that are. The model, its gradients and the state keep their own layout.
All ranks must make each call together.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import torch

from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of
from optgraph.torch.distributed.shards import as_dtensor, from_part, row_placements, row_shard_shape
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class RowShards:
    """Copies, sharded by rows, of the matrices that are sharded otherwise and of their state.

    Args:
        description: The step.
        tensors: The step's tensors by the graph's names.
    """

    def __init__(self, description: Description, tensors: Mapping[str, torch.Tensor]) -> None:
        names = _parameters_to_copy(description)
        # A state of rows or columns is made in the kernels' layout, and needs no copy.
        coarse = contract.coarse_slots(description.spec)
        #: By the graph's names.
        self.copies = {
            name: _empty_row_shards(cast("DTensor", tensor))
            for name, tensor in tensors.items()
            if owner_of(name) in names and name not in coarse
        }
        #: The copies of the parameters themselves, by the model's names.
        self.weights = {name: self.copies[Role.PARAM.of(name)] for name in names}

    def gradients(self, grads: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
        """Returns this rank's rows of the gradients whose parameters have copies."""
        rows = {}
        for name, weight in self.weights.items():
            gradient = grads.get(name)
            if gradient is not None:
                rows[name] = resharded_part(gradient, like=weight).contiguous()
        return rows


def _parameters_to_copy(description: Description) -> dict[str, DTensor]:
    """Returns the parameters of matrix rules that are not sharded as the kernels need."""
    found = {}
    for parameter in description.spec.parameters:
        tensor = as_dtensor(description.tensors[parameter.name]) if parameter.matrices else None
        if tensor is None or row_placements(tensor) == tuple(tensor.placements):
            continue
        if parameter.has_blocks:
            raise OptgraphError(
                f"{parameter.name!r} is placed as {tensor.placements}, and with `moments: 8bit` a "
                "matrix rule takes only shards of the first axis; give its group another precision"
            )
        found[parameter.name] = tensor
    return found


def _empty_row_shards(tensor: DTensor) -> DTensor:
    part = torch.empty(row_shard_shape(tensor), dtype=tensor.dtype, device=local(tensor).device)
    return from_part(part, tensor, row_placements(tensor), tensor.shape)


def resharded_part(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part of a DTensor, once that is sharded as the DTensor `like` is."""
    source, placements = cast("DTensor", tensor.detach()), cast("DTensor", like).placements
    return source.redistribute(placements=placements).to_local().to(local(like).device)

"""Matrix rules on tensors that are not sharded by rows alone, as under tensor parallelism.

The kernels step copies that are. The model, its gradients and the state keep their own layout.
All ranks must make each call together.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.contract import Role, owner_of
from optgraph.torch.distributed.shards import by_rows, shape_by_rows
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import is_sharded, local


class RowShards:
    """The copies. `tensors` are the step's, by the graph's names, as each call will list them."""

    def __init__(self, description: Description, tensors: Mapping[str, Any]) -> None:
        spec, model = description.spec, description.tensors
        unfit = {p.name: p for p in spec.parameters if p.matrices and _is_unfit(model[p.name])}
        for name in (p.name for p in unfit.values() if p.has_blocks):
            raise OptgraphError(
                f"{name!r} is placed as {model[name].placements}, and with `moments: 8bit` a "
                "matrix rule takes only shards of the first axis; give its group another precision"
            )
        coarse = contract.coarse_slots(spec)  # These are made in the kernels' layout.
        #: By the graph's names.
        self.copies = {
            name: _empty_by_rows(tensor)
            for name, tensor in tensors.items()
            if owner_of(name) in unfit and name not in coarse
        }
        #: The parameters' own, by the model's names.
        self.weights = {name: self.copies[Role.PARAM.of(name)] for name in unfit}

    def gradients(self, grads: Mapping[str, Any]) -> dict[str, Any]:
        """This rank's rows of those that have copies."""
        return {
            name: _part(grads[name], weight).contiguous()
            for name, weight in self.weights.items()
            if grads.get(name) is not None
        }


def _is_unfit(tensor: Any) -> bool:
    return is_sharded(tensor) and by_rows(tensor) != tuple(tensor.placements)


def _empty_by_rows(tensor: Any) -> Any:
    part = torch.empty(shape_by_rows(tensor), dtype=tensor.dtype, device=local(tensor).device)
    whole = torch.empty(tensor.shape, device="meta")
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        part, tensor.device_mesh, by_rows(tensor), shape=whole.shape, stride=whole.stride()
    )


def _part(tensor: Any, like: Any) -> torch.Tensor:
    """This rank's part of `tensor`, once it is sharded as `like` is."""
    part: torch.Tensor = tensor.detach().redistribute(placements=like.placements).to_local()
    return part.to(local(like).device)

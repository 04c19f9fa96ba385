"""Prodigy's `slice_p`: its sums take only every so many elements of a tensor.

A kernel does not know where an element lies in its whole tensor, so the state says it: `p0` holds
`LEFT_OUT` for the others. With `slice_p=3` it is [p[0], LEFT_OUT, LEFT_OUT, p[3], ...].
"""

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.optimizers.prodigy import LEFT_OUT
from optgraph.torch.memory.tensors import is_sharded, local


def spread(samples: torch.Tensor, parameter: torch.Tensor, every: int, rest: float) -> torch.Tensor:
    """A tensor like `parameter`, with `samples` in their places and `rest` in the others.

    One sample without axes stands for them all.
    """
    dtype = getattr(torch, dtypes.arithmetic_type(dtypes.name_of(samples)))
    whole = torch.full(parameter.shape, rest, dtype=dtype, device=local(samples).device)
    places = whole.view(-1)[::every]
    if is_sharded(samples) or (samples.ndim and samples.numel() != len(places)):
        raise OptgraphError(
            f"a state has {samples.numel()} samples, where slice_p={every} takes {len(places)} of "
            f"a whole parameter of the shape {list(parameter.shape)}"
        )
    places.copy_(samples.flatten())
    if not is_sharded(parameter):
        return whole
    from torch.distributed.tensor import DTensor, Replicate

    mesh = parameter.device_mesh
    replicas = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)
    return replicas.redistribute(placements=parameter.placements)


def mark_left_out(start: torch.Tensor, parameter: torch.Tensor, every: int) -> None:
    """Prepare the `p0` of a parameter that has yet to step."""
    zero = torch.zeros((), device=local(start).device)
    local(start).copy_(local(spread(zero, parameter, every, LEFT_OUT)))

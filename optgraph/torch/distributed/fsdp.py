"""What the optimizer needs of `fully_shard` (FSDP2) and `FullyShardedDataParallel` (FSDP1)."""

from collections.abc import Iterable

import torch

from optgraph.base.errors import OptgraphError
from optgraph.torch import private
from optgraph.torch.algorithm import summing_rules
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import is_sharded


def reshard(tensors: Iterable[torch.Tensor]) -> None:
    """Drops the gathered copies of these shards, which FSDP2 would use for the next forward."""
    shard_ids = {id(tensor) for tensor in tensors if is_sharded(tensor)}
    if not shard_ids:
        return
    for module, shards in private.fsdp2_modules():
        if any(id(shard) in shard_ids for shard in shards):
            module.reshard()


def ids_of_shards() -> set[int]:
    """Returns the `id` of every parameter that FSDP2 manages in this process."""
    return {id(shard) for _, shards in private.fsdp2_modules() for shard in shards}


def is_flattened(tensor: torch.Tensor) -> bool:
    """Whether this is a shard of FSDP1's, which is a plain tensor and passes for a whole one."""
    return private.is_fsdp1_shard(tensor)


def refuse_flattened(description: Description) -> None:
    """Raises an error if the step would take a norm or a sum over a shard of FSDP1's."""
    spec = description.spec
    if spec.reports_norm or summing_rules(spec):
        for name, tensor in description.tensors.items():
            if is_flattened(tensor):
                raise OptgraphError(
                    f"{name!r} belongs to FullyShardedDataParallel, where the ranks cannot agree "
                    "a norm or a skip; use fully_shard"
                )

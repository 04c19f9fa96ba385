"""What is needed of FSDP's internals, since a parameter does not lead to its module."""

import sys
from collections.abc import Iterable
from typing import Any

from optgraph.base.errors import OptgraphError
from optgraph.compiler import optimizers
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import is_sharded


def reshard(tensors: Iterable[Any]) -> None:
    """Drops the gathered copies that FSDP2 keeps after a forward, and would use for the next."""
    sharded = set(map(id, filter(is_sharded, tensors)))
    for module in _modules() if sharded else ():
        if not sharded.isdisjoint(map(id, _shards(module))):
            module.reshard()


def ids_of_shards() -> set[int]:
    return {id(shard) for module in _modules() for shard in _shards(module)}


def _modules() -> list[Any]:
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    known = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
    return [module for module in known if isinstance(module, fsdp.FSDPModule)]


def is_flattened(tensor: Any) -> bool:
    return bool(getattr(tensor, "_fsdp_flattened", False))


def refuse_flattened(description: Description) -> None:
    """FSDP1's shards are plain tensors, which would pass for whole ones."""
    spec = description.spec
    if spec.computes_norm or any(x.sums_tensors for x in optimizers.in_use(spec)):
        for name, tensor in description.tensors.items():
            if is_flattened(tensor):
                raise OptgraphError(
                    f"{name!r} belongs to FullyShardedDataParallel, where the ranks cannot agree "
                    "a norm or a skip; use fully_shard"
                )


def _shards(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    # Older versions of torch have at most one group.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [held.sharded_param for group in groups if group for held in group.fsdp_params]

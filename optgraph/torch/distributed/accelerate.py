"""Tells when accelerate is about to replace an optimizer's parameters by shards."""

import sys
from collections.abc import Sequence

import torch

from optgraph.torch import versions
from optgraph.torch.distributed import fsdp


def will_shard(parameters: Sequence[torch.Tensor]) -> bool:
    """Whether accelerate is set up for FSDP, and has not sharded these parameters yet.

    `Accelerator.prepare` saves and loads an optimizer's state to move it, before it shards the
    model. State that was made for that save would take the memory of the whole model on each rank.
    """
    state_module = sys.modules.get("accelerate.state")
    if state_module is None or not state_module.is_initialized():
        return False
    versions.require("accelerate")
    if state_module.AcceleratorState().distributed_type != "FSDP":
        return False
    shard_ids = fsdp.ids_of_shards()
    return not any(id(p) in shard_ids or fsdp.is_flattened(p) for p in parameters)

"""A step that is being captured in a CUDA graph."""

from collections.abc import Collection
from typing import Any

import torch

from optgraph.base.errors import OptgraphError

NOT_READY = (
    "a step cannot be captured in a CUDA graph while it has state or tables to make; take one "
    "ordinary step first, and change nothing but the gradients after it"
)
STALE = (
    "the optimizer's parameters or state have changed since a CUDA graph captured its step, and "
    "that graph still uses the old ones; capture it again"
)


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def refuse_host_work(optimizer: Any, devices: Collection[Any], reads_loss: bool) -> None:
    """A replay would leave it out."""
    numbers = (
        x
        for group in optimizer.param_groups
        for key, value in group.items()
        if key != "params" and not group.get("capturable")
        for x in (value if isinstance(value, tuple | list) else [value])
    )
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        cause = "its parameters are not all on one GPU"
    elif reads_loss:
        cause = "its rule reads the loss"
    elif "found_inf" in vars(optimizer):
        cause = "it is taken through GradScaler"
    elif any(getattr(x, "is_cuda", False) for x in numbers):
        cause = "a group has a number on the GPU, but not capturable=True"
    else:
        return
    raise OptgraphError(f"this step cannot be captured in a CUDA graph, since {cause}")

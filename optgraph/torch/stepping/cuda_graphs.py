"""Checks for a step that is being captured in a CUDA graph."""

from collections.abc import Collection, Mapping

import torch

from optgraph.base.errors import OptgraphError
from optgraph.torch.stepping.hosts import has_scaler_verdict

NOT_READY = (
    "a step cannot be captured in a CUDA graph while it has state or tables to make; take one "
    "ordinary step first, and change nothing but the gradients after it"
)
STALE = (
    "the optimizer's parameters or state have changed since a CUDA graph captured its step, and "
    "that graph still uses the old ones; capture it again"
)


def is_capturing() -> bool:
    """Whether the current stream records a CUDA graph. This never initializes CUDA."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def refuse_host_work(
    optimizer: torch.optim.Optimizer, devices: Collection[torch.device], reads_loss: bool
) -> None:
    """Raises an error if the step needs work on the host, which a replay would leave out."""
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        cause = "its parameters are not all on one GPU"
    elif reads_loss:
        cause = "its rule reads the loss"
    elif has_scaler_verdict(optimizer):
        cause = "it is taken through GradScaler"
    elif any(_has_gpu_number(x) and not x.get("capturable") for x in optimizer.param_groups):
        cause = "a group has a number on the GPU, but not capturable=True"
    else:
        return
    raise OptgraphError(f"this step cannot be captured in a CUDA graph, since {cause}")


def _has_gpu_number(group: Mapping[str, object]) -> bool:
    """Whether a hyperparameter, or a part of one such as `betas`, is a tensor on a GPU."""
    for key, value in group.items():
        numbers = value if isinstance(value, tuple | list) else [value]
        if key != "params" and any(getattr(number, "is_cuda", False) for number in numbers):
            return True
    return False

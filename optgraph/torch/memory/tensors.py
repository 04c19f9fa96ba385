"""Questions about a tensor's memory, and new tensors that are sharded and laid out like another."""

import ctypes
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch.nn.parameter import is_lazy

from optgraph.base.errors import OptgraphError
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays import layout
from optgraph.torch.memory.pages import prefer_huge_pages
from optgraph.torch.private import local_part

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
# This rank's part of a sharded tensor, and any other tensor itself.
local = local_part


def is_sharded(tensor: object) -> TypeGuard["DTensor"]:
    # The module is slow to import, and without it there can be no such tensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, as an instance of torch's own class."""
    part = local(tensor)
    return part if type(part) in PLAIN_CLASSES else torch.Tensor.as_subclass(part, torch.Tensor)


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether other processes can see its memory, as after `share_memory_()`."""
    return local(tensor).is_cpu and bool(local(tensor).is_shared())


def has_values(tensor: torch.Tensor) -> bool:
    """False for a lazy module's parameter and for a tensor on the meta device."""
    return not (is_lazy(tensor) or tensor.is_meta)


def needs_state(tensor: torch.Tensor) -> bool:
    """Whether a parameter can be stepped now, and so must have optimizer state."""
    return (tensor.requires_grad or tensor.grad is not None) and has_values(tensor)


def refuse_lazy(name: str, tensor: torch.Tensor) -> None:
    if is_lazy(tensor):
        raise OptgraphError(f"{name!r} is of a lazy module, and has no shape until a forward")


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The first address that a tensor's part touches, and the one after its last."""
    part = local(tensor)
    start = part.data_ptr()
    if part.is_contiguous():  # So is every tensor without elements.
        return start, start + part.nbytes
    last = sum((n - 1) * stride for n, stride in zip(part.shape, part.stride(), strict=True))
    return start, start + (last + 1) * part.itemsize


def require_memory(tensor: torch.Tensor, what: str) -> None:
    """Refuse a tensor whose storage is freed, as by offloading. torch would read past its end."""
    part, (start, end) = local(tensor), span(tensor)
    room = part.untyped_storage().nbytes() - int(part.storage_offset()) * part.itemsize
    if part.is_meta or end - start > max(room, 0):
        raise OptgraphError(f"{what} has no memory of its own behind it")


def order_like(like: torch.Tensor, rank: int) -> list[int]:
    """The axes of `like` from the slowest in memory to the fastest, for a tensor of `rank` axes.

    Further axes come first, as the rows of a state that remembers several steps do.
    """
    axes, strides = range(like.ndim), like.stride()
    own = axes if like.is_contiguous() else sorted(axes, key=lambda axis: -strides[axis])
    return layout.with_rows(own, rank)


def is_dense(part: torch.Tensor, like: torch.Tensor) -> bool:
    """Whether `part` fills its memory in the order of `like`, so that a kernel can walk both."""
    in_order = part if like.is_contiguous() else part.permute(order_like(like, part.ndim))
    return in_order.is_contiguous() and not part.is_neg()


def empty_part(
    wanted: Tensor, like: torch.Tensor, device: torch.device | None = None
) -> torch.Tensor:
    """A tensor with the axis order of `like`, and by default on its device.

    `wanted` has the shape of this rank's part. The storage is its own, so it can be freed alone.
    """
    dtype, device = getattr(torch, wanted.dtype), device or like.device
    if like.is_contiguous():
        return torch.empty(wanted.shape, dtype=dtype, device=device)
    order = order_like(like, len(wanted.shape))
    return torch.empty_permuted(wanted.shape, order, dtype=dtype, device=device)


def zeros_like_each(wanted: Sequence[Tensor], likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """New state, each tensor laid out and sharded like the one in its place in `likes`."""
    parts = [empty_part(x, local(like)) for x, like in zip(wanted, likes, strict=True)]
    prefer_huge_pages(parts)
    for part in parts:
        if part.is_cpu:
            # torch would use OpenMP's threads, which hang in a forked child.
            ctypes.memset(part.data_ptr(), 0, part.nbytes)
        else:
            part.zero_()
    return [sharded_like(part, like) for part, like in zip(parts, likes, strict=True)]


def sharded_like(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The whole tensor of which `part` is this rank's share, if `like` is sharded."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor, Shard

    extra_axes = part.ndim - like.ndim
    placements = [
        Shard(x.dim + extra_axes) if extra_axes and isinstance(x, Shard) else x
        for x in like.placements
    ]
    whole = torch.empty((*part.shape[:extra_axes], *like.shape), device="meta")
    stride = whole.stride() if extra_axes else like.stride()
    return DTensor.from_local(part, like.device_mesh, placements, shape=whole.shape, stride=stride)

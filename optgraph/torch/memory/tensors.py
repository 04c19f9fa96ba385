"""torch tensors for a state, sharded and laid out like their parameters."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from optgraph.base.errors import OptgraphError
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays import layout
from optgraph.torch.memory.pages import prefer_huge_pages

PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    """This rank's part."""
    return getattr(tensor, "_local_tensor", tensor)


def plain(tensor: Any) -> Any:
    """This rank's part, as torch's own class."""
    part = local(tensor)
    return part if type(part) in PLAIN else torch.Tensor.as_subclass(part, torch.Tensor)


def is_shared(tensor: Any) -> bool:
    """With other processes."""
    return bool(local(tensor).is_cpu and local(tensor).is_shared())


def has_values(tensor: Any) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta)


def needs_state(tensor: Any) -> bool:
    return bool(tensor.requires_grad or tensor.grad is not None) and has_values(tensor)


def refuse_lazy(name: str, tensor: Any) -> None:
    if is_lazy(tensor):
        raise OptgraphError(f"{name!r} is of a lazy module, and has no shape until a forward")


def span(tensor: Any) -> tuple[int, int]:
    """The first address that a tensor's part touches, and the one after its last."""
    part = local(tensor)
    reach = sum((n - 1) * stride for n, stride in zip(part.shape, part.stride(), strict=True))
    start = part.data_ptr()
    return start, start + (reach + 1) * part.itemsize * bool(part.numel())


def require_memory(tensor: Any, what: str) -> None:
    """Offloading frees a storage, and torch would then read past its end."""
    part, (start, end) = local(tensor), span(tensor)
    room = part.untyped_storage().nbytes() - part.storage_offset() * part.itemsize
    if part.is_meta or end - start > max(room, 0):
        raise OptgraphError(f"{what} has no memory of its own behind it")


def order_like(like: Any, rank: int) -> list[int]:
    """The parameter's order of axes, after any that only the slot has."""
    axes = range(like.ndim)
    own = axes if like.is_contiguous() else sorted(axes, key=lambda axis: -like.stride(axis))
    return layout.with_rows(own, rank)


def is_dense(part: Any, like: Any) -> bool:
    """Whether a kernel can walk it in step with `like`."""
    return not part.is_neg() and bool(part.permute(order_like(like, part.ndim)).is_contiguous())


def empty(wanted: Tensor, like: Any) -> Any:
    """`wanted` has the shape of this rank's part. Each has a storage that can be freed alone."""
    order, dtype = order_like(like, len(wanted.shape)), getattr(torch, wanted.dtype)
    return torch.empty_permuted(wanted.shape, order, dtype=dtype, device=like.device)


def zeros(wanted: Sequence[Tensor], likes: Sequence[Any]) -> list[Any]:
    parts = [empty(x, local(like)) for x, like in zip(wanted, likes, strict=True)]
    prefer_huge_pages(parts)
    for part in parts:
        if part.is_cpu:  # not on OpenMP's threads, which hang in a forked child
            ctypes.memset(part.data_ptr(), 0, part.nbytes)
        else:
            part.zero_()
    return [sharded_like(part, like) for part, like in zip(parts, likes, strict=True)]


def sharded_like(part: Any, like: Any) -> Any:
    if not is_sharded(like):
        return part
    rows = part.ndim - like.ndim
    api = sys.modules["torch.distributed.tensor"]
    placements = [api.Shard(x.dim + rows) if rows and x.is_shard() else x for x in like.placements]
    whole = torch.empty((*part.shape[:rows], *like.shape), device="meta")
    stride = whole.stride() if rows else like.stride()
    return api.DTensor.from_local(
        part, like.device_mesh, placements, shape=whole.shape, stride=stride
    )

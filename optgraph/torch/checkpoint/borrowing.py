"""A large loaded state stays in the caller's tensors until it is first used.

A step must not change the caller's dict, so the state has to be copied. During the load that would
hold it twice. By the first step the caller has usually dropped the dict, and then each tensor is
freed as soon as it is copied.
"""

import weakref
from collections.abc import Iterable, Sequence

import torch

from optgraph.torch.memory.tensors import local

# A smaller state is copied at once.
_LEAST_BYTES = 1 << 25
# The tensors that optgraph's optimizers have put in a `state_dict`, by their addresses.
_LIVE = weakref.WeakValueDictionary[int, torch.Tensor]()


def note_live(tensors: Iterable[torch.Tensor]) -> None:
    """Mark tensors as an optimizer's own state, which it may change and so none may borrow."""
    _LIVE.update({local(tensor).data_ptr(): tensor for tensor in tensors})


def borrowable(tensors: Sequence[torch.Tensor], is_optgraphs: bool) -> set[int]:
    """The `id`s of the loaded tensors whose copy can wait, since no other optimizer steps in them.

    `is_optgraphs` says that one of our classes saved them.
    """
    if sum(local(tensor).nbytes for tensor in tensors) < _LEAST_BYTES:
        return set()
    return {id(tensor) for tensor in tensors if _is_from_a_file(local(tensor), is_optgraphs)}


def _is_from_a_file(tensor: torch.Tensor, is_optgraphs: bool) -> bool:
    if tensor.is_cpu:
        # torch can resize the memory that it allocates for results, but not that of a loaded file.
        return not tensor.untyped_storage().resizable()
    return is_optgraphs and tensor.data_ptr() not in _LIVE

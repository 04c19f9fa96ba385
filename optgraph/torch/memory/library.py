"""torch's tensors, as the runtime's code for averages and modes uses them."""

from collections.abc import Mapping

import torch

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.runtime.arrays.store import TensorLibrary
from optgraph.runtime.arrays.views import as_array
from optgraph.torch.memory.tensors import local, plain, require_memory


class _TorchTensors:
    """The copies are torch's own, which use its threads, its streams and its allocator."""

    def view(self, tensor: torch.Tensor, what: str) -> Array:
        return as_array(plain(tensor), what)

    def copies(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for name, tensor in tensors.items():
            require_memory(tensor, f"the parameter {name!r}")
        return {name: local(tensor).detach().clone() for name, tensor in tensors.items()}

    def can_hold(self, target: torch.Tensor, values: torch.Tensor) -> bool:
        try:
            require_memory(target, "a tensor")
            return local(target).shape == local(values).shape
        except (OptgraphError, RuntimeError):
            return False

    def write(self, target: torch.Tensor, values: torch.Tensor) -> None:
        part = local(target)
        # All the elements along an expanded axis are one, and torch refuses to write them all.
        distinct = tuple(slice(None) if stride else slice(1) for stride in part.stride())
        with torch.inference_mode():
            part.detach()[distinct].copy_(local(values)[distinct])
        torch.autograd.graph.increment_version(target)


TORCH_TENSORS: TensorLibrary[torch.Tensor] = _TorchTensors()

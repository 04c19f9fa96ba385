"""Orders the step in backward after the CUDA streams on which the gradients were made.

Autograd runs each hook on its gradient's own stream, but a bucket steps on whichever stream is
current when it is full. In most models those are the same, and nothing is done here.
"""

from collections.abc import Iterable

import torch

from optgraph.torch.memory.tensors import is_sharded, local


class GradientStreams:
    """Remembers the stream of each gradient in one backward."""

    def __init__(self) -> None:
        # By a parameter's `id`: the index of its GPU, and its gradient's stream.
        self._origins: dict[int, tuple[int, torch.cuda.Stream]] = {}

    def note(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Records the current stream as the gradient's. Call it from the gradient's hook."""
        if gradient.is_cuda:
            gpu = gradient.get_device()
            self._origins[id(parameter)] = gpu, torch.cuda.current_stream(gpu)
        elif is_sharded(gradient) and local(gradient).is_pinned():
            # Before torch 2.13, FSDP2 calls the hook while its copy to the host is still under way
            # on the current stream.
            torch.accelerator.current_stream().synchronize()

    def prepare_to_read(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
        """Makes it safe to read each parameter's gradient on the current stream, and to drop it."""
        if not self._origins:
            return
        current_streams: dict[int, torch.cuda.Stream] = {}
        awaited: set[tuple[int, int]] = set()
        for parameter, gradient in pairs:
            if gradient is None or id(parameter) not in self._origins:
                continue
            gpu, origin = self._origins[id(parameter)]
            if gpu not in current_streams:
                current_streams[gpu] = torch.cuda.current_stream(gpu)
            current = current_streams[gpu]
            if origin.cuda_stream == current.cuda_stream:
                continue
            if (gpu, origin.cuda_stream) not in awaited:
                awaited.add((gpu, origin.cuda_stream))
                current.wait_stream(origin)
            # Otherwise torch would give its memory to the next tensor made on its own stream.
            local(gradient).record_stream(current)

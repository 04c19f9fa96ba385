"""The CUDA streams on which backward has made the gradients.

Autograd runs each hook on its gradient's own stream, but a bucket steps on whichever stream is
current when it is full. In most models those are the same, and nothing is done here.
"""

from collections.abc import Iterable

import torch

from optgraph.torch.memory.tensors import is_sharded, local


class GradientStreams:
    def __init__(self) -> None:
        # By a parameter's `id`: the number of its GPU, and its gradient's stream.
        self._origins: dict[int, tuple[int, torch.cuda.Stream]] = {}

    def note(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Call from the hook that is given the gradient."""
        if gradient.is_cuda:
            card = gradient.get_device()
            self._origins[id(parameter)] = card, torch.cuda.current_stream(card)
        elif is_sharded(gradient) and local(gradient).is_pinned():
            # Before torch 2.13, FSDP2 calls the hook while its copy to the host is still under way
            # on the current stream.
            torch.accelerator.current_stream().synchronize()

    def prepare_to_read(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor | None]]) -> None:
        """Makes it safe to read each parameter's gradient on the current stream, and drop it."""
        if not self._origins:
            return
        readers: dict[int, torch.cuda.Stream] = {}
        awaited: set[tuple[int, int]] = set()
        for parameter, gradient in pairs:
            if gradient is None or id(parameter) not in self._origins:
                continue
            card, maker = self._origins[id(parameter)]
            if card not in readers:
                readers[card] = torch.cuda.current_stream(card)
            if maker.cuda_stream == readers[card].cuda_stream:
                continue
            if (card, maker.cuda_stream) not in awaited:
                awaited.add((card, maker.cuda_stream))
                readers[card].wait_stream(maker)
            # Or torch would give its memory to the next tensor that is made on its own stream.
            local(gradient).record_stream(readers[card])

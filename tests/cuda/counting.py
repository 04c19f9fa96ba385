"""A driver that only counts, so that a test can give the back end the shapes of a large model."""

import collections
import contextlib
import itertools

import numpy as np
import torch

from optgraph.api.program import compiled_step
from optgraph.format import contract
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays import cuda_driver, cuda_frameworks
from optgraph.runtime.arrays.cuda import CudaDevice
from optgraph.runtime.arrays.cuda_context import Context
from optgraph.runtime.backends.cuda_division import CudaDivision
from optgraph.runtime.backends.tables import Tables
from optgraph.runtime.state.binding import small_arrays
from optgraph.runtime.state.open_step import OpenStep
from optgraph.runtime.state.stepper import Stepper
from tests.support import compiled

Launch = collections.namedtuple("Launch", ["kernel", "blocks", "words"])
_IGNORED = """push_context pop_context synchronize_context zero_async copy_to_device
    copy_to_host_async copy_on_device_async record_event synchronize_event stream_wait_event
    is_capturing"""


def llama(layers, width, hidden, keys, dtype):
    shapes = {"q": [width, width], "k": [keys, width], "v": [keys, width], "o": [width, width]}
    shapes |= {"gate": [hidden, width], "up": [hidden, width], "down": [width, hidden]}
    shapes |= {"norm1": [width], "norm2": [width]}
    named = {f"layers.{n}.{key}": x for n in range(layers) for key, x in shapes.items()}
    named = {"embedding": [128256, width], **named, "norm": [width], "head": [128256, width]}
    return {name: {"shape": shape, "dtype": dtype} for name, shape in named.items()}


class CountedRun:
    """A manifest's step over addresses that no memory lies behind."""

    def __init__(self, monkeypatch, manifest):
        self.launches, self.pinned = [], []
        self._stand_in(monkeypatch)
        step = compiled_step(compiled(manifest))
        spec, device = step.spec, CudaDevice(Context(0), cuda_frameworks.TORCH)

        def allocated(tensors):
            made = device.allocate(tensors, [range(len(x.shape)) for x in tensors])
            return {tensor.name: x for tensor, x in zip(tensors, made, strict=True)}

        # No machine code is needed.
        monkeypatch.setattr(step, "cuda_images", lambda capability: [b""])
        arrays = allocated(list(contract.state_tensors(spec))) | small_arrays(spec, device)
        self.stepper = Stepper(
            spec, arrays, device, lambda _: step.native_backend(device)(arrays, 1)
        )
        self.scratch_bytes = Tables(
            spec, step.cuda_plan(), CudaDivision.fitting(spec)
        ).scratch_bytes
        gradients = [Tensor(p.name, p.shape, p.grad_dtype) for p in spec.parameters]
        self._gradients = [allocated(gradients) for _ in range(2)]

    def step(self, lr_factor=1.0):
        """Returns its launches and library calls."""
        self.launches = []
        self.stepper.run(self._find(self._gradients[0]), 1.0, {}, None, lambda: None, lr_factor)
        return self.launches

    def step_in_parts(self):
        """Returns the launches of each tensor's part, whose gradient has a new address."""
        self._gradients.reverse()
        begun, parts = OpenStep(self.stepper, 1.0, None, 1.0), {}
        for name, gradient in reversed(self._gradients[0].items()):
            self.launches = parts[name] = []
            begun.apply(self._find({name: gradient}), lambda: None)
        self.launches = []
        begun.finish(self._find({}), {}, None, lambda: None)
        return parts

    def _find(self, gradients):
        return self.stepper.find(gradients)

    def _stand_in(self, monkeypatch):
        addresses = itertools.count(1 << 40, 1 << 40)

        def allocate_pinned(length):
            self.pinned.append(np.zeros(length, np.uint8))
            return self.pinned[-1].ctypes.data

        def launch(function, blocks, threads, stream, parameter):
            words = int(parameter.words[0]) if function == "write_words" else 0
            self.launches.append(Launch(function, blocks, words))

        functions = dict.fromkeys(_IGNORED.split(), lambda *arguments: None) | {
            "compute_capability": lambda number: 90,
            "retain_primary_context": lambda number: 1,
            "create_event": lambda: 1,
            "is_event_reached": lambda event: True,
            "outside_capture": contextlib.nullcontext,
            "load_module": lambda image: 1,
            "get_function": lambda module, name: name,
            "allocate_pinned": allocate_pinned,
            "launch": launch,
        }
        for name, function in functions.items():
            monkeypatch.setattr(cuda_driver, name, function)
        monkeypatch.setattr(cuda_frameworks, "current_stream", lambda *arguments: 0)
        monkeypatch.setattr(cuda_frameworks, "allocate", lambda *arguments: (next(addresses), None))
        monkeypatch.setattr(
            torch, "from_dlpack", lambda x: torch.empty(x.shape, dtype=torch.uint8, device="meta")
        )
        monkeypatch.setattr(torch, "bmm", lambda *x, out: self.launches.append(Launch("bmm", 0, 0)))

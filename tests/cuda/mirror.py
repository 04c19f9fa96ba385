"""Lets tests that were written for NumPy arrays run with `backend="cuda"`."""

import importlib
import os

import numpy as np

from optgraph import Program, Rows
from optgraph.api.program import compiled_step
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays.devices import find_device
from optgraph.runtime.arrays.layout import axis_order
from optgraph.runtime.arrays.views import as_array


class Foreign:
    """Another library's array on the GPU, which offers DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def upload(value, offset=0):
    """A copy on the GPU with the same order of axes, this many elements past an aligned address."""
    if value is None or isinstance(value, list):
        return value and list(map(upload, value))
    if isinstance(value, Rows):
        indices = value.indices
        is_int64 = isinstance(indices, np.ndarray) and indices.dtype == np.int64
        return Rows(upload(indices) if is_int64 else indices, upload(value.values))
    array, device = as_array(value, "a test's array"), find_device("cuda")
    if offset:
        (room,) = device.allocate([Tensor("", (array.size + offset,), array.dtype.name)], [[0]])
        made = room[offset:]
    else:
        (made,) = device.allocate([Tensor("", array.shape, array.dtype.name)], [axis_order(array)])
    made[...] = array
    return made


def uploads(arrays):
    """Memory that has several names stays one array."""

    def key(value):
        if isinstance(value, np.ndarray):
            return value.ctypes.data, value.shape, value.strides, value.dtype
        return id(value)

    copies = {key(value): upload(value) for value in arrays.values()}
    return {name: copies[key(value)] for name, value in arrays.items()}


class Mirrored:
    """A state on the GPU. Parameters and slots go there before each call, and come back after."""

    def __init__(self, program, params, options):
        self.params, held = params, uploads(params)
        self._on_card = program.bind({name: Foreign(x) for name, x in held.items()}, **options)
        self._pairs, self.slots = [(as_array(params[n], n), x) for n, x in held.items()], {}
        for name, slots in self._on_card.slots.items():
            first = next((n for n, x in self._on_card.slots.items() if x is slots), name)
            if any(isinstance(x, np.ndarray) for x in slots.values()):  # packed, and so decoded
                self.slots[name] = slots
                continue
            self.slots[name] = self.slots.get(first) or {s: np.array(x) for s, x in slots.items()}
            self._pairs += zip(self.slots[name].values(), slots.values(), strict=True)

    def __getattr__(self, name):
        member = getattr(self._on_card, name)
        if name not in ("step", "accumulate", "load", "save", "load_state_dict", "eval", "train"):
            return member

        def call(*arguments, **options):
            for here, there in self._pairs:
                there[...] = here
            if name in ("step", "accumulate") and arguments:
                arguments = [uploads(arguments[0])]
            if "stats" in options:
                options["stats"] = uploads(options["stats"])
            result = member(*arguments, **options)
            for here, there in self._pairs:
                here[...] = there
            return result

        return call


def install(monkeypatch):
    bind = Program.bind

    def bind_anywhere(program, params, *, backend="tvm", **options):
        if backend == "cuda":
            # These tests have float32's tolerances. test_products.py is about 16-bit products.
            exact = Program(compiled_step(program).with_exact_products().artifact)
            if "EMULATED_CUDA" in os.environ and compiled_step(exact).plan().routines:
                importlib.import_module("tests.cuda.frameworks").install_torch(monkeypatch)
            return Mirrored(exact, params, options)
        return bind(program, params, backend=backend, **options)

    monkeypatch.setattr(Program, "bind", bind_anywhere)

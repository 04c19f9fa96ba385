"""Where state lives. A new kind of device implements `Device` and joins `KINDS`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays import layout
from optgraph.runtime.arrays.cuda import DeviceArray, cuda_device
from optgraph.runtime.arrays.region import NOWHERE, Region


class Device(Protocol):
    """Memory that arrays can be allocated in and copied to: the host's, or one GPU's."""

    @property
    def name(self) -> str:
        """The name that `devices()` reports, such as "cuda:0"."""

    def allocate(self, tensors: Sequence[Tensor], orders: Sequence[Sequence[int]]) -> list[Array]:
        """Zeros, each dense in its axis order. Raises `OptgraphError` if there is no room."""

    def write(self, target: Array, source: Array, add: bool = False) -> None:
        """Copy or add an array of any device into one of this device."""

    def wrap(self, region: Region) -> Array:
        """The array over a region of this device's memory."""


class _Cpu:
    name = "cpu"

    def allocate(self, tensors: Sequence[Tensor], orders: Sequence[Sequence[int]]) -> list[Array]:
        return layout.allocate(tensors, orders)

    def write(self, target: Array, source: Array, add: bool = False) -> None:
        with np.errstate(all="ignore"):
            if add:
                np.add(target, source, out=target, dtype=target.dtype)
            else:
                target[...] = source

    def wrap(self, region: Region) -> Array:
        array = layout.view(
            region.address, region.shape, region.strides, region.dtype, region.owner
        )
        if not region.is_writable:
            array.flags.writeable = False
        return array


CPU: Device = _Cpu()
# For each kind, the device with a number, or None if this machine has no such one.
KINDS: dict[str, Callable[[int, str | None], Device | None]] = {
    "cpu": lambda number, framework: None if number else CPU,
    "cuda": cuda_device,
}


def device_of(array: object) -> Device:
    return array.place if isinstance(array, DeviceArray) else CPU


def device_among(arrays: Mapping[str, Array]) -> Device:
    """The device of the first array, or the CPU if there are none."""
    return next(map(device_of, arrays.values()), CPU)


def find_device(wanted: object, framework: str | None = None) -> Device:
    """The device with a name such as "cpu" or "cuda:0". Anything that prints so will do.

    `framework` is the library whose arrays the state holds, if that is known.
    """
    kind, _, number = str(wanted).strip().lower().partition(":")
    if kind not in KINDS:
        raise OptgraphError(
            f"no device {brief(str(wanted))}: optgraph has a back end for {', '.join(KINDS)} only"
        )
    number = number or "0"
    device = KINDS[kind](int(number), framework) if number.isdecimal() else None
    if device is None:
        raise OptgraphError(f"this machine has no device {brief(str(wanted))}")
    return device


def placeholder(device: Device, shape: Sequence[int], dtype: str) -> Array:
    """An array without elements, for a place in a step's tables that has no tensor here."""
    if device is CPU:
        return np.empty(shape, dtypes.NUMPY[dtype])
    return device.wrap(Region.dense(NOWHERE, shape, dtypes.NUMPY[dtype]))


def copies_on(device: Device, sources: Mapping[str, Array]) -> dict[str, Array]:
    """Independent copies, each with the axis order of its source."""
    tensors = [layout.tensor_of(name, source) for name, source in sources.items()]
    made = device.allocate(tensors, [layout.axis_order(source) for source in sources.values()])
    for target, source in zip(made, sources.values(), strict=True):
        device.write(target, source)
    return dict(zip(sources, made, strict=True))

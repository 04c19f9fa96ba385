"""A GPU as a `Device`, and the arrays in its memory."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, cast

import numpy as np
import numpy.typing as npt

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.plan import CUDA_THREADS
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays import cuda_driver, cuda_frameworks, dlpack, layout
from optgraph.runtime.arrays.cuda_context import Context, Lease
from optgraph.runtime.arrays.region import NOWHERE, Index, Region

# The types that the kernels of prelude.cu take, in the order in which it numbers them.
COPY_TYPES = [dtypes.FLOATS[name] for name in ("float16", "bfloat16", "float32", "float64")]
_MOST_AXES = 32


class _Flags(NamedTuple):
    c_contiguous: bool
    writeable: bool


class _Pointer(NamedTuple):
    data: int


class DeviceArray:
    """An array in a GPU's memory. `np.asarray` copies it to the host; DLPack shares it.

    To the runtime it is an `Array`: it has NumPy's geometry, views, `copy` and assignment. So
    `array.ctypes.data` is the address of an array on any device.
    """

    def __init__(self, device: "CudaDevice", region: Region) -> None:
        self.place, self.region = device, region
        self.shape, self.strides, self.dtype = region.shape, region.strides, region.dtype
        self.size, self.ndim, self.itemsize = region.size, len(region.shape), region.dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self.ctypes = _Pointer(region.address if self.size else NOWHERE)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"an array on a GPU has no {name!r}; use np.asarray or DLPack")

    @property
    def flags(self) -> _Flags:
        return _Flags(self.region.is_row_major, self.region.is_writable)

    def view(self) -> "DeviceArray":
        return DeviceArray(self.place, self.region)

    def transpose(self, axes: Sequence[int]) -> "DeviceArray":
        return DeviceArray(self.place, self.region.transposed(axes))

    def copy(self) -> Array:
        like = cast(Array, self)
        (made,) = self.place.allocate(
            [Tensor("", self.shape, self.dtype.name)], [layout.axis_order(like)]
        )
        self.place.write(made, like)
        return made

    def tobytes(self) -> bytes:
        return np.asarray(self).tobytes()

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "DeviceArray":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(x is ... or isinstance(x, int | np.integer | slice) for x in parts) or any(
            isinstance(x, bool) for x in parts
        ):
            raise OptgraphError("an array on a GPU takes only whole numbers and slices as indices")
        return DeviceArray(self.place, self.region.indexed(parts))

    def __setitem__(self, index: Index | tuple[Index, ...], value: Array) -> None:
        self.place.write(cast(Array, self[index]), value)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.place.read(cast(Array, self))[0], dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} on {self.place.name}>"

    def __reduce__(self) -> str | tuple[object, ...]:
        return np.asarray(self).__reduce__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.place.context.number

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        **options: object,
    ) -> object:
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared where it is; np.asarray copies it")
        self.place.context.synchronize()
        return dlpack.export(self.region, self.__dlpack_device__(), max_version)


class _Allocation:
    """Memory from the driver itself, which is freed some time after this object goes."""

    def __init__(self, context: Context, length: int) -> None:
        context.make_room()
        with context.current():
            self.address = cuda_driver.allocate(length)
        free = functools.partial(cuda_driver.free, self.address)
        weakref.finalize(self, context.free, free).atexit = False


class CudaDevice:
    """A GPU as one framework uses it: on that one's current stream, and with its memory."""

    def __init__(self, context: Context, framework: str) -> None:
        self.name, self.context, self.framework = f"cuda:{context.number}", context, framework

    def stream(self) -> int:
        """The framework's current stream on this GPU."""
        return cuda_frameworks.current_stream(self.framework, self.context.number)

    def is_capturing(self) -> bool:
        """Whether that stream is being recorded as a CUDA graph."""
        with self.context.current():
            return cuda_driver.is_capturing(self.stream())

    def share(self) -> None:
        """Make our later work, on any stream, wait for what this device's stream has so far."""
        with self.context.queue(self.stream()):
            pass

    def wrap(self, region: Region) -> Array:
        return cast(Array, DeviceArray(self, region))

    def allocate(self, tensors: Sequence[Tensor], orders: Sequence[Sequence[int]]) -> list[Array]:
        *offsets, length = layout.offsets_in_block(tensors)
        address, owner = self._zeros(length + layout.ALIGNMENT)
        start = address + -address % layout.ALIGNMENT
        return [
            self.wrap(Region.dense(start + offset, x.shape, dtypes.NUMPY[x.dtype], order, owner))
            for x, order, offset in zip(tensors, orders, offsets, strict=True)
        ]

    def read(self, source: Array) -> tuple[Array, Array, int]:
        """Copy an array to the host, with the same strides.

        Returns the copy, the buffer of all the bytes that it spans, and that span's address on the
        GPU.
        """
        start, end = layout.span(source)
        data = np.empty(end - start, np.uint8)
        self._transfer(cuda_driver.copy_to_host, data.ctypes.data, start, len(data))
        first = data.ctypes.data + source.ctypes.data - start
        return layout.view(first, source.shape, source.strides, source.dtype, data), data, start

    def write(self, target: Array, source: Array, add: bool = False) -> None:
        """Copy or add `source`, from any device, into `target` on this one.

        Between arrays of this GPU it does not wait, once a step has loaded the kernel for copies.
        """
        if not target.size:
            return
        kernel, is_near = self.context.copy_kernel, False
        if isinstance(source, DeviceArray) and source.place.context is self.context:
            is_near = True
            if source.place is not self:  # It is on another framework's stream.
                source.place.share()
        is_float = is_near and source.dtype in COPY_TYPES and target.dtype in COPY_TYPES
        if is_float and kernel and source.shape == target.shape:
            self._launch_copy(kernel, target, source, add)
            return
        is_alike = is_near and (source.dtype, source.shape) == (target.dtype, target.shape)
        if is_alike and not add and source.flags.c_contiguous and target.flags.c_contiguous:
            stream = self.stream()
            with self.context.queue(stream):
                addresses = target.ctypes.data, source.ctypes.data
                cuda_driver.copy_on_device_async(*addresses, target.nbytes, stream)
            return
        if add or not layout.is_dense(target, layout.axis_order(target)):
            staged, data, start = self.read(target)
        else:
            data, start = np.empty(target.nbytes, np.uint8), target.ctypes.data
            staged = layout.view(data.ctypes.data, target.shape, target.strides, target.dtype, data)
        staged[...] = staged + np.asarray(source) if add else np.asarray(source)
        self._transfer(cuda_driver.copy_to_device, start, data.ctypes.data, len(data))

    def _transfer(
        self, copy: Callable[[int, int, int], None], target: int, source: int, length: int
    ) -> None:
        """Copy between host and GPU, after all earlier work on any stream and before any later."""
        with self.context.current():
            self.context.synchronize()
            if length:
                copy(target, source, length)
            self.context.synchronize()

    def _zeros(self, length: int) -> tuple[int, object]:
        """Allocate zeroed bytes. Returns their address, and the object that keeps them alive."""
        self.context.collect(wait=True)
        stream, owner = self.stream(), object()
        if self.framework:
            try:
                address, block = cuda_frameworks.allocate(
                    self.framework, self.context.number, length
                )
            except MemoryError as error:
                raise OptgraphError(f"not enough memory on the GPU: {error}") from None
            owner = Lease(self.context, block, stream)
        else:
            allocation = _Allocation(self.context, length)
            address, owner = allocation.address, allocation
        with self.context.queue(stream):
            cuda_driver.zero_async(address, length, stream)
        return address, owner

    def _launch_copy(
        self, kernel: cuda_driver.Function, target: Array, source: Array, add: bool
    ) -> None:
        """Launch `copy_strided`, whose parameter is the `struct Copy` of prelude.cu."""
        order = layout.axis_order(target)
        words = [target.ctypes.data, source.ctypes.data, target.size, target.ndim]
        words += [COPY_TYPES.index(target.dtype), COPY_TYPES.index(source.dtype), add]
        for numbers in (target.shape, target.strides, source.strides):
            words += [numbers[axis] for axis in order] + [0] * (_MOST_AXES - target.ndim)
        blocks, parameter = -(-target.size // CUDA_THREADS), cuda_driver.KernelParameter(words)
        stream = self.stream()
        with self.context.queue(stream):
            cuda_driver.launch(kernel, blocks, CUDA_THREADS, stream, parameter)


_context = functools.cache(Context)


@functools.cache
def _device(number: int, framework: str) -> CudaDevice | None:
    return CudaDevice(_context(number), framework) if number < cuda_driver.device_count() else None


def cuda_device(number: int, framework: str | None) -> CudaDevice | None:
    """The GPU with this number as `framework` uses it, or None if there is no such GPU."""
    return _device(number, framework or cuda_frameworks.likeliest())

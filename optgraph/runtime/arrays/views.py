"""Users' arrays as views of the same memory."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.system import system
from optgraph.runtime.arrays import dlpack
from optgraph.runtime.arrays.cuda import CudaDevice, DeviceArray
from optgraph.runtime.arrays.cuda_context import Lease
from optgraph.runtime.arrays.cuda_frameworks import CUPY, TORCH
from optgraph.runtime.arrays.devices import CPU, Device, device_of, find_device
from optgraph.runtime.arrays.region import NOWHERE, Region

# To DLPack, 0 would be ambiguous.
_DEFAULT_STREAM = 1


class _NoTensor:
    """Stands for `torch.Tensor` in a process that has not imported torch."""


def torch_tensor_type() -> Any:
    """`torch.Tensor` for `isinstance`, without importing torch."""
    return getattr(sys.modules.get("torch"), "Tensor", _NoTensor)


def place_of(value: Any) -> str:
    """The name of the device that a user's array is on."""
    if isinstance(value, torch_tensor_type()):
        return str(value.device)
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return CPU.name
    kind, number = value.__dlpack_device__()
    if kind in (dlpack.CPU, dlpack.PINNED):
        return CPU.name
    return f"cuda:{number}" if kind == dlpack.CUDA else f"DLPack device {int(kind)}:{number}"


def as_array(value: Any, what: str, device: Device | None = None) -> Array:
    """A view of `value`, never a copy, which must be on `device` if one is given.

    `what` names it in errors.
    """
    if isinstance(value, np.ma.MaskedArray):
        raise OptgraphError(f"{what} is a masked array; give a plain one")
    if not isinstance(value, np.generic) and not hasattr(value, "__dlpack__"):
        kind = type(value).__name__
        raise OptgraphError(f"{what} is a {kind}, not a NumPy array or a tensor with DLPack")
    try:
        place = place_of(value)
        wanted = device.name if isinstance(device, CudaDevice) else CPU.name
        if place != wanted and (device or not place.startswith("cuda")):
            raise OptgraphError(f"{what} is on {place}, but the state is on {(device or CPU).name}")
        if isinstance(value, np.ndarray):
            return value.view(np.ndarray)
        if isinstance(value, np.generic):
            return _read_only(np.array(value))
        if isinstance(value, DeviceArray):
            return cast(Array, value)
        return _shared(value, what, place, device)
    except OptgraphError:
        raise
    except Exception as error:  # each framework refuses in its own way
        raise OptgraphError(f"{what} cannot be shared as plain memory: {error}") from None


def _shared(value: Any, what: str, place: str, device: Device | None) -> Array:
    """A view of another library's array, which is on the device named `place`."""
    is_torch = isinstance(value, torch_tensor_type())
    if place == CPU.name:
        if is_torch:
            return CPU.wrap(_torch_region(value, what))
        try:
            return np.from_dlpack(value)
        except (RuntimeError, BufferError, TypeError):  # NumPy has no bfloat16
            return CPU.wrap(dlpack.region_of(value))
    is_cupy = type(value).__module__.split(".")[0] == CUPY
    framework = None
    if is_torch or is_cupy:
        framework = TORCH if is_torch else CUPY
    # The same GPU, on the stream of the array's library and on that of the state's.
    home = cast(CudaDevice, find_device(place, framework))
    user = cast(CudaDevice, device or home)
    if is_torch:
        found = _torch_region(value, what)
        if user is not home:
            home.share()
    else:
        found = dlpack.region_of(value, stream=user.stream() or _DEFAULT_STREAM)
    if found.size and found.address % found.dtype.itemsize:
        raise OptgraphError(f"{what} is not aligned to its element size, which a GPU requires")
    found.owner = Lease(user.context, found.owner, home.stream() if framework else None)
    # CuPy's arrays are always writable, though its older versions cannot say so.
    found.is_writable |= is_cupy
    return user.wrap(found)


def checked_array(
    value: Any, what: str, shape: Sequence[int], dtype: str, device: Device | None = None
) -> Array:
    """`as_array`, for a value that must have this shape and dtype."""
    array = as_array(value, what, device)
    if array.shape != tuple(shape):
        raise OptgraphError(f"{what} has the shape {list(array.shape)}, expected {list(shape)}")
    if array.dtype != dtypes.NUMPY[dtype]:
        raise OptgraphError(f"{what} has the dtype {array.dtype}, expected {dtype}")
    return array


def float_views(
    given: Mapping[str, Any], like: Mapping[str, Array], required: Iterable[str], writable: bool
) -> dict[str, Array]:
    """Checked views of a user's arrays, of any floating-point type. Integers are left out.

    Each must have the shape of the array with its name in `like`, and none of `required` may be
    absent.
    """
    given = {name: value for name, value in given.items() if not is_integer(value)}
    if unknown := [name for name in given if name not in like]:
        raise OptgraphError(f"the average has no tensor {listing(unknown)}")
    if missing := [name for name in required if name not in given]:
        raise OptgraphError(f"params lacks {listing(missing)}")
    views = {name: as_array(value, f"the parameter {name!r}") for name, value in given.items()}
    for name, view in views.items():
        if view.shape != like[name].shape or view.dtype not in dtypes.FLOATS.values():
            raise OptgraphError(
                f"the parameter {name!r} is {view.dtype} {list(view.shape)}, "
                f"expected floating-point {list(like[name].shape)}"
            )
        if writable and not is_writable(view):
            raise OptgraphError(f"the parameter {name!r} is read-only")
    return views


def is_integer(value: object) -> bool:
    """Whether an array holds integers or booleans, as BatchNorm's counter does."""
    dtype = dtypes.name_of(value)
    return dtype.startswith(("int", "uint", "bool"))


def is_writable(array: Array) -> bool:
    """Whether an array's memory can really be written.

    torch calls a read-only mapping writable, so the operating system is asked.
    """
    if not array.flags.writeable or not array.size or device_of(array) is not CPU:
        return bool(array.flags.writeable)
    first = array[(*[0] * array.ndim, None)].view(np.uint8)[:1].data
    return system.can_write(first)


def mark_written(values: Iterable[object]) -> None:
    """Tell autograd that these tensors changed, so that it refuses a backward through them."""
    tensor = torch_tensor_type()
    if tensors := [value for value in values if isinstance(value, tensor)]:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def _torch_region(tensor: Any, what: str) -> Region:
    """The memory of a torch tensor.

    DLPack is not used, since it refuses tensors that require gradients and ignores a lazy negation.
    """
    if str(tensor.layout) != "torch.strided" or tensor.is_nested:
        raise OptgraphError(f"{what} is sparse or nested ({tensor.layout}); give a dense tensor")
    dtype = dtypes.name_of(tensor)
    if dtype not in dtypes.NUMPY:
        raise OptgraphError(f"{what} has the dtype {dtype}, which is not supported")
    # A tensor of our own, which keeps the memory even if the user's `.data` is replaced.
    owner = tensor.detach().resolve_neg()
    size = dtypes.itemsize(dtype)
    shape, strides = tuple(owner.shape), tuple([stride * size for stride in owner.stride()])
    if owner.numel() == 0:
        return Region.dense(NOWHERE, shape, dtypes.NUMPY[dtype])
    storage = owner.untyped_storage()
    end = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + size
    if not owner.data_ptr() or owner.storage_offset() * size + end > storage.nbytes():
        raise OptgraphError(f"{what} has no memory of its own behind it")
    return Region(owner.data_ptr(), shape, strides, dtypes.NUMPY[dtype], owner, not tensor.is_neg())


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def view_like(model: Array, address: int, dtype: str) -> Array:
    """The memory at `address`, laid out like `model`. The caller keeps it alive."""
    strides = [stride // model.itemsize * dtypes.itemsize(dtype) for stride in model.strides]
    return device_of(model).wrap(Region(address, model.shape, tuple(strides), dtypes.NUMPY[dtype]))

"""`torch.save` files, with NumPy arrays in the place of tensors."""

import tarfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from optgraph.base.errors import OptgraphError
from optgraph.base.files import writing
from optgraph.convert.unpickling import DataUnpickler, Unread


def _plain_tensor(tensor: object, *_: object) -> object:
    return tensor


def _without_subclass(
    rebuild: Callable[..., object],
    kind: Callable[[], object],
    arguments: tuple[object, ...],
    _: object,
) -> object:
    """The plain tensor, if there is one. A DTensor, for instance, has none."""
    tensor = rebuild(*arguments)
    return tensor if torch.is_tensor(tensor) else kind()


# What stands for each of the functions with which torch's pickles rebuild a tensor.
_TENSORS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": _plain_tensor,
    "torch._utils._rebuild_parameter_with_state": _plain_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _plain_tensor,
    "torch._tensor._rebuild_from_type_v2": _without_subclass,
    "torch._tensor._rebuild_from_type": _without_subclass,
}


class _Unpickler(DataUnpickler):
    known = DataUnpickler.known | _TENSORS

    def find_class(self, module: str, name: str) -> Any:
        # torch.load knows the other storages itself, and asks of one only its dtype.
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)
        return super().find_class(module, name)


def load(path: Path) -> Any:
    """The tensors, numbers and containers in a file. Any other object comes as an `Unread`."""
    # In the place of weights_only=True, which refuses a whole checkpoint for one such object.
    pickle_module: Any = types.ModuleType(__name__)
    pickle_module.Unpickler = _Unpickler
    pickle_module.load = lambda file, **options: _Unpickler(file, **options).load()
    try:
        _refuse_other_archives(path)
        with path.open("rb") as file:
            content = torch.load(file, "cpu", pickle_module, weights_only=False, mmap=False)
    except OptgraphError:
        raise
    except Exception as error:  # a damaged archive fails in many ways
        cause = str(error).partition("\n")[0][:200]
        raise OptgraphError(f"{path}: cannot be read as a file of torch.save: {cause}") from None
    try:
        return _mapped(content, _as_array)
    except RecursionError:
        raise OptgraphError(f"{path}: not an optimizer's state_dict") from None


def _refuse_other_archives(path: Path) -> None:
    """Refuse the archives that `torch.load` would open without our unpickler."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\3\4"
    if is_zip and "constants.pkl" in torch._C.PyTorchFileReader(str(path)).get_all_records():
        raise OptgraphError(f"{path}: is a TorchScript model, which holds no optimizer's state")
    if not is_zip and tarfile.is_tarfile(path):
        raise OptgraphError(f"{path}: is a tar archive; give the optimizer's own file")


def save(content: object, path: Path) -> None:
    tensors = _mapped(content, lambda x: torch.from_numpy(x) if isinstance(x, np.ndarray) else x)
    with writing(path) as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:  # how torch reports a full disk
            raise OSError(0, str(error.__context__ or error)) from None


def _as_array(value: object) -> object:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not isinstance(value, torch.Tensor):
        return value
    try:
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    except (TypeError, RuntimeError):
        return None  # quantised, and so no moment of Adam's


def _mapped(content: Any, change: Callable[[Any], Any]) -> Any:
    """The same containers, with `change` applied to each value that is no container."""
    if isinstance(content, dict) and (content or not isinstance(content, Unread)):
        return {key: _mapped(value, change) for key, value in content.items()}
    if type(content) in (list, tuple):
        return type(content)(_mapped(value, change) for value in content)
    return change(content)

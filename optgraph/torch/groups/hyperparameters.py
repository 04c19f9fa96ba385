"""The numbers of a parameter group, which may be of any type and change at any time."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from optgraph.base import errors
from optgraph.base.errors import OptgraphError, brief
from optgraph.compiler.optimizers.definition import Number, Optimizer, stays_off
from optgraph.format import values

Scalar: TypeAlias = float | torch.Tensor


class Snapshot:
    """Numbers on a GPU as they are now. Comparing waits for the GPU only if one was written to."""

    def __init__(self, numbers: Mapping[str, torch.Tensor]) -> None:
        self._kept = {key: (x, x._version, x.detach().clone()) for key, x in numbers.items()}

    def equals(self, numbers: Mapping[str, torch.Tensor]) -> bool:
        return numbers.keys() == self._kept.keys() and all(
            (numbers[key] is x and x._version == version) or float(numbers[key]) == float(value)
            for key, (x, version, value) in self._kept.items()
        )


def make_plain(group: dict[str, Any], record: Optimizer) -> None:
    """So that a `state_dict` holds no objects of a configuration library, and loads safely.

    Tensors and arrays stay, since their owners change them in place.
    """

    def plain(key: str, value: Any) -> Any:
        number = checked(key, value, _range(record, key))
        return value if isinstance(value, torch.Tensor | np.ndarray) else number

    for key, setting in record.settings.items():
        if key not in group or not isinstance(setting, Number):
            continue
        named = _parts(key, setting.parts, group[key]) if setting.parts else {key: group[key]}
        pairs = zip(
            named.items(), setting.default if setting.parts else [setting.default], strict=True
        )
        numbers = [x if stays_off(x, default) else plain(name, x) for (name, x), default in pairs]
        # As in torch, a group's own list can still be assigned to.
        kind = list if type(group[key]) is list and "params" in group else tuple
        group[key] = kind(numbers) if setting.parts else numbers[0]
    group |= {key: bool(value) for key, value in group.items() if isinstance(value, np.bool_)}


def _parts(key: str, names: Sequence[str], value: Any) -> dict[str, Any]:
    try:
        return dict(zip(names, value, strict=True))
    except (TypeError, ValueError):
        expected = values.IN_WORDS[len(names)]
        raise OptgraphError(f"{key}: expected {expected} numbers, got {brief(value)}") from None


def read(
    group: Mapping[str, Any], keys: Collection[str], tuples: Mapping[str, Sequence[str]]
) -> list[float]:
    """`tuples` is from the group's optimizer."""
    return as_floats(given(group, keys, tuples))


def given(
    group: Mapping[str, Any], keys: Collection[str], tuples: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    for key, names in tuples.items():
        if key in group:
            parts |= _parts(key, names, group[key])
    try:
        found = {key: parts.pop(key) if key in parts else group[key] for key in keys}
    except KeyError as error:
        raise OptgraphError(f"a parameter group lacks {error}") from None
    for name in (name for name, value in parts.items() if value is not None) if parts else ():
        raise OptgraphError(f"the manifest leaves {name} off, so a group cannot set it")
    return found


def divide_decay(numbers: dict[str, Any], group: Mapping[str, Any], record: Optimizer) -> None:
    """Where the group's weight decay is meant for one rate, and the rule multiplies it by `lr`."""
    if key := record.decay_divisor(group):
        divisor = checked(key, group.get(key), values.POSITIVE)
        numbers["weight_decay"] = numbers["weight_decay"] / divisor


def as_floats(numbers: Mapping[str, Any]) -> list[float]:
    return [x if type(x) is float else checked(key, x, values.number) for key, x in numbers.items()]


def is_on(value: Any, device: Any) -> bool:
    is_number = torch.is_tensor(value) and value.numel() == 1 and value.is_floating_point()
    return bool(is_number and value.device == device)


def number_on(device: torch.device, number: Scalar) -> torch.Tensor:
    """As a float64 tensor without axes. torch's copy from the host would wait for the GPU."""
    if isinstance(number, torch.Tensor) and not number.is_cpu:
        return number.detach().reshape(()).to(device, torch.float64)
    value = float(number.detach() if isinstance(number, torch.Tensor) else number)
    return torch.full((), value, dtype=torch.float64, device=device)


def check(numbers: Mapping[str, float], record: Optimizer) -> None:
    for key, value in numbers.items():
        checked(key, value, _range(record, key))


def _range(record: Optimizer, key: str) -> Any:
    return record.torch_ranges.get(key) or record.range_of(key)


def checked(key: str, value: Any, allowed: Any) -> float:
    is_single = isinstance(value, np.ndarray) and value.size == 1
    return float(errors.checked(key, value.item() if is_single else value, allowed))

"""The numbers of a parameter group, which may be of any type and may change at any time."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch

from optgraph.base import errors
from optgraph.base.errors import OptgraphError, brief
from optgraph.format import values
from optgraph.language.declarations import Number, stays_off
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import ParamGroup
from optgraph.torch.private import write_count

Scalar: TypeAlias = float | torch.Tensor
# For each key of a group that holds several numbers, their names: "betas" has "beta1" and "beta2".
TupleKeys: TypeAlias = Mapping[str, Sequence[str]]


class Snapshot:
    """Numbers on a GPU as they are now. Comparing waits for the GPU only if one was written to."""

    def __init__(self, numbers: Mapping[str, torch.Tensor]) -> None:
        self._kept = {key: (x, write_count(x), x.detach().clone()) for key, x in numbers.items()}

    def equals(self, numbers: Mapping[str, torch.Tensor]) -> bool:
        if numbers.keys() != self._kept.keys():
            return False
        for key, (tensor, version, value) in self._kept.items():
            is_untouched = numbers[key] is tensor and write_count(tensor) == version
            if not is_untouched and float(numbers[key]) != float(value):
                return False
        return True


def make_plain(group: ParamGroup, algorithm: Algorithm) -> None:
    """Check a group's numbers, and turn them into Python's own.

    A `state_dict` then holds no objects of a configuration library, and so loads safely. Tensors
    and arrays stay, since their owners change them in place.
    """

    def plain_number(name: str, value: object, default: object) -> object:
        if stays_off(value, default):
            return value
        number = checked_number(name, value, algorithm.range_of(name))
        return value if isinstance(value, torch.Tensor | np.ndarray) else number

    for key, setting in algorithm.definition.settings.items():
        if not (isinstance(setting, Number) and algorithm.holds_numbers(group, key)):
            continue
        if not setting.parts:
            group[key] = plain_number(key, group[key], setting.default)
            continue
        parts = _named_parts(key, setting.parts, group[key])
        numbers = list(map(plain_number, parts, parts.values(), setting.default))
        # As in torch, a group's own list can still be assigned to.
        is_own_list = type(group[key]) is list and "params" in group
        group[key] = numbers if is_own_list else tuple(numbers)
    group |= {key: bool(value) for key, value in group.items() if isinstance(value, np.bool_)}


def given_numbers(group: ParamGroup, names: Collection[str], tuples: TupleKeys) -> dict[str, Any]:
    """The group's values for these names of the graph's, unchecked and of whatever type."""
    parts: dict[str, Any] = {}
    for key, part_names in tuples.items():
        if key in group:
            parts |= _named_parts(key, part_names, group[key])
    try:
        found = {name: parts.pop(name) if name in parts else group[name] for name in names}
    except KeyError as error:
        raise OptgraphError(f"a parameter group lacks {error}") from None
    for name, value in parts.items():
        if value is not None:
            raise OptgraphError(f"the manifest leaves {name} off, so a group cannot set it")
    return found


def numbers_for_graph(
    group: ParamGroup, algorithm: Algorithm, names: Collection[str], tuples: TupleKeys
) -> dict[str, Any]:
    """As `given_numbers`, but with the weight decay that the graph expects.

    The graph multiplies the decay by the rate. Some classes mean theirs for one fixed rate instead.
    """
    numbers = given_numbers(group, names, tuples)
    if key := algorithm.decay_divisor(group):
        divisor = checked_number(key, group.get(key), values.POSITIVE)
        numbers["weight_decay"] = numbers["weight_decay"] / divisor
    return numbers


def as_floats(numbers: Mapping[str, object]) -> dict[str, float]:
    return {
        name: value if type(value) is float else checked_number(name, value, values.number)
        for name, value in numbers.items()
    }


def check_ranges(numbers: Mapping[str, float], algorithm: Algorithm) -> None:
    for name, value in numbers.items():
        checked_number(name, value, algorithm.range_of(name))


def checked_number(name: str, value: object, allowed: Callable[[object], float]) -> float:
    """The value as a float. `allowed` is one of the readers in `format.values`."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return float(errors.checked(name, value, allowed))


def is_number_on(value: object, device: torch.device) -> TypeGuard[torch.Tensor]:
    """Whether it is a floating-point tensor of one element on this device."""
    return (
        isinstance(value, torch.Tensor)
        and value.numel() == 1
        and value.is_floating_point()
        and value.device == device
    )


def number_on(device: torch.device, number: Scalar) -> torch.Tensor:
    """The number as a float64 tensor without axes, made without waiting for a GPU."""
    if isinstance(number, torch.Tensor) and not number.is_cpu:
        return number.detach().reshape(()).to(device, torch.float64)
    value = float(number.detach() if isinstance(number, torch.Tensor) else number)
    return torch.full((), value, dtype=torch.float64, device=device)


def _named_parts(key: str, names: Sequence[str], value: Any) -> dict[str, Any]:
    try:
        return dict(zip(names, value, strict=True))
    except (TypeError, ValueError):
        expected = values.IN_WORDS[len(names)]
        raise OptgraphError(f"{key}: expected {expected} numbers, got {brief(value)}") from None

"""The numbers of a parameter group, which may be of any type and change at any time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from optgraph.base import errors
from optgraph.base.errors import OptgraphError, brief
from optgraph.compiler.optimizers.record import Number, Optimizer
from optgraph.format import values

_BETAS = {"beta1": 0, "beta2": 1}


def make_plain(group: dict[str, Any], record: Optimizer) -> None:
    """So that a `state_dict` holds no objects of a configuration library, and loads safely.

    Tensors and arrays stay, since their owners change them in place.
    """

    def plain(key: str, value: Any) -> Any:
        number = checked(key, value, _range(record, key))
        return value if isinstance(value, torch.Tensor | np.ndarray) else number

    keys = {key for key, x in record.settings.items() if isinstance(x, Number)} - {"betas"}
    group |= {key: plain(key, value) for key, value in group.items() if key in keys}
    if "betas" in group:
        # As in torch, a group's own list can still be assigned to.
        kind = list if type(group["betas"]) is list and "params" in group else tuple
        group["betas"] = kind(map(plain, _BETAS, pair_of(group["betas"])))
    group |= {key: bool(value) for key, value in group.items() if isinstance(value, np.bool_)}


def pair_of(betas: Any) -> tuple[Any, Any]:
    try:
        first, second = betas
    except (TypeError, ValueError):
        raise OptgraphError(f"betas: expected two numbers, got {brief(betas)}") from None
    return first, second


def read(group: Mapping[str, Any], keys: Sequence[str]) -> list[float]:
    try:
        given = [group[key] if key not in _BETAS else _beta(group, key) for key in keys]
    except KeyError as error:
        raise OptgraphError(f"a parameter group lacks {error}") from None
    return [
        value if type(value) is float else checked(key, value, values.number)
        for key, value in zip(keys, given, strict=True)
    ]


def check(numbers: Mapping[str, float], record: Optimizer) -> None:
    for key, value in numbers.items():
        checked(key, value, _range(record, key))


def _range(record: Optimizer, key: str) -> Any:
    return record.torch_ranges.get(key) or record.range_of(key)


def _beta(group: Mapping[str, Any], key: str) -> Any:
    return pair_of(group["betas"])[_BETAS[key]] if "betas" in group else group[key]


def checked(key: str, value: Any, allowed: Any) -> float:
    is_single = isinstance(value, np.ndarray) and value.size == 1
    return float(errors.checked(key, value.item() if is_single else value, allowed))

"""The numbers of a parameter group, which may be of any type and change at any time."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from optgraph.base import errors
from optgraph.base.errors import OptgraphError, brief
from optgraph.compiler.optimizers.record import Number, Optimizer
from optgraph.format import values

_BETAS = ("beta1", "beta2", "beta3")


def make_plain(group: dict[str, Any], record: Optimizer) -> None:
    """So that a `state_dict` holds no objects of a configuration library, and loads safely.

    Tensors and arrays stay, since their owners change them in place.
    """

    def plain(key: str, value: Any) -> Any:
        number = checked(key, value, _range(record, key))
        return value if isinstance(value, torch.Tensor | np.ndarray) else number

    keys = {key for key, x in record.settings.items() if isinstance(x, Number)} - {"betas"}
    group |= {key: plain(key, value) for key, value in group.items() if key in keys}
    if "betas" in group and "betas" in record.settings:
        # As in torch, a group's own list can still be assigned to.
        kind = list if type(group["betas"]) is list and "params" in group else tuple
        betas = _betas(group["betas"], len(record.settings["betas"].default))
        group["betas"] = kind(map(plain, betas, betas.values()))
    group |= {key: bool(value) for key, value in group.items() if isinstance(value, np.bool_)}


def _betas(betas: Any, count: int) -> dict[str, Any]:
    try:
        return dict(zip(_BETAS[:count], betas, strict=True))
    except (TypeError, ValueError):
        expected = values.IN_WORDS[count]
        raise OptgraphError(f"betas: expected {expected} numbers, got {brief(betas)}") from None


def read(group: Mapping[str, Any], keys: Collection[str]) -> list[float]:
    betas = {}
    if "beta2" in keys and "betas" in group:
        # A custom rule's third stands on its own.
        betas = _betas(group["betas"], 3 if "beta3" in keys and "beta3" not in group else 2)
    try:
        given = [betas[key] if key in betas else group[key] for key in keys]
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


def checked(key: str, value: Any, allowed: Any) -> float:
    is_single = isinstance(value, np.ndarray) and value.size == 1
    return float(errors.checked(key, value.item() if is_single else value, allowed))

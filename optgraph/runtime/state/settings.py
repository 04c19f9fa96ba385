"""The rules that a step's numeric settings must keep, as the tables of `native/protocol.h`.

A table names a setting by its place. For Python that is its address, and for an exported library
its offset in the state's memory.
"""

import math
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from optgraph.base.dtypes import Array
from optgraph.format import values
from optgraph.format.contract import Role
from optgraph.format.spec import Spec
from optgraph.native.runtime import NO_PLACE

# Gives the place of a setting from its key and its group's index, which is None for a shared one.
PlaceOf: TypeAlias = Callable[[str, int | None], int]


class Setting(NamedTuple):
    """One number of a group, or with no group, one that the whole step shares."""

    key: str
    group: int | None
    initial: float
    allowed: values.Range

    def row(self, place_of: PlaceOf) -> tuple[int, float, float, float, int]:
        """The fields of C's `Setting`, whose bounds are both included and finite."""
        allowed, largest = self.allowed, sys.float_info.max
        low, high = max(allowed.low, -largest), min(allowed.high, largest)
        if allowed.open_low:
            low = math.nextafter(low, math.inf)
        if allowed.open_high:
            high = math.nextafter(high, -math.inf)
        place = place_of(self.key, self.group)
        return place, float(self.initial), float(low), float(high), int(allowed.whole)


class Order(NamedTuple):
    """The settings at two places and `gap` must add up to at most the one at `limit`."""

    first: int
    second: int
    limit: int
    gap: float
    problem: str


class Agreement(NamedTuple):
    """The settings at two places must be equal when a step begins."""

    first: int
    second: int
    problem: str


def places_in(arrays: Mapping[str, Array]) -> PlaceOf:
    """The addresses of the settings among a state's arrays."""

    def address_of(key: str, group: int | None) -> int:
        array = arrays[Role.HYPER.of(key)]
        return int(array.ctypes.data) + array.itemsize * (group or 0)

    return address_of


def allowed_range(spec: Spec, key: str, group: int | None) -> values.Range:
    if group is None:
        return values.shared_range(key)
    return spec.groups[group].traits.ranges.get(key, values.ANY)


def of_manifest(spec: Spec) -> list[Setting]:
    """Each group's settings in turn, and then the shared ones."""
    owners: list[tuple[int | None, Mapping[str, float]]]
    owners = [(index, group.hyper) for index, group in enumerate(spec.groups)]
    owners.append((None, spec.hyper))
    return [
        Setting(key, group, initial, allowed_range(spec, key, group))
        for group, numbers in owners
        for key, initial in numbers.items()
    ]


def orders(spec: Spec, place_of: PlaceOf) -> list[Order]:
    """The conflicts that `values.conflict` finds in a manifest, as a table."""
    found = []
    for keys, gap, limit, problem in values.orders(spec.hyper, spec.emas):
        first, second, *_ = *(place_of(key, None) for key in keys), NO_PLACE
        limit_place = place_of(limit, None) if limit else NO_PLACE
        found.append(Order(first, second, limit_place, float(gap), problem))
    return found


def agreements(spec: Spec, place_of: PlaceOf) -> list[Agreement]:
    """For each number that a rule's groups must share, the first group with each of the others."""
    found = []
    for (kind, key), (first, *others) in spec.common_numbers().items():
        place, problem = place_of(key, first), values.uncommon(kind, key)
        found += [Agreement(place, place_of(key, other), problem) for other in others]
    return found

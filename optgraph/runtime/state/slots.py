"""`TrainState.slots`: each parameter's state under the names that its rule uses."""

import functools
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.names import Named
from optgraph.format import codecs
from optgraph.format.contract import Role, slot_of, tensor_name
from optgraph.format.spec import Parameter, Spec
from optgraph.runtime.arrays.layout import axis_order
from optgraph.runtime.arrays.recoding import StoredValue, elements_of, filled, types_of

_ViewOrDecoder = Array | Callable[[], Array]


class _Slots(Named[_ViewOrDecoder]):
    """One parameter's state, as live views. A packed value is decoded each time that it is read."""

    def __getitem__(self, name: str) -> Array:
        item = super().__getitem__(name)
        return item() if callable(item) else item

    def __repr__(self) -> str:
        return repr(dict(self))


def slots_of(spec: Spec, arrays: Mapping[str, Array]) -> Mapping[str, Mapping[str, Array]]:
    """By each name of each parameter. `arrays` is the state, by its names in the graph."""
    slots = {}
    for index, parameter in enumerate(spec.parameters):
        items = _tensors_of(parameter, arrays)
        if rule := spec.groups[parameter.group].rule:
            items |= {word: arrays[Role.SCALAR.of(word)][index, ...] for word in rule.scalars}
            items |= {word: arrays[Role.OVERALL.of(word)][...] for word in rule.overall}
        slots[parameter.name] = _Slots(f"slot of {parameter.name!r} named", items)
    return cast(Named[Named[Array]], Named("parameter with state named", spec.with_ties(slots)))


def _tensors_of(parameter: Parameter, arrays: Mapping[str, Array]) -> dict[str, _ViewOrDecoder]:
    """A packed value stands in the place of its parts. A split weight is shown as a master."""
    names = [tensor_name(slot, parameter.name) for slot in parameter.slots]
    items: dict[str, _ViewOrDecoder] = {slot_of(name): arrays[name].view() for name in names}
    types = types_of(parameter)
    for name in types:
        if not codecs.storage(name, types[name], types).codec.is_packed:
            continue
        own = arrays[name]
        value = StoredValue.planned(name, own.shape, types, axis_order(own))
        for part in value.names[1:]:
            del items[slot_of(part)]
        shown_as = slot_of(name) if name in names else "master"
        items[shown_as] = functools.partial(_decoded, value, [arrays[x] for x in value.names])
    return items


def _decoded(value: StoredValue, stored: list[Array]) -> Array:
    values = value.decoded([elements_of(array) for array in stored])
    array = filled(np.empty(value.shape, np.float32), values)
    array.flags.writeable = False
    return array

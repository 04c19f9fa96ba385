"""How state starts: in a new run, and where a load or a change of the model has left a gap."""

from collections.abc import Collection

from optgraph.format import codecs
from optgraph.format.averages import is_average
from optgraph.format.contract import Role, owner_of, role_of, slot_of
from optgraph.format.spec import Parameter, Spec
from optgraph.runtime.arrays.store import Store, TensorT


def follows_weights(slot: str) -> bool:
    """Whether a slot can be made again from the weights, as an average or a master can."""
    return is_average(slot) or codecs.is_weight_part(slot)


def essential_slots(spec: Spec, parameter: Parameter) -> list[str]:
    """The moments and their codecs' parts without which a parameter cannot go on.

    If one started from zero beside a high step count, the next updates would be huge.
    """
    group = spec.groups[parameter.group]
    return [
        slot
        for slot in parameter.slots
        if not follows_weights(slot) and slot not in group.traits.restartable
    ]


def give_starting_values(store: Store[TensorT], zeros: Collection[str]) -> None:
    """Of the store's tensors that are named in `zeros`, fill those that do not start as zeros."""
    for running in store.spec.running:
        if Role.RUNNING.of(running.name) in zeros:
            store.view(Role.RUNNING.of(running.name))[...] = running.initial
    slots = [name for name in zeros if role_of(name) is Role.SLOT]
    # An average that has not begun needs no values, since its first update is a copy.
    begun = set(filter(store.has_average, filter(is_average, {*map(slot_of, slots)})))
    for name in slots:
        if codecs.is_copy(slot_of(name)):
            source = codecs.whole_of(name, store.tensors)
        elif slot_of(name) in begun:
            source = Role.PARAM.of(owner_of(name))
        else:
            continue
        assert source
        store.library.write(store.tensors[name], store.tensors[source])

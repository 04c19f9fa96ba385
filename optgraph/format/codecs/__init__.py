"""The storage formats, a file each, and their registry. Tensors go by their names in the graph."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import NamedTuple

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, listing
from optgraph.format import contract
from optgraph.format.codecs import eight_bit, linear, master, plain, split, stochastic
from optgraph.format.codecs.definition import Codec as Codec
from optgraph.format.contract import CUSTOM_SLOT, WEIGHTS, Role, slot_of, tensor_name
from optgraph.format.spec import Parameter, Spec

PLAIN, STOCHASTIC, MASTER = plain.Plain(), stochastic.Stochastic(), master.Master()
EIGHT_BIT, LINEAR = eight_bit.EightBit(), linear.Linear()
_PACKED = (split.Split16(), split.Split8(), EIGHT_BIT, LINEAR)
CODECS: dict[str, Codec] = {codec.name: codec for codec in (PLAIN, STOCHASTIC, MASTER, *_PACKED)}


class Storage(NamedTuple):
    """The codec of one value, and the names of the tensors that hold it."""

    codec: Codec
    # The value's own tensor, and then the parts.
    names: list[str]


def check_is_new(codec: Codec) -> None:
    """Refuse a format that stored files could not tell from those in `CODECS`."""
    is_taken = any(x.name == codec.name or x.parts.keys() & codec.parts for x in CODECS.values())
    if is_taken or not (codec.parts and codec.dtype):
        raise OptgraphError(f"the codec {codec.name!r} needs a dtype, and its own name and parts")


def suiting(codec: Codec, holds: str) -> Codec:
    """The codec that stores a slot where the manifest names `codec`. `holds` is `Slot.holds`."""
    return LINEAR if codec is EIGHT_BIT and holds == "direction" else codec


def storage(name: str, dtype: str, among: Container[str]) -> Storage:
    """How the value `name` is stored, which shows in the names of the tensors `among`
    which it is.
    """
    owner = contract.owner_of(name)
    for codec in CODECS.values():
        parts = [tensor_name(x, owner) for x in codec.beside(name.removesuffix(f"/{owner}"))]
        if parts and all(part in among for part in parts):
            return Storage(codec, [name, *parts])
    is_rounded = dtypes.is_narrow(dtype) and contract.role_of(name) is not Role.RUNNING
    return Storage(STOCHASTIC if is_rounded else PLAIN, [name])


def storages(spec: Spec) -> dict[str, Storage]:
    """The storage of each value of a step's state, by the name of its own tensor."""
    types = {tensor.name: tensor.dtype for tensor in contract.state_tensors(spec)}
    found = {
        name: storage(name, x, types) for name, x in types.items() if not whole_of(name, types)
    }
    if strays := types.keys() - {name for x in found.values() for name in x.names}:
        raise OptgraphError(f"no known storage format has {listing(sorted(strays))}")
    return found


def rounded(parameters: Iterable[Parameter]) -> list[str]:
    """The slots, `param` among them, that a step rounds stochastically."""
    slots = []
    for p in {(p.dtype, p.grad_dtype, *p.slots.items()): p for p in parameters}.values():
        for name, (codec, _) in storages(Spec((p,), ())).items():
            is_written = p.grad_dtype or contract.role_of(name) is Role.SLOT
            if codec.is_random and is_written:
                slots.append(slot_of(name))
    return list(dict.fromkeys(slots))


def unpacked(spec: Spec) -> Spec:
    """The same step, with float32 slots in the place of all packed ones."""

    def widened(p: Parameter) -> Parameter:
        slots = {s: x if x in dtypes.FLOATS else "float32" for s, x in p.slots.items()}
        packed = [s for s, x in p.slots.items() if "." in s and x in dtypes.PACKED]
        master = MASTER.parts if any(map(is_weight_part, packed)) else {}
        return replace(p, slots=master | {s: x for s, x in slots.items() if s not in packed})

    return replace(spec, parameters=tuple(map(widened, spec.parameters)))


def smallest_square(dtype: str) -> float:
    """The least positive number that a slot of this dtype holds, or 0 for float32 and wider."""
    if dtype in dtypes.PACKED:
        return eight_bit.SMALLEST
    return float(dtypes.LIMITS[dtype].smallest_subnormal) if dtypes.is_narrow(dtype) else 0


def whole_of(name: str, among: Container[str]) -> str | None:
    """The tensor that `name` is a part of, if it is a part and that tensor is in `among`.

    For example, "master/w" is a part of "param/w", and "slot/m.scales/w" one of "m/w".
    """
    slot, owner = contract.split_name(name)
    if is_copy(slot):
        slots = [role.value for role in WEIGHTS]
    elif "." in slot:
        word = slot.partition(".")[0]
        slots = [word, CUSTOM_SLOT + word]
    else:
        return None
    candidates = (tensor_name(slot, owner) for slot in slots)
    return next((candidate for candidate in candidates if candidate in among), None)


def is_copy(slot: str) -> bool:
    """Whether a slot is a master copy, which starts as its weight and not as zeros."""
    return slot in MASTER.parts


def is_weight_part(slot: str) -> bool:
    """Whether a slot holds more digits of a weight: a master, or the rest of a split one."""
    return is_copy(slot) or slot.removeprefix(CUSTOM_SLOT).startswith("param.")

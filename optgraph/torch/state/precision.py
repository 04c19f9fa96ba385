"""Bring `optimizer.state` to the precision that its groups ask for.

The runtime's `StoredValue` does the converting. This module finds the tensors under torch's keys,
and makes new ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from optgraph import optimizers
from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, brief
from optgraph.format import codecs, contract
from optgraph.format.contract import tensor_name
from optgraph.format.spec import SCALES, Parameter, Spec, Tensor
from optgraph.runtime.arrays.recoding import (
    Elements,
    StoredValue,
    elements_of,
    filled,
    spans,
    types_of,
)
from optgraph.runtime.arrays.views import as_array
from optgraph.torch.aliases import State, States
from optgraph.torch.groups.description import Description
from optgraph.torch.memory.tensors import (
    PLAIN_CLASSES,
    empty_part,
    is_sharded,
    local,
    order_like,
    plain,
    require_memory,
    sharded_like,
)
from optgraph.torch.state.keys import BLOCK_ORDER, CODES, key_of, keys_of

_HOST = torch.device("cpu")
# A bfloat16 weight that can take any rest. Its last bit is even, so no rest rounds it to another.
_ANY_WEIGHT = 1.5


class Held(NamedTuple):
    """How a parameter's state holds one value."""

    codec: codecs.Codec
    # The key of the value's own tensor. None for the weight, which is not in the state.
    own: str | None
    parts: list[str]

    @property
    def keys(self) -> list[str]:
        return self.parts if self.own is None else [self.own, *self.parts]


def convert_states(description: Description, states: States) -> list[str]:
    """Give each value the codec and the blocks that its parameter has now.

    Returns the keys of those that lost digits. A change of a plain tensor's dtype is left to the
    copy that lays it out.
    """
    rounded = []
    for parameter in description.trained:
        weight = description.tensors[parameter.name]
        state = states.get(weight)
        # Only the names of a packed value's parts have a dot.
        if state and any("." in str(key) for key in (*state, *parameter.slots)):
            with torch.inference_mode(False):
                rounded += _Conversion(description.spec, parameter, weight, state).run()
    return rounded


def how_held(spec: Spec, parameter: Parameter, slot: str, state: State) -> Held | None:
    """How the state holds a slot, or the weight's master for the slot "param".

    Returns None if it lacks the value. It refuses codes that could pass for numbers.
    """
    own = None if slot == "param" else key_of(spec, parameter, slot)
    if own and own + CODES in state:
        if state.get(own) is not None:
            raise OptgraphError(
                f"the state of {parameter.name!r} has both {own!r} and {own + CODES!r}; to start "
                "it afresh, delete optimizer.state[parameter]"
            )
        own += CODES
    if own and not torch.is_tensor(state.get(own)):
        return None

    possible = [part for codec in codecs.CODECS.values() for part in codec.beside(slot)]
    keys = {tensor_name(part, parameter.name): key_of(spec, parameter, part) for part in possible}
    present = [name for name, key in keys.items() if torch.is_tensor(state.get(key))]
    codec, (_, *parts) = codecs.storage(tensor_name(slot, parameter.name), "float32", present)
    held = Held(codec, own, [keys[part] for part in parts])

    expected = dict(zip(held.parts, codec.parts.values(), strict=True)) if codec.is_packed else {}
    if own and codec.has_blocks:
        holds = optimizers.of_group(spec.groups[parameter.group]).slot(slot).holds
        expected[own] = "uint8" if holds == "square" else "int8"
    elif own and (own.endswith(CODES) or not state[own].is_floating_point()):
        raise OptgraphError(f"the {own} of {parameter.name!r} has codes, but not their scales")
    for key, dtype in expected.items():
        if dtypes.name_of(state[key]) != dtype:
            raise OptgraphError(
                f"the {key} of {parameter.name!r} is {state[key].dtype}, expected {dtype}; packed "
                "state does not survive a cast, such as the one in torch's load_state_dict"
            )
    return held


def unpacked(
    codec: codecs.Codec, tensors: Sequence[torch.Tensor], dtype: str, order: Sequence[int] = ()
) -> torch.Tensor:
    """This rank's part of a packed value, as one tensor on the host. `order` is its blocks'."""
    value = _stored_value(codec, tensors, order)
    result = empty_part(Tensor("", value.shape, dtype), local(tensors[0]), _HOST)
    filled(as_array(result, "a tensor of the state"), _read(value, tensors))
    return result


def block_order_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a state keeps under `BLOCK_ORDER` for blocks that follow this tensor's memory."""
    return torch.tensor(_memory_order(tensor), device=local(tensor).device)


def saved_block_order(state: State, codes: torch.Tensor) -> list[int]:
    """The order of the axes in the blocks of these codes."""
    if is_block_order_zeroed(state, codes):
        return _memory_order(codes)
    given = state.get(BLOCK_ORDER)
    order: list[int] = torch.as_tensor(() if given is None else given).long().flatten().tolist()
    if sorted(order) != list(range(codes.ndim)):
        raise OptgraphError(f"the state has 8-bit moments, but {brief(given)} for {BLOCK_ORDER!r}")
    return order


def is_block_order_zeroed(state: State, codes: torch.Tensor) -> bool:
    """Whether a loop has zeroed all the state's tensors. The codes' strides then give the order."""
    given = state.get(BLOCK_ORDER)
    return isinstance(given, torch.Tensor) and given.tolist() == [0] * codes.ndim


class _Conversion:
    """Converts all of one parameter's values or none, since their blocks share one order."""

    def __init__(
        self, spec: Spec, parameter: Parameter, weight: torch.Tensor, state: State
    ) -> None:
        self._spec, self._parameter, self._weight, self._state = spec, parameter, weight, state
        self._keys = keys_of(spec, parameter, weight)

    def run(self) -> list[str]:
        """Returns the keys of the values that lost digits."""
        parameter, state = self._parameter, self._state
        outdated: list[str] = []
        rounded: list[str] = []
        new: dict[str, torch.Tensor] = {}
        for name, (codec, _) in codecs.storages(Spec((parameter,), ())).items():
            slot = contract.key_of(name)
            held = how_held(self._spec, parameter, slot, state)
            parts = [self._keys[part] for part in codec.beside(slot)]
            wanted = Held(codec, self._keys.get(slot), parts)
            if held is None or not self._must_change(held, wanted):
                continue
            outdated += held.keys
            recoded = self._recode(slot, held, wanted)
            new |= recoded
            if recoded and self._loses_digits(held, wanted):
                rounded.append(held.keys[0])

        for key in outdated:
            del state[key]
        state |= new
        if any(key.endswith(SCALES) for key in new):
            state[BLOCK_ORDER] = block_order_of(self._weight)
        elif not any(str(key).endswith(SCALES) for key in state):
            state.pop(BLOCK_ORDER, None)
        return rounded

    def _must_change(self, held: Held, wanted: Held) -> bool:
        if held.own is None and not (held.parts and wanted.parts):
            return False  # A master that only one side has starts afresh, or is dropped.
        if held.keys != wanted.keys:
            return True
        return wanted.codec.has_blocks and self._block_order(held) != _memory_order(self._weight)

    def _block_order(self, held: Held) -> list[int]:
        if not held.codec.has_blocks:
            return []
        return saved_block_order(self._state, self._state[held.keys[0]])

    def _recode(self, slot: str, held: Held, wanted: Held) -> dict[str, torch.Tensor]:
        """The new tensors by their keys, or none if the value is to start afresh."""
        parameter, weight = self._parameter, self._weight
        codec, sources = held.codec, [self._state[key] for key in held.keys]
        if codec is codecs.MASTER:
            # It is read without the weight, since the model may be loaded afterwards.
            codec = codecs.PLAIN
        elif held.own is None:
            sources.insert(0, weight)
        rows = (parameter.rows[slot],) if slot in parameter.rows else ()
        name, shape = tensor_name(slot, parameter.name), (*rows, *local(weight).shape)
        new = StoredValue.planned(name, shape, types_of(parameter), _memory_order(weight))
        if not self._can_go_on(held, codec, sources, shape):
            return {}

        if held.own is None and codec.is_packed and wanted.codec.is_packed:
            # One rest follows from the other alone, and the model may be loaded afterwards.
            sources[0] = torch.full(shape, _ANY_WEIGHT, dtype=weight.dtype, device=_HOST)
        old = _stored_value(codec, sources, self._block_order(held))
        keys = (wanted.own, *wanted.parts)
        made = {key: self._empty(x) for key, x in zip(keys, new.tensors, strict=True) if key}
        targets = [as_array(made[key], key) if key else None for key in keys]
        new.encode_into(targets, _read(old, sources))
        # Each rank has blocks of its own, so scales are never sharded.
        return {
            key: beside(tensor, local(weight) if key.endswith(SCALES) else weight)
            for key, tensor in made.items()
        }

    def _can_go_on(
        self, held: Held, codec: codecs.Codec, sources: list[torch.Tensor], shape: tuple[int, ...]
    ) -> bool:
        """Whether the old tensors fit the weight. If not, a moment that has stepped is refused."""
        old = _stored_value(codec, sources)
        are_sharded = [is_sharded(self._weight) and not contract.is_scales(x) for x in old.names]
        fits = old.shape == shape and old.is_consistent
        fits = fits and are_sharded == [is_sharded(source) for source in sources]
        if held.own is None:
            return fits and codec.dtype in (None, self._parameter.dtype)
        if not fits and self._state.get("step", 1):
            raise OptgraphError(
                f"the {held.own} of {self._parameter.name!r} has the shape "
                f"{list(sources[0].shape)}, and does not fit its parameter's "
                f"{list(self._weight.shape)}, its shards or its scales; if the parameter was "
                "resized, delete optimizer.state[parameter] to start it afresh"
            )
        return fits

    def _empty(self, wanted: Tensor) -> torch.Tensor:
        if contract.is_scales(wanted.name):
            return torch.empty(wanted.shape, dtype=getattr(torch, wanted.dtype), device=_HOST)
        return empty_part(wanted, local(self._weight), _HOST)

    def _loses_digits(self, held: Held, wanted: Held) -> bool:
        """Whether the value is rounded. A shard's moment that we saved unpacked is not."""
        if not wanted.codec.is_random or held.codec.has_blocks:
            return False
        tensor = self._state[held.keys[0]]
        if held.parts or tensor.dtype != torch.bfloat16 or _is_wrapper(local(tensor)):
            return True
        if wanted.codec is codecs.LINEAR:
            return not is_sharded(tensor)
        # A code has none of a bfloat16's last four bits.
        bits = elements_of(_on_host(tensor).view("int16"))
        return any((bits(*span) & 0xF).any() for span in spans(local(tensor).numel()))


def beside(part: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, moved to the device of `like` and sharded as that is."""
    return sharded_like(part.to(local(like).device), like)


def _stored_value(
    codec: codecs.Codec, tensors: Sequence[torch.Tensor], order: Sequence[int] = ()
) -> StoredValue:
    """Describes this rank's parts of a value's tensors. The names matter only for their roles."""
    names = [tensor_name(slot, "any") for slot in ("param", *codec.beside("param"))]
    parts = [
        Tensor(name, tuple(local(tensor).shape), dtypes.name_of(tensor))
        for name, tensor in zip(names, tensors, strict=True)
    ]
    return StoredValue.found(names[0], {part.name: part for part in parts}, order)


def _read(value: StoredValue, tensors: Sequence[torch.Tensor]) -> Elements:
    return value.widened([elements_of(_on_host(tensor)) for tensor in tensors])


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return order_like(local(tensor), tensor.ndim)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of another package's class, which keeps its values in other tensors."""
    return type(tensor) not in PLAIN_CLASSES and not tensor.data_ptr()


def _on_host(tensor: torch.Tensor) -> dtypes.Array:
    require_memory(tensor, "a tensor of the state")
    if _is_wrapper(local(tensor)):
        # Its own `copy_` decodes it, as torchao's quantized moments need.
        decoded = torch.empty(local(tensor).shape, dtype=torch.float32, device=tensor.device)
        tensor = decoded.copy_(local(tensor))
    return as_array(plain(tensor).detach().cpu().resolve_neg(), "a tensor of the state")

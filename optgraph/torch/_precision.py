"""The keys of a value's tensors in `optimizer.state`, and changes from one storage to another."""

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.compiler import codecs, optimizers
from optgraph.format.contract import CUSTOM_SLOT, tensor_name
from optgraph.format.spec import SCALES, Parameter, Spec, Tensor, scales_shape
from optgraph.runtime.arrays import recoding
from optgraph.runtime.arrays.views import as_array
from optgraph.torch import _tensors
from optgraph.torch._describing import Description
from optgraph.torch._tensors import is_sharded, local

# The axes from the slowest in the blocks to the fastest. Not every file keeps a tensor's strides.
BLOCK_ORDER = "block_order"
# After the key of a moment in 8 bits, so that torch's optimizers do not take it for the moment.
# A shard's key is plain, since `state_dict` gives it unpacked and torch goes by the live keys.
CODES = ".codes"


class _Stored(NamedTuple):
    codec: codecs.Codec
    # Of the own tensor, which for a weight is not in the state, and then of the parts.
    keys: list[str]


def key_of(spec: Spec, slot: str) -> str:
    """A slot's name in `optimizer.state`, which is torch's own where torch has one."""
    word, dot, part = slot.removeprefix(CUSTOM_SLOT).partition(".")
    return optimizers.find(spec.optimizer).slot(word).torch_name + dot + part


def keys_of(spec: Spec, parameter: Parameter, tensor: Any) -> dict[str, str]:
    """By the slots' names in the spec."""
    suffix = "" if is_sharded(tensor) else CODES
    return {
        slot: key_of(spec, slot) + suffix * (dtype in dtypes.PACKED and "." not in slot)
        for slot, dtype in parameter.slots.items()
    }


def block_order(tensor: Any) -> Any:
    order = _tensors.order_like(local(tensor), tensor.ndim)
    return torch.tensor(order, device="cpu")


def convert(description: Description, states: Mapping[Any, dict[str, Any]]) -> list[str]:
    """Give each value the storage and the blocks that its parameter has now.

    Returns the keys of those that lost digits. A plain tensor is left to be cast.
    """
    spec, rounded = description.spec, []
    storages = codecs.storages(spec)
    for parameter in description.trained:
        tensor = description.tensors[parameter.name]
        if not (state := states.get(tensor)):
            continue
        keys, changes = keys_of(spec, parameter, tensor), dict[str, Any]()
        for slot in ("param", *parameter.slots):
            if storage := storages.get(tensor_name(slot, parameter.name)):
                parts = [keys[part] for part in storage.codec.beside(slot)]
                had, has = (
                    _held(spec, slot, state),
                    _Stored(storage.codec, [keys.get(slot, ""), *parts]),
                )
                if _must_change(had, has, state, tensor):
                    changes |= dict.fromkeys(had.keys) | _recoded(
                        parameter, slot, had, has, state, tensor
                    )
                    rounded += [key_of(spec, slot)] * _loses_digits(had, has, state)
        if changes:
            changes[BLOCK_ORDER] = block_order(tensor) if parameter.has_blocks else None
            state |= changes
            for key in [key for key, x in changes.items() if x is None]:
                del state[key]
    return rounded


def portable(state: MutableMapping[str, Any]) -> None:
    """For a `state_dict`. Other ranks will have other blocks, so a shard's moments are unpacked,
    into the bfloat16 that holds them exactly.
    """
    for key in [x.removesuffix(SCALES) for x in state if str(x).endswith(SCALES)]:
        if is_sharded(codes := state.get(key)):
            part = local(codes)
            values = _values(codecs.EIGHT_BIT, [codes, state.pop(key + SCALES)], state)
            made = _on_host(Tensor(key, tuple(part.shape), "bfloat16"), part)
            recoding.filled(as_array(made, key), values)
            state[key] = _tensors.sharded_like(made.to(part.device), codes)
    if not any(str(key).endswith(SCALES) for key in state):
        state.pop(BLOCK_ORDER, None)


def _held(spec: Spec, slot: str, state: Mapping[str, Any]) -> _Stored:
    key = "" if slot == "param" else key_of(spec, slot)
    own = key + CODES if key + CODES in state else key
    for codec in codecs.CODECS.values():
        parts = [key_of(spec, part) for part in codec.beside(slot)]
        if parts and all(torch.is_tensor(state.get(part)) for part in parts):
            return _Stored(codec, [own, *parts])
    return _Stored(codecs.PLAIN, [key])


def _must_change(had: _Stored, has: _Stored, state: Mapping[str, Any], tensor: Any) -> bool:
    if had.keys[0] and not torch.is_tensor(state.get(had.keys[0])):
        return False
    if had.keys == has.keys:
        return has.codec.has_blocks and _order(state, tensor) != block_order(tensor).tolist()
    # A weight's parts can start afresh, or be dropped.
    return bool(had.keys[0] or (had.codec.parts and has.codec.parts))


def _loses_digits(had: _Stored, has: _Stored, state: Mapping[str, Any]) -> bool:
    """A bfloat16 moment may be one that `portable` gave."""
    is_wider = had.codec.parts or state[had.keys[0]].itemsize > 2
    return bool(has.codec.is_random and has.codec is not had.codec and is_wider)


def _recoded(
    parameter: Parameter, slot: str, had: _Stored, has: _Stored, state: Mapping[str, Any], like: Any
) -> dict[str, Any]:
    """The new tensors by their keys, or none where the old ones no longer serve."""
    codec, sources = had.codec, [state.get(key, like) for key in had.keys]
    if codec is codecs.MASTER:  # alone, since the model's weights may be loaded afterwards
        codec, sources = codecs.PLAIN, sources[1:]
    part, rows = local(like), parameter.shape_of(slot)[: slot in parameter.rows]
    shape = (*rows, *part.shape)
    fitting = [(shape, is_sharded(like))] * len(sources)
    if codec.has_blocks:
        fitting[1] = scales_shape(shape), False
    found = [(tuple(local(x).shape), is_sharded(x)) for x in sources]
    if found != fitting or (slot == "param" and codec.dtype not in (None, parameter.dtype)):
        if slot == "param" or not state.get("step", 1):
            return {}
        raise OptgraphError(
            f"the {had.keys[0]} of {parameter.name!r} has the shape {list(sources[0].shape)}, and "
            f"does not fit its parameter's {list(like.shape)}, its shards or its scales; if the "
            "parameter was resized, delete optimizer.state[parameter] to start it afresh"
        )
    dtype, made = parameter.slots.get(slot, parameter.dtype), {}
    for key, kind in zip(has.keys, (dtype, *has.codec.parts.values()), strict=True):
        if key.endswith(SCALES):
            made[key] = torch.empty(scales_shape(shape), dtype=getattr(torch, kind), device="cpu")
        elif key:
            made[key] = _on_host(Tensor(key, shape, kind), part)
    targets = [as_array(made[key], key) if key else None for key in has.keys]
    values, order = _values(codec, sources, state), block_order(like).tolist()
    recoding.encode_into(targets, has.codec, dtype, values, shape, order)
    placed = {key: x.to(part.device) for key, x in made.items()}
    return {
        k: x if k.endswith(SCALES) else _tensors.sharded_like(x, like) for k, x in placed.items()
    }


def _values(codec: codecs.Codec, tensors: list[Any], state: Mapping[str, Any]) -> recoding.Elements:
    for tensor in tensors:
        _tensors.require_memory(tensor, "a tensor of the state")
    arrays = [as_array(_tensors.plain(x).detach().cpu(), "a tensor of the state") for x in tensors]
    order = _order(state, tensors[0]) if codec.has_blocks else []
    parts = list(map(recoding.elements_of, arrays))
    return recoding.decoding(codec.widened, codec, parts, arrays[0].shape, order)


def _order(state: Mapping[str, Any], tensor: Any) -> list[int]:
    order = [int(axis) for axis in torch.as_tensor(state.get(BLOCK_ORDER, [])).flatten()]
    if sorted(order) != list(range(tensor.ndim)):
        raise OptgraphError(f"the state has moments in 8 bits, but no fitting {BLOCK_ORDER!r}")
    return order


def _on_host(wanted: Tensor, like: Any) -> Any:
    order, dtype = _tensors.order_like(like, len(wanted.shape)), getattr(torch, wanted.dtype)
    return torch.empty_permuted(wanted.shape, order, dtype=dtype, device="cpu")

"""The keys of a value's tensors in `optimizer.state`, and changes from one storage to another."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, brief
from optgraph.compiler import codecs, optimizers
from optgraph.format.contract import CUSTOM_SLOT, tensor_name
from optgraph.format.spec import SCALES, Parameter, Spec, Tensor, scales_shape
from optgraph.runtime.arrays import recoding
from optgraph.runtime.arrays.views import as_array
from optgraph.torch.groups.description import Description
from optgraph.torch.memory import tensors as _tensors
from optgraph.torch.memory.tensors import is_sharded, local

# The axes from the slowest in the blocks to the fastest. Not every file keeps a tensor's strides.
BLOCK_ORDER = "block_order"
# After the key of a moment in 8 bits, so that torch's optimizers do not take it for the moment.
# A shard's key is plain, since `state_dict` gives it unpacked and torch goes by the live keys.
CODES = ".codes"
_LOW16 = "param.low16"
# It takes a rest, and its last bit is even, so no rest rounds it to another.
_ANY_WEIGHT = 1.5


class _Stored(NamedTuple):
    codec: codecs.Codec
    # The key of the value's own tensor. None for a weight, which is not in the state.
    own: str | None
    parts: list[str]

    @property
    def keys(self) -> list[str]:
        return self.parts if self.own is None else [self.own, *self.parts]


def key_of(spec: Spec, parameter: Parameter, slot: str) -> str:
    """A slot's name in `optimizer.state`, which is torch's own where torch has one."""
    word, dot, part = slot.removeprefix(CUSTOM_SLOT).partition(".")
    return optimizers.of_group(spec.groups[parameter.group]).slot(word).torch_name + dot + part


def keys_of(spec: Spec, parameter: Parameter, tensor: Any) -> dict[str, str]:
    """By the slots' names in the spec."""
    suffix = "" if is_sharded(tensor) else CODES
    return {
        slot: key_of(spec, parameter, slot) + suffix * (dtype in dtypes.PACKED and "." not in slot)
        for slot, dtype in parameter.slots.items()
    }


def block_order(tensor: Any) -> Any:
    return torch.tensor(_memory_order(tensor), device=local(tensor).device)


def convert(description: Description, states: Mapping[Any, dict[str, Any]]) -> list[str]:
    """Give each value the storage and the blocks that its parameter has now.

    Returns the keys of those that lost digits. A plain tensor is left to be cast.
    """
    rounded = []
    for parameter in description.trained:
        tensor = description.tensors[parameter.name]
        state = states.get(tensor)
        if state and any("." in str(key) for key in (*state, *parameter.slots)):
            with torch.inference_mode(False):
                rounded += _convert(description.spec, parameter, tensor, state)
    return rounded


def weight_storage(spec: Spec, parameter: Parameter, state: Mapping[str, Any]) -> _Stored | None:
    """The codec of a weight, and the keys of its parts in this state."""
    return _held(spec, parameter, "param", state)


def joined(codec: codecs.Codec, weight: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
    """A split master as a whole one, on the host."""
    master = torch.empty(weight.shape, dtype=torch.float32, device="cpu")
    recoding.filled(as_array(master, "a master"), _values(codec, [weight, rest], {}))
    return master


def portable(state: dict[str, Any]) -> dict[str, Any]:
    """A parameter's state as a `state_dict` has it."""
    saved = dict(state)
    for key, tensor in state.items():
        if is_sharded(tensor) and (found := _scales_beside(key, state)):
            # Other ranks will have other blocks. From bfloat16, the same blocks get the same codes.
            codec, scales_key = found
            values = _values(codec, [tensor, saved.pop(scales_key)], state)
            part = _on_host(Tensor(key, tuple(local(tensor).shape), "bfloat16"), tensor)
            recoding.filled(as_array(part, key), values)
            saved[key] = _placed(part, tensor)
            saved.pop(BLOCK_ORDER, None)
        elif str(key).endswith(CODES) and _was_zeroed(state, tensor):
            saved[BLOCK_ORDER] = block_order(tensor)
    if is_sharded(state.get(_LOW16)):
        # The same bits, since torch.distributed cannot gather an int16.
        saved[_LOW16] = _viewed(state[_LOW16], torch.float16)
    for key in _optional_keys():
        if torch.is_tensor(state.get(key + CODES)):
            # torch would start afresh without this key. On an empty tensor it fails.
            saved[key] = torch.empty(0, device=state[key + CODES].device)
    return saved


def _scales_beside(key: str, state: Mapping[str, Any]) -> tuple[codecs.Codec, str] | None:
    """The codec of a shard's codes, and the key of their scales."""
    for codec in (x for x in codecs.CODECS.values() if x.has_blocks):
        (part,) = codec.parts
        if f"{key}.{part}" in state:
            return codec, f"{key}.{part}"
    return None


def from_portable(saved: dict[str, Any]) -> dict[str, Any]:
    """Undoes `portable`, except that `convert` packs the moments."""
    state = dict(saved)
    for key in _optional_keys():
        if key + CODES in state and torch.is_tensor(state.get(key)) and not state[key].numel():
            del state[key]
    if getattr(state.get(_LOW16), "dtype", None) == torch.float16:
        state[_LOW16] = _viewed(state[_LOW16], torch.int16)
    return state


def _optional_keys() -> set[str]:
    """Of the moments that torch takes to be zero if they are missing."""
    return {x.torch_first_step[0] for x in optimizers.OPTIMIZERS.values() if x.torch_first_step}


def _convert(spec: Spec, parameter: Parameter, tensor: Any, state: dict[str, Any]) -> list[str]:
    """All of a parameter's values or none, since they share the order of their blocks."""
    keys, storages = keys_of(spec, parameter, tensor), codecs.storages(Spec((parameter,), ()))
    old, new, rounded = list[str](), dict[str, Any](), []
    for slot in ("param", *parameter.slots):
        if not (storage := storages.get(tensor_name(slot, parameter.name))):
            continue  # a part
        had = _held(spec, parameter, slot, state)
        has = _Stored(storage.codec, keys.get(slot), [keys[x] for x in storage.codec.beside(slot)])
        if had and _must_change(had, has, state, tensor):
            old += had.keys
            if made := _recoded(parameter, slot, had, has, state, tensor):
                new |= made
                rounded += had.keys[:1] * _loses_digits(had, has, state)
    for key in old:
        del state[key]
    state |= new
    if any(key.endswith(SCALES) for key in new):
        state[BLOCK_ORDER] = block_order(tensor)
    elif not any(str(key).endswith(SCALES) for key in state):
        state.pop(BLOCK_ORDER, None)
    return rounded


def _held(spec: Spec, parameter: Parameter, slot: str, state: Mapping[str, Any]) -> _Stored | None:
    """How the state holds a value, if it does. Codes must never pass for numbers."""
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
    held, wanted = _Stored(codecs.PLAIN, own, []), {}
    for codec in codecs.CODECS.values():
        parts = {key_of(spec, parameter, part): dtype for part, dtype in codec.beside(slot).items()}
        if parts and all(torch.is_tensor(state.get(key)) for key in parts):
            held, wanted = _Stored(codec, own, list(parts)), parts if codec.is_packed else {}
            break
    if own and held.codec.has_blocks:
        is_square = optimizers.of_group(spec.groups[parameter.group]).slot(slot).holds == "square"
        wanted[own] = "uint8" if is_square else "int8"
    elif own and (own.endswith(CODES) or not state[own].is_floating_point()):
        raise OptgraphError(f"the {own} of {parameter.name!r} has codes, but not their scales")
    for key, dtype in wanted.items():
        if dtypes.name_of(state[key]) != dtype:
            raise OptgraphError(
                f"the {key} of {parameter.name!r} is {state[key].dtype}, expected {dtype}; packed "
                "state does not survive a cast, such as the one in torch's load_state_dict"
            )
    return held


def _must_change(had: _Stored, has: _Stored, state: Mapping[str, Any], tensor: Any) -> bool:
    if had.own is None and not (had.parts and has.parts):
        return False  # a weight's parts start afresh, or are dropped
    if had.keys != has.keys:
        return True
    return has.codec.has_blocks and _order(state, state[had.keys[0]]) != _memory_order(tensor)


def _loses_digits(had: _Stored, has: _Stored, state: Mapping[str, Any]) -> bool:
    """Beyond those that `portable` and a change of blocks keep."""
    if not has.codec.is_random or had.codec.has_blocks:
        return False
    if had.parts or (tensor := state[had.keys[0]]).dtype != torch.bfloat16:
        return True
    if _is_wrapper(local(tensor)):
        return True
    if has.codec is codecs.LINEAR:
        return not is_sharded(tensor)
    # A code has none of a bfloat16's last four bits.
    bits = recoding.elements_of(_on_cpu(tensor).view("int16"))
    return any((bits(*span) & 0xF).any() for span in recoding.spans(local(tensor).numel()))


def _recoded(
    parameter: Parameter, slot: str, had: _Stored, has: _Stored, state: Mapping[str, Any], like: Any
) -> dict[str, Any]:
    """The new tensors by their keys, or none where the old ones no longer serve."""
    codec, sources = had.codec, [state[key] for key in had.keys]
    if codec is codecs.MASTER:  # alone, since the model's weights may be loaded afterwards
        codec = codecs.PLAIN
    elif had.own is None:
        sources.insert(0, like)
    shape = (*parameter.shape_of(slot)[: slot in parameter.rows], *local(like).shape)
    fitting = [(shape, is_sharded(like))] * len(sources)
    if codec.has_blocks:
        fitting[1] = scales_shape(shape), False
    fits = fitting == [(tuple(local(x).shape), is_sharded(x)) for x in sources]
    if had.own is None and not (fits and codec.dtype in (None, parameter.dtype)):
        return {}
    if not fits:
        if not state.get("step", 1):
            return {}
        raise OptgraphError(
            f"the {had.own} of {parameter.name!r} has the shape {list(sources[0].shape)}, and "
            f"does not fit its parameter's {list(like.shape)}, its shards or its scales; if the "
            "parameter was resized, delete optimizer.state[parameter] to start it afresh"
        )
    dtype, made = parameter.slots.get(slot, parameter.dtype), {}
    for key, kind in zip((has.own, *has.parts), (dtype, *has.codec.parts.values()), strict=True):
        if key and key.endswith(SCALES):
            made[key] = torch.empty(scales_shape(shape), dtype=getattr(torch, kind), device="cpu")
        elif key:
            made[key] = _on_host(Tensor(key, shape, kind), like)
    targets = [as_array(made[key], key) if key else None for key in (has.own, *has.parts)]
    if had.own is None and codec.is_packed and has.codec.is_packed:
        # One rest follows from the other, and the model's weights may be loaded afterwards.
        sources[0] = torch.full(shape, _ANY_WEIGHT, dtype=like.dtype, device="cpu")
    values = _values(codec, sources, state)
    recoding.encode_into(targets, has.codec, dtype, values, shape, _memory_order(like))
    return {k: _placed(x, local(like) if k.endswith(SCALES) else like) for k, x in made.items()}


def _values(codec: codecs.Codec, tensors: list[Any], state: Mapping[str, Any]) -> recoding.Elements:
    order = _order(state, tensors[0]) if codec.has_blocks else []
    parts = [recoding.elements_of(_on_cpu(tensor)) for tensor in tensors]
    return recoding.decoding(codec.widened, codec, parts, tuple(local(tensors[0]).shape), order)


def _was_zeroed(state: Mapping[str, Any], codes: Any) -> bool:
    """As by a loop that resets every tensor of a state. The codes' strides then tell the order."""
    given: Any = state.get(BLOCK_ORDER)
    return bool(torch.is_tensor(given) and given.tolist() == [0] * codes.ndim)


def _order(state: Mapping[str, Any], codes: Any) -> list[int]:
    if _was_zeroed(state, codes):
        return _memory_order(codes)
    given = state.get(BLOCK_ORDER)
    order: list[int] = torch.as_tensor(() if given is None else given).long().flatten().tolist()
    if sorted(order) != list(range(codes.ndim)):
        raise OptgraphError(f"the state has 8-bit moments, but {brief(given)} for {BLOCK_ORDER!r}")
    return order


def _memory_order(tensor: Any) -> list[int]:
    return _tensors.order_like(local(tensor), tensor.ndim)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of another package's class, which keeps its values in other tensors."""
    return type(tensor) not in _tensors.PLAIN and not tensor.data_ptr()


def _on_cpu(tensor: Any) -> dtypes.Array:
    _tensors.require_memory(tensor, "a tensor of the state")
    if _is_wrapper(local(tensor)):
        # Its own `copy_` decodes it, as torchao's quantized moments need.
        decoded = torch.empty(local(tensor).shape, dtype=torch.float32, device=tensor.device)
        tensor = decoded.copy_(local(tensor))
    return as_array(_tensors.plain(tensor).detach().cpu().resolve_neg(), "a tensor of the state")


def _on_host(wanted: Tensor, like: Any) -> Any:
    order, dtype = _tensors.order_like(local(like), len(wanted.shape)), getattr(torch, wanted.dtype)
    return torch.empty_permuted(wanted.shape, order, dtype=dtype, device="cpu")


def _placed(part: Any, like: Any) -> Any:
    return _tensors.sharded_like(part.to(local(like).device), like)


def _viewed(tensor: Any, dtype: Any) -> Any:
    return _tensors.sharded_like(local(tensor).view(dtype), tensor)

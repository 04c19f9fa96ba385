"""A parameter's packed state in the form that a `state_dict` has, and back."""

import torch

from optgraph.format import codecs
from optgraph.torch.aliases import State
from optgraph.torch.memory.tensors import is_sharded, local, sharded_like
from optgraph.torch.state import precision
from optgraph.torch.state.first_step import optional_keys
from optgraph.torch.state.keys import BLOCK_ORDER, CODES

_LOW16 = "param.low16"


def to_portable(state: State) -> State:
    """A copy that any number of ranks can load, and that torch's classes cannot misread."""
    saved = dict(state)
    for key, tensor in state.items():
        if is_sharded(tensor) and (found := _scales_beside(key, state)):
            # Other ranks will have other blocks. From bfloat16, the same blocks get the same codes.
            codec, scales_key = found
            order = precision.saved_block_order(state, tensor)
            part = precision.unpacked(codec, [tensor, saved.pop(scales_key)], "bfloat16", order)
            saved[key] = precision.beside(part, tensor)
            saved.pop(BLOCK_ORDER, None)
        elif str(key).endswith(CODES) and precision.is_block_order_zeroed(state, tensor):
            saved[BLOCK_ORDER] = precision.block_order_of(tensor)
    if is_sharded(state.get(_LOW16)):
        # The same bits under another type, since torch.distributed cannot gather an int16.
        saved[_LOW16] = _viewed_as(state[_LOW16], torch.float16)
    for key in optional_keys():
        if torch.is_tensor(state.get(key + CODES)):
            # Without this key torch would start afresh in silence. On an empty tensor it fails.
            saved[key] = torch.empty(0, device=state[key + CODES].device)
    return saved


def from_portable(saved: State) -> State:
    """Undo `to_portable`. A shard's moments are packed again later, by `convert_states`."""
    state = dict(saved)
    for key in optional_keys():
        if key + CODES in state and torch.is_tensor(state.get(key)) and not state[key].numel():
            del state[key]
    if getattr(state.get(_LOW16), "dtype", None) == torch.float16:
        state[_LOW16] = _viewed_as(state[_LOW16], torch.int16)
    return state


def _scales_beside(key: str, state: State) -> tuple[codecs.Codec, str] | None:
    """If a shard's tensor is codes: their codec, and the key of their scales."""
    for codec in codecs.CODECS.values():
        if codec.has_blocks:
            (part,) = codec.parts
            if f"{key}.{part}" in state:
                return codec, f"{key}.{part}"
    return None


def _viewed_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return sharded_like(local(tensor).view(dtype), tensor)

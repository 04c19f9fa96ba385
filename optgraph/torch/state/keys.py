"""The keys under which `optimizer.state` holds a parameter's tensors.

They are torch's own where torch has one: the slot "m" is "exp_avg". In 8 bits it is two tensors,
"exp_avg.codes" and "exp_avg.scales".
"""

from collections.abc import Mapping

import torch

from optgraph.base import dtypes
from optgraph.format import codecs, contract, torch_optim
from optgraph.format.contract import CUSTOM_SLOT
from optgraph.format.spec import Parameter, Spec
from optgraph.torch.memory.tensors import is_sharded

# After the key of a moment in 8 bits, so that torch's optimizers do not take it for the moment.
CODES = ".codes"
# The axes from the slowest in the blocks to the fastest. Not every file keeps a tensor's strides.
BLOCK_ORDER = "block_order"
# The rows of each piece of a split weight. The shape of its states does not show where they end.
PIECE_ROWS = "piece_rows"


def key_of(spec: Spec, parameter: Parameter, slot: str) -> str:
    """The key of a slot, without `CODES`."""
    word, dot, part = slot.removeprefix(CUSTOM_SLOT).partition(".")
    rule = spec.groups[parameter.group].rule
    assert rule
    return torch_optim.state_key(rule.kind, word) + dot + part


def keys_of(spec: Spec, parameter: Parameter, tensor: torch.Tensor) -> dict[str, str]:
    """The key of each of a parameter's slots, by the slot's name in the spec."""
    keys = {}
    for slot, dtype in parameter.slots.items():
        keys[slot] = key_of(spec, parameter, slot)
        is_codes = dtype in dtypes.PACKED and "." not in slot
        # A shard's key stays plain, since `state_dict` unpacks it and torch goes by the live keys.
        if is_codes and not is_sharded(tensor):
            keys[slot] += CODES
    return keys


def piece_rows(parameter: Parameter) -> list[int]:
    """What a parameter's state keeps under `PIECE_ROWS`. It is empty if no slot is by piece."""
    matrices = parameter.matrices
    return [rows for rows, _ in matrices.pieces] if matrices and matrices.other_states else []


def guard_keys(spec: Spec) -> list[str]:
    """The keys under which each parameter's state has a guard's numbers. They may be missing."""
    return [
        contract.owner_of(x) for x in contract.guard_states(spec) if contract.is_by_parameter(x)
    ]


def master_keys(state: Mapping[str, object]) -> set[str]:
    """The keys of this state that hold a weight's master, or the rest of a split one."""
    return {key for key in state if codecs.is_weight_part(str(key))}

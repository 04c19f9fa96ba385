"""What a record holds, as plain data."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from optgraph.format import contract
from optgraph.format.contract import Role, role_of, slot_of
from optgraph.runtime.records.record import open_record, read_arrays


def looks_like_record(path: Path) -> bool:
    """Whether a file has the suffix of safetensors, or starts as such a file does.

    It would start with a length of eight bytes, whose upper half is 0, and then a brace.
    """
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError:
        start = b""
    return path.suffix == ".safetensors" or start[4:] == b"\0\0\0\0{"


def is_model(path: Path) -> bool:
    """Whether a file is whole safetensors with nothing of a record in it."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            keys = [*file.keys(), *(file.metadata() or ())]
    except (OSError, SafetensorError):
        return False
    return not any(key == contract.Count.APPLIED or key.startswith("optgraph") for key in keys)


def summarize_record(path: Path) -> dict[str, Any]:
    """Check a record, and return what `optgraph inspect` shows of it."""
    with open_record(path) as record:
        record.verify()
        names = [name for name, t in record.tensors.items() if t.dtype == "int64" and not t.shape]
        counters = {name: int(count) for name, count in read_arrays(record, names).items()}
    memory: Counter[str] = Counter()
    for name, tensor in record.tensors.items():
        if contract.is_tensor(name):
            memory[slot_of(name)] += tensor.length
        elif role_of(name) in (Role.INDICES, Role.VALUES):
            memory[Role.GRAD.value] += tensor.length
    info = record.info
    return info.as_json() | {
        "format": record.format,
        "tensors": list(info.tensors),
        "running": list(info.running),
        "loss": info.loss if info.loss is None or math.isfinite(info.loss) else str(info.loss),
        "emas": [ema.as_json() for ema in info.emas],
        "counters": counters,
        "bytes": dict(memory),
    }

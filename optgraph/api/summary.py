"""What a program is made of and what it costs, as plain data."""

import itertools
from collections import Counter
from typing import Any

from optgraph.api.program import Program, compiled_step
from optgraph.base import dtypes
from optgraph.compiler import codecs
from optgraph.format import contract
from optgraph.format.contract import owner_of, slot_of


def summarize(program: Program) -> dict[str, Any]:
    spec, plan = compiled_step(program).spec, compiled_step(program).plan()
    sizes = {tensor.name: tensor.size for tensor in (*spec.parameters, *spec.running)}

    kernels: dict[str, dict[str, Any]] = {}
    for call in (*plan.reductions, *itertools.chain(*plan.rounds.values()), *plan.sweeps):
        kernel = plan.kernels[call.kernel]
        operands = [a for a in kernel.arguments if a.role in ("tensor", "stacked")]
        written = [kernel.arguments[place] for place in kernel.writes if place is not None] * (
            kernel.kind == "sweep"
        )
        width = sum(
            dtypes.itemsize(x.dtype) * (x.length or 1) / x.block for x in (*operands, *written)
        )
        slots = [slot_of(name) for name in call.tensors]
        entry = kernels.setdefault(
            kernel.name,
            {
                "name": kernel.name,
                "kind": kernel.kind,
                "operands": {s: a.dtype for s, a in zip(slots, operands, strict=True)},
                "tensors": 0,
                "bytes_moved": 0,
            },
        )
        entry["tensors"] += 1
        entry["bytes_moved"] += round(width * sizes[owner_of(call.tensors[0])])

    memory: Counter[str] = Counter()
    for tensor in contract.state_tensors(spec):
        memory[slot_of(tensor.name)] += tensor.size * dtypes.itemsize(tensor.dtype)
    members: list[list[str]] = [[] for _ in spec.groups]
    for parameter in spec.parameters:
        members[parameter.group].append(parameter.name)
        if parameter.grad_dtype:
            memory["grad"] += parameter.size * dtypes.itemsize(parameter.grad_dtype)

    elements = sum(parameter.size for parameter in spec.parameters)
    moved = sum(entry["bytes_moved"] for entry in kernels.values())
    totals = {"held": sum(memory.values()), "moved": moved}
    return {
        "optimizer": spec.optimizer,
        "schedule": spec.schedule,
        "clip": spec.clip,
        "ema": spec.ema,
        "skip_nonfinite": spec.skip_nonfinite,
        "hyper": spec.hyper,
        "tensors": len(spec.parameters),
        "elements": elements,
        "groups": [
            group.as_json() | {"tensors": names, "elements": sum(map(sizes.__getitem__, names))}
            for group, names in zip(spec.groups, members, strict=True)
        ],
        "frozen": [tensor.name for tensor in spec.frozen],
        "tied": spec.ties,
        "running": [running.name for running in spec.running],
        "kernels": list(kernels.values()),
        "memory": dict(memory),
        "bytes_moved": moved,
        "bytes_per_parameter": {
            key: elements and total / elements for key, total in totals.items()
        },
        "rounded_stochastically": codecs.rounded(spec.parameters),
    }

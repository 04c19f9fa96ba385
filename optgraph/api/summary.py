"""What a program is made of and what it costs, as plain data."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from optgraph.api.program import Program, compiled_step
from optgraph.base import dtypes
from optgraph.format import codecs, contract
from optgraph.format.contract import owner_of, slot_of
from optgraph.format.plan import Kernel, Plan
from optgraph.format.spec import Spec
from optgraph.runtime.backends.division import Division
from optgraph.runtime.backends.tables import Tables


def _calls(plan: Plan) -> Iterator[tuple[Kernel, Sequence[str]]]:
    """Each call's kernel, and the names of its tensors. Scratch memory has an empty name."""
    for call in (*plan.reductions, *itertools.chain(*plan.rounds.values()), *plan.sweeps):
        yield plan.kernels[call.kernel], call.tensors
    for call in plan.staged:
        for stage in itertools.chain(*plan.pipelines[call.kernel].phases):
            kernel = plan.kernels[stage.kernel]
            held = stage.operands[: sum(x.role == "tensor" for x in kernel.arguments)]
            yield kernel, [call.tensors[x.index] if x.kind == "tensor" else "" for x in held]


def count_kernels(plan: Plan) -> int:
    """The number of kernels that work on tensors, which are those that `summarize` lists."""
    return len({kernel.name for kernel, _ in _calls(plan)})


def _kernel_summaries(spec: Spec, plan: Plan) -> list[dict[str, Any]]:
    """For each kernel: its operands' dtypes, its number of tensors and the bytes that it moves."""
    sizes = {tensor.name: tensor.size for tensor in (*spec.parameters, *spec.running)}
    parameters = {p.name: p for p in spec.parameters}
    kernels: dict[str, dict[str, Any]] = {}
    for kernel, names in _calls(plan):
        places = [n for n, x in enumerate(kernel.arguments) if x.role in ("tensor", "stacked")]
        dtype_by_slot, moved = {}, 0.0
        for name, place in zip(names, places, strict=True):
            if not name:
                continue
            argument, parameter = kernel.arguments[place], parameters.get(owner_of(name))
            dtype_by_slot[slot_of(name)] = argument.dtype
            size = sizes[owner_of(name)]
            if parameter and parameter.matrices and argument.block == 1:
                size = math.prod(parameter.shape_of(contract.key_of(name)))
            is_written = kernel.kind != "reduce" and place in kernel.writes
            passes = 2 if is_written else 1
            rows = argument.length or 1
            moved += passes * size * dtypes.itemsize(argument.dtype) * rows / argument.block
        described = {"name": kernel.name, "kind": kernel.kind, "operands": dtype_by_slot}
        entry = kernels.setdefault(kernel.name, described | {"tensors": 0, "bytes_moved": 0})
        entry["tensors"] += 1
        entry["bytes_moved"] += round(moved)
    return list(kernels.values())


def summarize(program: Program) -> dict[str, Any]:
    """What `optgraph inspect` shows of a program, in a form that JSON can hold."""
    spec, plan = compiled_step(program).spec, compiled_step(program).plan()
    sizes = {parameter.name: parameter.size for parameter in spec.parameters}
    kernels = _kernel_summaries(spec, plan)

    memory: Counter[str] = Counter()
    for tensor in contract.state_tensors(spec):
        memory[slot_of(tensor.name)] += tensor.size * dtypes.itemsize(tensor.dtype)
    if plan.staged:
        memory["scratch"] = Tables(spec, plan, Division()).scratch_bytes
    members: list[list[str]] = [[] for _ in spec.groups]
    for parameter in spec.parameters:
        members[parameter.group].append(parameter.name)
        if parameter.grad_dtype:
            memory["grad"] += parameter.size * dtypes.itemsize(parameter.grad_dtype)

    elements = sum(parameter.size for parameter in spec.parameters)
    moved = sum(entry["bytes_moved"] for entry in kernels)
    totals = {"held": sum(memory.values()), "moved": moved}
    return {
        "optimizer": spec.optimizer,
        "schedule": spec.schedule,
        "clip": spec.clip,
        "ema": spec.ema,
        "skip_nonfinite": "tensor" if spec.skips_tensors else spec.skip_nonfinite,
        "hyper": spec.hyper,
        "tensors": len(spec.parameters),
        "elements": elements,
        "groups": [
            group.as_json() | {"tensors": names, "elements": sum(sizes[name] for name in names)}
            for group, names in zip(spec.groups, members, strict=True)
        ],
        "frozen": [tensor.name for tensor in spec.frozen],
        "tied": spec.ties,
        "running": [running.name for running in spec.running],
        "kernels": kernels,
        "memory": dict(memory),
        "bytes_moved": moved,
        "bytes_per_parameter": {
            key: total / elements if elements else 0 for key, total in totals.items()
        },
        "rounded_stochastically": codecs.rounded(spec.parameters),
    }

"""What a program is made of and what it costs, as plain data."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from optgraph import optimizers
from optgraph.api.program import Program, compiled_step
from optgraph.base import dtypes
from optgraph.format import codecs, contract
from optgraph.format.contract import slot_of
from optgraph.format.plan import Kernel, Kind, Plan, TensorValue
from optgraph.format.spec import Parameter, Spec
from optgraph.runtime.backends.division import Division
from optgraph.runtime.backends.tables import Tables


def _calls(plan: Plan, kind: Kind) -> Iterator[tuple[Kernel, Sequence[TensorValue | None]]]:
    """Each of a kind's calls: its kernel, and its tensors, with None for scratch memory."""
    for call in (*kind.reductions.values(), *itertools.chain(*kind.rounds.values()), *kind.sweeps):
        yield plan.kernels[call.kernel], call.tensors
    for call in kind.staged:
        for stage in itertools.chain(*plan.pipelines[call.kernel].phases):
            if stage.routine:
                continue
            kernel = plan.kernels[stage.kernel]
            held = stage.operands[: sum(x.role == "tensor" for x in kernel.arguments)]
            yield kernel, [call.tensors[x.index] if x.kind == "tensor" else None for x in held]


def count_kernels(plan: Plan) -> int:
    """The number of kernels that work on tensors, which are those that `summarize` lists."""
    return len({kernel.name for kind in plan.kinds for kernel, _ in _calls(plan, kind)})


def _kernel_summaries(spec: Spec, plan: Plan) -> list[dict[str, Any]]:
    """For each kernel: its operands' dtypes, its number of tensors and the bytes that it moves."""
    calls = (
        (tensor, kernel, values)
        for tensor, place in zip((*spec.parameters, *spec.running), plan.tensor_kinds, strict=True)
        for kernel, values in _calls(plan, plan.kinds[place])
    )
    kernels: dict[str, dict[str, Any]] = {}
    for tensor, kernel, values in calls:
        places = [n for n, x in enumerate(kernel.arguments) if x.role in ("tensor", "stacked")]
        dtype_by_slot, moved = {}, 0.0
        for value, place in zip(values, places, strict=True):
            # A table's masks are not in memory.
            if value is None or kernel.arguments[place].dtype == "bool":
                continue
            argument, size = kernel.arguments[place], tensor.size
            dtype_by_slot[value.slot.removeprefix(contract.CUSTOM_SLOT)] = argument.dtype
            if isinstance(tensor, Parameter) and tensor.matrices and argument.block == 1:
                size = math.prod(tensor.shape_of(value.slot))
            is_written = kernel.kind != "reduce" and place in kernel.writes
            passes = 2 if is_written else 1
            rows = argument.length or 1
            moved += passes * size * dtypes.itemsize(argument.dtype) * rows / argument.block
        described = {"name": kernel.name, "kind": kernel.kind, "operands": dtype_by_slot}
        entry = kernels.setdefault(kernel.name, described | {"tensors": 0, "bytes_moved": 0})
        entry["tensors"] += 1
        entry["bytes_moved"] += round(moved)
    return [kernels[name] for name in plan.kernels if name in kernels]


def _library_stages(plan: Plan) -> list[dict[str, Any]]:
    """For each routine of linear algebra: its tensors, and its stages for all of them together."""
    tensors, stages = Counter[str](), Counter[str]()
    for place, count in Counter(plan.tensor_kinds).items():
        pipelines = [plan.pipelines[call.kernel] for call in plan.kinds[place].staged]
        phases = [phase for pipeline in pipelines for phase in pipeline.phases]
        names = [stage.routine.name for stage in itertools.chain(*phases) if stage.routine]
        for name, own in Counter(names).items():
            tensors[name] += count
            stages[name] += count * own
    return [{"name": x, "tensors": tensors[x], "stages": stages[x]} for x in sorted(tensors)]


def summarize(program: Program) -> dict[str, Any]:
    """What `optgraph inspect` shows of a program, in a form that JSON can hold."""
    spec, plan = compiled_step(program).spec, compiled_step(program).plan()
    sizes = {parameter.name: parameter.size for parameter in spec.parameters}
    kernels = _kernel_summaries(spec, plan)

    memory: Counter[str] = Counter()
    for tensor in contract.state_tensors(spec):
        memory[slot_of(tensor.name)] += tensor.size * dtypes.itemsize(tensor.dtype)
    if plan.pipelines:
        memory["scratch"] = Tables(spec, plan, Division()).scratch_bytes
    members: list[list[str]] = [[] for _ in spec.groups]
    for parameter in spec.parameters:
        members[parameter.group].append(parameter.name)
        if parameter.grad_dtype and not parameter.is_sparse:
            memory["grad"] += parameter.size * dtypes.itemsize(parameter.grad_dtype)

    elements = sum(parameter.size for parameter in spec.parameters)
    moved = sum(entry["bytes_moved"] for entry in kernels)
    totals = {"held": sum(memory.values()), "moved": moved}
    return {
        "optimizer": spec.optimizer,
        "schedule": spec.schedule,
        "clip": spec.clip,
        "ema": spec.ema,
        "emas": [ema.as_json() for ema in spec.emas],
        "norms": spec.norms,
        "spike_window": spec.spike_window,
        "skips_loss_spikes": spec.skips_loss_spikes,
        "skip_nonfinite": "tensor" if spec.skips_tensors else spec.skip_nonfinite,
        "hyper": spec.hyper,
        "tensors": len(spec.parameters),
        "elements": elements,
        "groups": [
            group.as_json()
            | {
                "switches": optimizers.of_group(group).describe(group.rule) if group.rule else [],
                "tensors": names,
                "elements": sum(sizes[name] for name in names),
            }
            for group, names in zip(spec.groups, members, strict=True)
        ],
        "frozen": [tensor.name for tensor in spec.frozen],
        "sparse": [p.name for p in spec.parameters if p.is_sparse],
        "tied": spec.ties,
        "running": [running.name for running in spec.running],
        "kernels": kernels,
        "library_stages": _library_stages(plan),
        "memory": dict(memory),
        "bytes_moved": moved,
        "bytes_per_parameter": {
            key: total / elements if elements else 0 for key, total in totals.items()
        },
        "rounded_stochastically": codecs.rounded(spec.parameters),
    }

"""Compiled steps for a framework's optimizer, whose tensors come, go and change at any time.

No kernel holds a name, a shape or the number of tensors. So the step is compiled for a *sample*,
with one anonymous tensor of each kind, and its plan then serves any tensors of those kinds:

    tensors        w1 (float32)   w2 (bfloat16)   w3 (float32)
    sample         "0" (bfloat16)   "1" (float32)
    tensor_kinds   1, 0, 1
"""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from optgraph.api.build import build_sample_graph
from optgraph.api.step import CompiledStep
from optgraph.compiler.graph.listings import Listings, members_of_split_rules
from optgraph.format.artifact import Artifact
from optgraph.format.plan import Plan
from optgraph.format.spec import BLOCK, Group, Parameter, Running, Spec
from optgraph.manifest.sparse import require_sparse_fits
from optgraph.runtime.arrays.devices import CPU, Device
from optgraph.runtime.backends.backend import BackendFactory
from optgraph.runtime.backends.several_devices import SeveralDevices

_MOST_STEPS_KEPT = 32
_steps: dict[str, CompiledStep] = {}


class Sample(NamedTuple):
    """A manifest with one tensor of each kind that another has, and with no names or numbers."""

    spec: Spec
    # For each of the other's parameters and then running states, the number of the one like it.
    stand_ins: list[int]


def backends_for(spec: Spec, *devices: Device) -> BackendFactory:
    """A factory of back ends for a `spec` whose tensors are on `devices`.

    Each of its groups must have a parameter.
    """
    require_sparse_fits(spec)
    sample = sample_of(spec)
    step = _compiled(sample.spec)
    plan = plan_for_all(step.plan(), sample, spec)
    kernels = step.kernels() if CPU in devices or len(devices) > 1 else None
    has_gpu = any(device is not CPU for device in devices)
    cuda_plan = plan_for_all(step.cuda_plan(), sample, spec) if has_gpu else None

    def backend_on(own: Spec, device: Device) -> BackendFactory:
        artifact = Artifact(own, step.graph, plan, kernels, cuda_plan)
        return CompiledStep(artifact).native_backend(device)

    if len(devices) > 1:
        return functools.partial(SeveralDevices, spec, backend_on)
    return backend_on(spec, devices[0])


def plan_for_all(plan: Plan, sample: Sample, spec: Spec) -> Plan:
    """The plan of `spec`, from that of its sample."""
    read = set(itertools.chain(*plan.scalar_arrays.values()))
    listings = Listings(spec).by_name()
    return replace(
        plan,
        tensor_kinds=tuple(plan.tensor_kinds[number] for number in sample.stand_ins),
        constants={name: tuple(x.ravel().tolist()) for name, x in listings.items() if name in read},
    )


def _compiled(sample: Spec) -> CompiledStep:
    """The step of a sample. The most recently used ones are kept in memory."""
    key = repr(sample)
    step = _steps.pop(key, None)
    if step is None:
        step = CompiledStep(Artifact(sample, build_sample_graph(sample)))
    _steps[key] = step
    for oldest in list(_steps)[:-_MOST_STEPS_KEPT]:
        _steps.pop(oldest, None)
    return step


def sample_of(spec: Spec) -> Sample:
    """The sample of a manifest, which is the same however many tensors each kind has."""
    parameters, groups, stand_ins = _sample_parameters(spec)
    running = [_anonymous_running(x) for x in spec.running]
    kinds = sorted(set(running), key=repr)
    stand_ins += [len(parameters) + kinds.index(x) for x in running]
    sample = replace(
        spec,
        parameters=parameters,
        groups=groups,
        running=tuple(replace(x, name=f"running {n}") for n, x in enumerate(kinds)),
        frozen=(),
        ties={},
        hyper=dict.fromkeys(spec.hyper, 0.0),
        excluded=(),
    )
    return Sample(sample, stand_ins)


def _sample_parameters(spec: Spec) -> tuple[tuple[Parameter, ...], tuple[Group, ...], list[int]]:
    """A parameter and a group of each kind, and for each of `spec`'s the parameter like it."""
    group_kinds: dict[Hashable, int] = {}
    # For each group, the index of the first that has the same rule and keys.
    alike = [group_kinds.setdefault((x.rule, *x.hyper), n) for n, x in enumerate(spec.groups)]
    kinds: dict[Hashable, int] = {}
    firsts = [
        kinds.setdefault((alike[p.group], _kind_of(p)), index)
        for index, p in enumerate(spec.parameters)
    ]

    def described(index: int) -> str:
        parameter = spec.parameters[index]
        return repr((_anonymous_group(spec.groups[parameter.group]), _kind_of(parameter)))

    # The order of the kinds must not depend on that of the tensors. Only a split rule's first
    # tensor stays its first, since the rule's scalar states are traced for that one.
    leaders = [members[0] for members in members_of_split_rules(spec).values()]
    chosen = list(dict.fromkeys([*leaders, *sorted(kinds.values(), key=described)]))
    groups = list(dict.fromkeys(alike[spec.parameters[index].group] for index in chosen))
    parameters = tuple(
        replace(_shapeless(p), name=str(number), group=groups.index(alike[p.group]))
        for number, p in enumerate(spec.parameters[index] for index in chosen)
    )
    numbers = {index: number for number, index in enumerate(chosen)}
    return (
        parameters,
        tuple(_anonymous_group(spec.groups[index], str(n)) for n, index in enumerate(groups)),
        [numbers[first] for first in firsts],
    )


def _kind_of(p: Parameter) -> Hashable:
    """All that decides a parameter's kernels, besides its group."""
    matrices = p.matrices and (replace(p.matrices, batch_axes=0), _is_tall(p))
    return (
        p.dtype,
        p.grad_dtype,
        (*p.slots.items(),),
        (*p.rows.items(),),
        matrices,
        p.narrow_products,
        p.is_sparse,
    )


def _anonymous_group(group: Group, name: str = "") -> Group:
    return Group(name, group.rule, dict.fromkeys(group.hyper, 0.0))


def _anonymous_running(running: Running) -> Running:
    momentum = None if running.momentum is None else 0.0
    return replace(running, name="", shape=(1,), momentum=momentum, initial=0.0)


def _shapeless(parameter: Parameter) -> Parameter:
    """The parameter with the smallest shape that gets the same kernels."""
    if parameter.matrices is None:
        # A table's rows hold whole blocks.
        return replace(parameter, shape=(1, BLOCK) if parameter.is_sparse else (1,))
    shape = (2 if _is_tall(parameter) else 1, 1)
    if pieces := parameter.matrices.pieces:
        shape = (sum(rows for rows, _ in pieces), pieces[0][1])
    matrices = replace(parameter.matrices, batch_axes=0)
    return replace(parameter, shape=shape, matrices=matrices, shards=None)


def _is_tall(parameter: Parameter) -> bool:
    """Whether a matrix rule sees more rows than columns, in all of the tensor's shards together."""
    assert parameter.matrices
    shards, shape = parameter.shards, parameter.shape
    return parameter.matrices.is_tall((sum(shards.lengths), *shape[1:]) if shards else shape)

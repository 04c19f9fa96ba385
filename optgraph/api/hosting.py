"""Compiled steps for a framework's optimizer, whose tensors come, go and change at any time.

Kernels hold no shapes, and a graph's names and groups only say where its inputs are. So the step
is compiled for anonymous places, a group for each and some to spare, and then serves any tensors
of the same kinds in the same order. A spare place is empty and never has a gradient.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from optgraph.api.build import build_graph
from optgraph.api.step import CompiledStep
from optgraph.format import codecs
from optgraph.format.artifact import Artifact
from optgraph.format.contract import owner_of, with_owner
from optgraph.format.plan import Call, Plan
from optgraph.format.spec import DEFAULT_GROUP, Group, Parameter, Spec
from optgraph.runtime.arrays.devices import CPU, Device
from optgraph.runtime.backends.backend import BackendFactory
from optgraph.runtime.backends.several_devices import SeveralDevices

_FEWEST_PLACES = 32
_MOST_STEPS_KEPT = 32
_steps: dict[str, CompiledStep] = {}


def with_room(spec: Spec, reported: int, least_spare: int = 0) -> Spec:
    """The same step with a group for each parameter, and with empty spare parameters.

    The last group is a copy of the group with the index `reported`, whose rate the reports give.
    """
    count = len(spec.parameters) + least_spare
    taken = {t.name for t in (*spec.parameters, *spec.running)}
    spare = _places_for(count) - len(spec.parameters)
    candidates = (f"spare {number}" for number in itertools.count())
    names = (name for name in candidates if name not in taken)
    empty = spec.parameters[-1].emptied()
    places = [*spec.parameters, *(replace(empty, name=next(names)) for _ in range(spare))]
    groups = [replace(spec.groups[p.group], name=p.name + " alone") for p in places]
    return replace(
        spec,
        parameters=tuple(replace(p, group=index) for index, p in enumerate(places)),
        groups=(*groups, replace(spec.groups[reported], name=DEFAULT_GROUP)),
    )


def _places_for(count: int) -> int:
    """`count`, rounded up so that a step with a few more tensors needs no new graph."""
    bits = (count - 1).bit_length()
    # A small graph is cheap, so its size doubles. A large one grows by at most a quarter.
    unit = 2 ** (bits - 3) if count > 128 else 2**bits
    return max(math.ceil(count / unit) * unit, _FEWEST_PLACES)


def backends_for(spec: Spec, *devices: Device) -> BackendFactory:
    """A factory of back ends for a `spec` from `with_room`, whose tensors are on `devices`."""
    anonymous = _anonymous(spec)
    step = _compiled(anonymous)
    names = {a.name: p.name for a, p in zip(anonymous.parameters, spec.parameters, strict=True)}
    plan = _renamed(step.plan(), names)
    kernels = step.kernels() if CPU in devices or len(devices) > 1 else None
    has_gpu = any(device is not CPU for device in devices)
    cuda_plan = _renamed(step.cuda_plan(), names) if has_gpu else None

    def backend_on(own: Spec, device: Device) -> BackendFactory:
        artifact = Artifact(own, step.graph, plan, kernels, cuda_plan)
        return CompiledStep(artifact).native_backend(device)

    if len(devices) > 1:
        return functools.partial(SeveralDevices, spec, backend_on)
    return backend_on(spec, devices[0])


def _compiled(anonymous: Spec) -> CompiledStep:
    """The step of an anonymous manifest. The most recently used ones are kept in memory."""
    key = repr(anonymous)
    step = _steps.pop(key, None)
    if step is None:
        step = CompiledStep(Artifact(anonymous, build_graph(anonymous, for_kernels=True)))
    _steps[key] = step
    for oldest in list(_steps)[:-_MOST_STEPS_KEPT]:
        _steps.pop(oldest, None)
    return step


def _anonymous(spec: Spec) -> Spec:
    """The manifest without the names, shapes and numbers that a plan does not depend on."""
    # A name seeds its tensor's stochastic rounding, and must not meet a running state's.
    keeps_names = spec.running or codecs.rounded(spec.parameters)
    return replace(
        spec,
        parameters=tuple(
            _shapeless(replace(p, name=p.name if keeps_names else str(p.group)))
            for p in spec.parameters
        ),
        groups=tuple(
            Group(str(index), group.rule, dict.fromkeys(group.hyper, 0.0))
            for index, group in enumerate(spec.groups)
        ),
        frozen=(),
        ties={},
        running=tuple(replace(running, shape=(1,)) for running in spec.running),
        hyper=dict.fromkeys(spec.hyper, 0.0),
        excluded=(),
    )


def _shapeless(parameter: Parameter) -> Parameter:
    """The parameter with the smallest shape that gets the same kernels."""
    matrices = parameter.matrices
    if matrices is None:
        return replace(parameter, shape=(1,))
    shape = (2 if matrices.is_tall(_whole_shape(parameter)) else 1, 1)
    return replace(parameter, shape=shape, matrices=replace(matrices, batch_axes=0), shards=None)


def _whole_shape(parameter: Parameter) -> tuple[int, ...]:
    shards = parameter.shards
    return (sum(shards.lengths), *parameter.shape[1:]) if shards else parameter.shape


def _renamed(plan: Plan, names: Mapping[str, str]) -> Plan:
    """The plan with each tensor under the name that `names` maps it to."""

    def tensor(name: str) -> str:
        return with_owner(name, names[owner_of(name)])

    def calls(old: tuple[Call, ...]) -> tuple[Call, ...]:
        return tuple(Call(c.kernel, tuple(map(tensor, c.tensors)), c.scalars) for c in old)

    if all(old == new for old, new in names.items()):
        return plan
    rounds = {name: calls(members) for name, members in plan.rounds.items()}
    return replace(
        plan,
        reductions=calls(plan.reductions),
        sweeps=calls(plan.sweeps),
        rounds=rounds,
        staged=calls(plan.staged),
    )

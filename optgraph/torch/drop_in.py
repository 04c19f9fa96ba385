"""A class with torch's arguments for each optimizer's record."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, brief, checked, warn
from optgraph.compiler import codecs
from optgraph.compiler.optimizers import OPTIMIZERS
from optgraph.compiler.optimizers.definition import Optimizer
from optgraph.compiler.optimizers.prodigy import SAMPLED
from optgraph.format import values
from optgraph.format.spec import Group, Parameter, Spec
from optgraph.manifest.precision import idle_master
from optgraph.manifest.resolve import read_manifest
from optgraph.torch.checkpoint.saved_settings import NO_LIMIT as NO_LIMIT
from optgraph.torch.groups import hyperparameters as _numbers
from optgraph.torch.groups import kinds as _kinds
from optgraph.torch.groups.description import Description, describe, merged_precision, own_precision
from optgraph.torch.memory.tensors import has_values, needs_state
from optgraph.torch.optimizer import Base

_Shape = tuple[int, ...]
_Items = tuple[tuple[str, Any], ...]
_DOCSTRING = """{} as one fused step, with the arguments of `{}`.

`foreach` and `fused` are ignored. A parameter group may have a `kind` of its own, such as "sgd".

Args:
    max_grad_norm: Clip to this global norm, without writing to the gradients.
    ema_decay: Keep an average of the weights, as `.ema`.
    skip_nonfinite: Skip a step whose gradients are not finite. By default only with a clip.
        With "tensor", skip just the tensors whose gradients are not.
    in_backward: Step each tensor during backward and free its gradient. `step` ends that step.
    norm_group: A process group whose ranks hold other parts of the model, as a pipeline's stages
        do. The norm and the skip span them all.
    precision: As in a manifest, such as `{{"moments": "8bit"}}`. A group may have its own.
"""


def _resolved(manifest: dict[str, Any], dtype: str = "float32", shape: _Shape = (1,)) -> Spec:
    """For any one tensor, with errors in the words of the optimizer's arguments."""
    try:
        return read_manifest(
            manifest | {"parameters": {"any": {"shape": list(shape), "dtype": dtype}}}, is_part=True
        )
    except OptgraphError as error:
        message = str(error).replace("manifest: ", "").replace("clip.norm", "max_grad_norm")
        raise OptgraphError(message.replace("ema.decay", "ema_decay")) from None


@functools.cache
def _one_of_a_kind(
    rule: _Items, precision: _Items, has_ema: bool, dtype: str, shape: _Shape
) -> Spec:
    manifest = {"optimizer": dict(rule), "precision": dict(precision)}
    return _resolved(manifest | ({"ema": {}} if has_ema else {}), dtype, shape)


def _least_alike(shape: _Shape) -> _Shape:
    """The least shape that is stepped and stored as this one is."""
    sizes = (x.least_size for x in codecs.CODECS.values() if x.least_size <= math.prod(shape))
    return (max(sizes), *[1] * (len(shape) - 1))


class _DropIn(Base):
    _RECORD: Optimizer
    _SWITCHES = _kinds.OVERALL

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        max_grad_norm: float | None,
        ema_decay: float | None,
        skip_nonfinite: bool | str | None,
        in_backward: bool,
        norm_group: Any,
    ) -> None:
        _kinds.require_settled(self._RECORD, defaults)
        settings: dict[str, Any] = {"optimizer": self._RECORD.formula}
        if max_grad_norm is not None:
            limit = NO_LIMIT if max_grad_norm == math.inf else max_grad_norm
            settings["clip"] = {"norm": _numbers.checked("max_grad_norm", limit, values.number)}
        if ema_decay is not None:
            settings["ema"] = {"decay": _numbers.checked("ema_decay", ema_decay, values.number)}
        if skip_nonfinite is not None:
            settings["skip_nonfinite"] = checked("skip_nonfinite", skip_nonfinite, _skip)
        _numbers.make_plain(defaults, self._RECORD)
        self._RECORD.settle_group(defaults)
        super().__init__(params, defaults, settings, in_backward, norm_group)
        types = {dtypes.name_of(p) for group in self.param_groups for p in group["params"]}
        if problem := idle_master(map(own_precision, self.param_groups), types):
            warn(problem)

    @functools.cached_property
    def _overall_spec(self) -> Spec:
        return _resolved(
            {k: x for k, x in self._settings.items() if k not in ("model", "norm_group")}
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        record, foreign = self._record_of(param_group), set[str]()
        _kinds.warn_of_label(param_group, record)
        if record is not self._RECORD:
            param_group |= _kinds.of_another_kind(record, param_group)
            foreign = self.defaults.keys() - param_group.keys() - {"precision"}
        else:
            _kinds.warn_of_foreign(param_group, record)
        try:
            super().add_param_group(param_group)
        finally:
            for key in foreign:  # which torch has filled in
                param_group.pop(key, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch, whatever the optimizer that was saved.
        for group in self.param_groups:
            group |= _kinds.fixed(self._record_of(group))

    def _outline(self, members: list[Any]) -> list[Any]:
        records = map(self._record_of, self.param_groups)
        rules = [
            (x, x.from_torch(group), x.sampling(group))
            for x, group in zip(records, self.param_groups, strict=True)
        ]
        return [*super()._outline(members), *rules]

    def _record_of(self, group: dict[str, Any]) -> Optimizer:
        return _kinds.named_by(group) or self._RECORD

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        _refuse_misplaced(group)
        _numbers.make_plain(group, record := self._record_of(group))
        record.settle_group(group)
        record.sampling(group)
        if isinstance(precision := group.get("precision"), Mapping):
            # torch gives every group the one dict that is in `defaults`.
            group["precision"] = dict(precision)
        elif precision is not None:
            warn(
                f"a group's precision is {brief(precision)}, and has no effect; to change how its "
                'state is stored, give a dict such as {"moments": "8bit"}'
            )
        kind = self._kind(group)
        kind("float32", ())
        for parameter in group["params"]:
            if _is_float("a parameter", parameter) and has_values(parameter):
                kind(dtypes.name_of(parameter), tuple(parameter.shape))

    def _kind(self, group: dict[str, Any]) -> Callable[[str, _Shape], Spec]:
        """From a dtype and a shape to how such a parameter of the group is stepped and stored."""
        record = self._record_of(group)
        _kinds.refuse_lacking(record, group)
        rule = tuple(({"kind": record.formula} | record.from_torch(group)).items())
        overall = merged_precision(self.defaults.get("precision"))
        precision = merged_precision(overall, own_precision(group))
        if precision.get("seed") != overall.get("seed"):
            raise OptgraphError("precision.seed is for all groups; give it to the optimizer itself")
        items = tuple(
            (key, x if isinstance(x, Hashable) else repr(x)) for key, x in precision.items()
        )

        def kind(dtype: str, shape: _Shape) -> Spec:
            try:
                has_ema = bool(self._overall_spec.ema)
                return _one_of_a_kind(rule, items, has_ema, dtype, _least_alike(shape))
            except OptgraphError as error:
                message = str(error).replace(" in the group 'default'", "")
                raise OptgraphError(message.replace("'any'", "a parameter")) from None

        return kind

    def _describe(self) -> Description | None:
        tensors: dict[str, Any] = {}
        parameters: list[Parameter] = []
        groups, seen = [], set()
        names, hyper = iter(self._parameter_names()), dict(self._overall_spec.hyper)
        for place, group in enumerate(self.param_groups):
            _refuse_misplaced(group)
            kind = self._kind(group)
            every = self._record_of(group).sampling(group)
            groups.append(
                replace(_sampled(kind("float32", ()).groups[0], every), name=f"group{place}")
            )
            for parameter, name in zip(group["params"], names, strict=False):
                is_new = id(parameter) not in seen and has_values(parameter)
                if is_new and _is_float(f"the parameter {name!r}", parameter):
                    seen.add(id(parameter))
                    # Two models' parameters may have one name.
                    name = f"{name} ({len(tensors)})" if name in tensors else name
                    tensors[name], shape = parameter, tuple(parameter.shape)
                    alone = kind(dtypes.name_of(parameter), shape)
                    like = alone.parameters[0]
                    hyper |= {key: x for key, x in alone.hyper.items() if key == "seed"}
                    parameters.append(replace(like, name=name, shape=shape, group=place))
        spec = replace(
            self._overall_spec,
            parameters=tuple(parameters),
            groups=(*groups, *self._overall_spec.groups),
            hyper=hyper,
        )
        places = [*range(len(groups)), None]
        return describe(spec, tensors, self._averaged_buffers(), self._is_dormant, places)


def _sampled(group: Group, every: int) -> Group:
    if every == 1 or not group.rule:
        return group
    return replace(group, rule=replace(group.rule, switches=group.rule.switches | {SAMPLED: every}))


def _skip(value: Any) -> Any:
    return values.word_or(value, ["tensor"], values.flag)


def _refuse_misplaced(group: dict[str, Any]) -> None:
    if misplaced := [key for key in _kinds.OVERALL if group.get(key) is not None]:
        raise OptgraphError(
            f"{misplaced[0]} is for all of a model's parameters together, so neither a "
            "group nor ZeroRedundancyOptimizer can take it; give it to the optimizer itself"
        )


def _is_float(what: str, parameter: Any) -> bool:
    """Refuses one that is not, if it is to be trained."""
    is_float = dtypes.name_of(parameter) in dtypes.FLOATS
    if not is_float and needs_state(parameter):
        raise OptgraphError(f"{what} is {parameter.dtype}, which is not supported")
    return is_float


def _share_memory(self: _DropIn) -> None:
    """Move the sums to shared memory, for processes that train one model together."""
    for state in self.state.values():
        if "sum" in state:
            state["sum"].share_memory_()


@functools.cache
def drop_in(record: Optimizer) -> type[_DropIn]:
    """An optimizer's class. One whose record is a subclass has a class that is a subclass too."""
    signature, own = _kinds.signature(record), record.torch_defaults

    def __init__(self: _DropIn, *arguments: Any, **options: Any) -> None:
        (given := signature.bind(self, *arguments, **options)).apply_defaults()
        (_, _), (_, params), *rest = given.arguments.items()
        defaults = own | dict(rest)
        overall = [defaults.pop(key) for key in _kinds.OVERALL]
        # Only if it is given, so that groups have just the keys that torch's have.
        if (precision := defaults.pop("precision")) is not None:
            defaults["precision"] = merged_precision(precision)
        _DropIn.__init__(self, params, defaults, *overall)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    parent = next((x for x in OPTIMIZERS.values() if type(x) is type(record).__base__), None)
    members = {"__init__": __init__, "__module__": "optgraph.torch", "_RECORD": record}
    if record.kind == "adagrad":
        members["share_memory"] = _share_memory
    members["__doc__"] = _DOCSTRING.format(record.torch_name, record.oracle or record.kind)
    return type(record.torch_name, (drop_in(parent) if parent else _DropIn,), members)


def __getattr__(name: str) -> Any:
    """A class by its name, for `optgraph.torch` and for pickles."""
    for record in OPTIMIZERS.values():
        if record.torch_name == name:
            return drop_in(record)
    raise AttributeError(f"module 'optgraph.torch' has no attribute {name!r}")

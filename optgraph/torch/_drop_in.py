"""A class with torch's arguments for each optimizer's record."""

import functools
import inspect
import math
import sys
from dataclasses import replace
from typing import Any

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
from optgraph.compiler.optimizers import OPTIMIZERS
from optgraph.compiler.optimizers.record import Optimizer, SettingError
from optgraph.format import values
from optgraph.format.spec import Parameter, Spec
from optgraph.manifest.resolve import read_manifest
from optgraph.torch import _numbers
from optgraph.torch._base import Base
from optgraph.torch._describing import Description, describe
from optgraph.torch._tensors import has_values, needs_state

_NOT_FOR_GROUPS = ("max_grad_norm", "ema_decay", "skip_nonfinite")
# No finite norm exceeds this, so with it the norm is only reported.
NO_LIMIT = sys.float_info.max
_TORCH_DEFAULTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_DOCSTRING = """{} as one fused step, with torch's arguments. `foreach` and `fused` are ignored.

Args:
    max_grad_norm: Clip to this global norm, without writing to the gradients.
    ema_decay: Keep an average of the weights, as `.ema`.
    skip_nonfinite: Skip a step whose gradients are not finite. By default only with a clip.
"""


def _resolved(manifest: dict[str, Any], dtype: str = "float32") -> Spec:
    """For any one tensor, with errors in the words of the optimizer's arguments."""
    try:
        return read_manifest(manifest | {"parameters": {"any": {"shape": [], "dtype": dtype}}})
    except OptgraphError as error:
        message = str(error).replace("manifest: ", "").replace("clip.norm", "max_grad_norm")
        raise OptgraphError(message.replace("ema.decay", "ema_decay")) from None


@functools.cache
def _one_of_a_kind(rule: tuple[tuple[str, Any], ...], has_ema: bool, dtype: str) -> Spec:
    return _resolved({"optimizer": dict(rule)} | ({"ema": {}} if has_ema else {}), dtype)


class _DropIn(Base):
    _RECORD: Optimizer
    _FIXED: dict[str, Any]
    _SWITCHES = _NOT_FOR_GROUPS

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        max_grad_norm: float | None,
        ema_decay: float | None,
        skip_nonfinite: bool | None,
    ) -> None:
        try:
            self._RECORD.settle(self._RECORD.defaults() | defaults, defaults)
        except SettingError as error:
            raise OptgraphError(" ".join(error.args)) from None
        settings: dict[str, Any] = {"optimizer": self._RECORD.formula}
        if max_grad_norm is not None:
            limit = NO_LIMIT if max_grad_norm == math.inf else max_grad_norm
            settings["clip"] = {"norm": _numbers.checked("max_grad_norm", limit, values.number)}
        if ema_decay is not None:
            settings["ema"] = {"decay": _numbers.checked("ema_decay", ema_decay, values.number)}
        if skip_nonfinite is not None:
            settings["skip_nonfinite"] = bool(
                _numbers.checked("skip_nonfinite", skip_nonfinite, values.flag)
            )
        _numbers.make_plain(defaults, self._RECORD)
        super().__init__(params, defaults, settings)

    @functools.cached_property
    def _overall_spec(self) -> Spec:
        return _resolved({key: x for key, x in self._settings.items() if key != "model"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch, whatever the optimizer that was saved.
        for group in self.param_groups:
            group |= self._FIXED

    def _outline(self, members: list[Any]) -> list[Any]:
        return [*super()._outline(members), *map(self._RECORD.from_torch, self.param_groups)]

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        _refuse_misplaced(group)
        _numbers.make_plain(group, self._RECORD)
        for parameter in group["params"]:
            _is_float("a parameter", parameter)

    def _describe(self) -> Description | None:
        tensors: dict[str, Any] = {}
        parameters: list[Parameter] = []
        groups, seen = [], set()
        names, has_ema = iter(self._parameter_names()), bool(self._overall_spec.ema)
        for place, group in enumerate(self.param_groups):
            _refuse_misplaced(group)
            rule = tuple(({"kind": self._RECORD.formula} | self._RECORD.from_torch(group)).items())
            kind = functools.partial(_one_of_a_kind, rule, has_ema)
            groups.append(replace(kind("float32").groups[0], name=f"group{place}"))
            for parameter, name in zip(group["params"], names, strict=False):
                is_new = id(parameter) not in seen and has_values(parameter)
                if is_new and _is_float(f"the parameter {name!r}", parameter):
                    seen.add(id(parameter))
                    # Two models' parameters may have one name.
                    name = f"{name} ({len(tensors)})" if name in tensors else name
                    tensors[name], like = parameter, kind(dtypes.name_of(parameter)).parameters[0]
                    shape = tuple(parameter.shape)
                    parameters.append(replace(like, name=name, shape=shape, group=place))
        spec = replace(
            self._overall_spec,
            parameters=tuple(parameters),
            groups=(*groups, *self._overall_spec.groups),
        )
        places = [*range(len(groups)), None]
        return describe(spec, tensors, self._averaged_buffers(), self._is_dormant, places)


def _refuse_misplaced(group: dict[str, Any]) -> None:
    if misplaced := [key for key in _NOT_FOR_GROUPS if group.get(key) is not None]:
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


@functools.cache
def drop_in(record: Optimizer) -> type[_DropIn]:
    """An optimizer's class. One whose record is a subclass has a class that is a subclass too."""
    signature, own = _signature(record), record.torch_defaults

    def __init__(self: _DropIn, *arguments: Any, **options: Any) -> None:
        (given := signature.bind(self, *arguments, **options)).apply_defaults()
        (_, _), (_, params), *rest = given.arguments.items()
        defaults = own | dict(rest)
        overall = [defaults.pop(key) for key in _NOT_FOR_GROUPS]
        _DropIn.__init__(self, params, defaults, *overall)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    parent = next((x for x in OPTIMIZERS.values() if type(x) is type(record).__base__), None)
    members = {"__init__": __init__, "__module__": __name__, "_RECORD": record}
    members["__doc__"] = _DOCSTRING.format(record.torch_name)
    members["_FIXED"] = {key: x for key, x in own.items() if key not in signature.parameters}
    return type(record.torch_name, (drop_in(parent) if parent else _DropIn,), members)


def _signature(record: Optimizer) -> inspect.Signature:
    defaults = _TORCH_DEFAULTS | record.defaults() | record.torch_defaults
    defaults |= dict.fromkeys(_NOT_FOR_GROUPS)
    first, _, rest = (record.torch_arguments or " ".join(record.settings)).partition("*")
    new = inspect.Parameter
    return inspect.Signature(
        [new(key, new.POSITIONAL_OR_KEYWORD) for key in ("self", "params")]
        + [new(key, new.POSITIONAL_OR_KEYWORD, default=defaults[key]) for key in first.split()]
        + [new(x, new.KEYWORD_ONLY, default=defaults[x]) for x in (*rest.split(), *_NOT_FOR_GROUPS)]
    )


def __getattr__(name: str) -> Any:
    """A class by its name, for `optgraph.torch` and for pickles."""
    for record in OPTIMIZERS.values():
        if record.torch_name == name:
            return drop_in(record)
    raise AttributeError(f"module 'optgraph.torch' has no attribute {name!r}")

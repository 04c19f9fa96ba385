"""`Adam`, `AdamW` and `SGD`, with torch's arguments."""

import functools
import math
import sys
from dataclasses import replace
from typing import Any

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError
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
    _KIND: str

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        max_grad_norm: float | None,
        ema_decay: float | None,
        skip_nonfinite: bool | None,
    ) -> None:
        settings: dict[str, Any] = {"optimizer": self._KIND}
        if max_grad_norm is not None:
            limit = NO_LIMIT if max_grad_norm == math.inf else max_grad_norm
            settings["clip"] = {"norm": _numbers.checked("max_grad_norm", limit, values.number)}
        if ema_decay is not None:
            settings["ema"] = {"decay": _numbers.checked("ema_decay", ema_decay, values.number)}
        if skip_nonfinite is not None:
            settings["skip_nonfinite"] = bool(
                _numbers.checked("skip_nonfinite", skip_nonfinite, values.flag)
            )
        _numbers.make_plain(defaults)
        super().__init__(params, defaults, settings)

    @functools.cached_property
    def _overall_spec(self) -> Spec:
        return _resolved({key: x for key, x in self._settings.items() if key != "model"})

    def _rule(self, group: dict[str, Any]) -> dict[str, Any]:
        """A group's switches, as a manifest says them."""
        raise NotImplementedError

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        _refuse_misplaced(group)
        _numbers.make_plain(group)
        for parameter in group["params"]:
            _is_float("a parameter", parameter)

    def _describe(self) -> Description | None:
        tensors: dict[str, Any] = {}
        parameters: list[Parameter] = []
        groups, seen, names, has_ema = (
            [],
            set(),
            iter(self._parameter_names()),
            bool(self._overall_spec.ema),
        )
        for place, group in enumerate(self.param_groups):
            _refuse_misplaced(group)
            rule = tuple(({"kind": self._KIND} | self._rule(group)).items())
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


class Adam(_DropIn):
    """`torch.optim.Adam` as one fused step. `foreach` and `fused` are accepted and ignored.

    Args:
        max_grad_norm: Clip to this global norm, without writing to the gradients.
        ema_decay: Keep an average of the weights, as `.ema`.
        skip_nonfinite: Skip a step whose gradients are not finite. By default only with a clip.
    """

    _KIND = "adam"
    _SWITCHES = ("amsgrad", "maximize", "decoupled_weight_decay", *_NOT_FOR_GROUPS)

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        skip_nonfinite: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"amsgrad": amsgrad, "maximize": maximize, "foreach": foreach, "fused": fused}
        defaults |= {"capturable": capturable, "differentiable": differentiable}
        defaults["decoupled_weight_decay"] = decoupled_weight_decay
        super().__init__(params, defaults, max_grad_norm, ema_decay, skip_nonfinite)

    def _rule(self, group: dict[str, Any]) -> dict[str, Any]:
        switches = {key: bool(group.get(key)) for key in ("amsgrad", "maximize")}
        return switches | {"decay": "before" if group.get("decoupled_weight_decay") else "l2"}


class AdamW(Adam):
    """`torch.optim.AdamW` as one fused step. It takes the further arguments of `Adam`."""

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        skip_nonfinite: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            skip_nonfinite=skip_nonfinite,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch, whatever the optimizer that was saved.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class SGD(_DropIn):
    """`torch.optim.SGD` as one fused step. It takes the further arguments of `Adam`."""

    _KIND = "sgd"
    _SWITCHES = ("momentum", "nesterov", "maximize", *_NOT_FOR_GROUPS)

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Any = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        skip_nonfinite: bool | None = None,
    ) -> None:
        if nesterov and (dampening or not momentum):
            raise OptgraphError("nesterov needs a momentum above 0 and no dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        defaults |= {"weight_decay": weight_decay, "maximize": maximize, "fused": fused}
        defaults |= {"foreach": foreach, "differentiable": differentiable}
        super().__init__(params, defaults, max_grad_norm, ema_decay, skip_nonfinite)

    def _rule(self, group: dict[str, Any]) -> dict[str, Any]:
        # Any momentum but 0 gives the same program; the true one is sent with each step.
        moves = bool(group.get("momentum"))
        switches = {
            "nesterov": moves and bool(group.get("nesterov")),
            "maximize": bool(group.get("maximize")),
        }
        return switches | {"momentum": 0.9 * moves}

"""The names that the tensors of a PyTorch optimizer's file get in a record."""

from pathlib import Path

from optgraph.base.errors import OptgraphError, warn
from optgraph.convert.adam_state import Moments
from optgraph.format.spec import Parameter, Spec
from optgraph.manifest.torch_names import match_names, uncompiled, unwrapped

_HOW_TO_NAME = "make the optimizer from model.named_parameters(), so that its file has the names"


def parameter_names(saved: list[str], spec: Spec | None) -> list[str]:
    """The saved names of parameters, as the manifest has them, or else as the plain model does."""
    if spec is None:
        return unwrapped(saved)
    known = [*(tensor.name for tensor in (*spec.parameters, *spec.frozen)), *spec.ties]
    matched = {} if set(saved) <= set(known) else match_names(saved, known)
    return [matched.get(name, name) for name in saved]


def buffer_names(saved: list[str], parameters: list[str], spec: Spec | None) -> list[str]:
    """The saved names of averaged buffers, as the manifest or the plain model has them.

    They may have come from the model in other wrappers than its `parameters` did.
    """
    has_module = any(name.startswith("module.") for name in parameters)
    plain = list(map(uncompiled, saved)) if has_module else unwrapped(saved)
    tensors = (*spec.running, *spec.parameters, *spec.frozen) if spec else ()
    matched = match_names(saved, sorted({tensor.name for tensor in tensors} - set(parameters)))
    return [matched.get(name, other) for name, other in zip(saved, plain, strict=True)]


def names_by_position(
    members: list[list[Moments]], spec: Spec | None, source: Path
) -> list[list[str]]:
    """Names for the parameters of a file that has none, from their shapes and their order.

    Each of torch's groups must be one of the manifest's, unless there is only one.
    """
    if spec is None:
        raise OptgraphError(f"{source}: has no parameter names; give --manifest, or {_HOW_TO_NAME}")
    grouped = [[p for p in spec.parameters if p.group == n] for n in range(len(spec.groups))]
    candidates = [list(spec.parameters)] if sum(map(bool, members)) == 1 else grouped
    by_shape: dict[object, Parameter] = {p.shape: p for p in spec.parameters}
    is_ambiguous = len(by_shape) < len(spec.parameters)
    if is_ambiguous and not spec.in_model_order:
        raise OptgraphError(
            f"{source}: has no parameter names, and a safetensors file does not keep the model's "
            f"order; list the manifest's `parameters` in that order, or {_HOW_TO_NAME}"
        )

    names = []
    for index, group in enumerate(members):
        fitting = [parameters for parameters in candidates if _fits(group, parameters)]
        if not is_ambiguous and all(moments.shape in by_shape for moments in group):
            fitting = [[by_shape[moments.shape] for moments in group]]
        if group and len(fitting) != 1:
            raise OptgraphError(
                f"{source}: has no parameter names, and the shapes of its group {index} are those "
                f"of {len(fitting)} groups of the manifest, in order; {_HOW_TO_NAME}"
            )
        names.append([parameter.name for parameter in fitting[0]] if group else [])
    if is_ambiguous:
        warn(
            f"{source}: has no parameter names, so they were matched in the manifest's order, "
            "which must be that of model.parameters()"
        )
    return names


def _fits(group: list[Moments], parameters: list[Parameter]) -> bool:
    return len(group) == len(parameters) and all(
        moments.shape in (None, parameter.shape)
        for moments, parameter in zip(group, parameters, strict=True)
    )

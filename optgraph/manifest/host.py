"""The tensors of a framework that hosts the step, which a manifest may leave to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from optgraph.base import dtypes
from optgraph.base.errors import OptgraphError, listing
from optgraph.format.spec import Spec, Tensor


@dataclass(frozen=True)
class HostTensors:
    """The names, shapes and dtypes of a model's tensors, as its framework has them."""

    trainable: dict[str, Tensor]
    # Those that get no gradient, buffers among them.
    frozen: dict[str, Tensor]
    # Each further name of a tensor, and its first name.
    ties: Mapping[str, str]
    # Those that are parameters only if the manifest lists them.
    optional: dict[str, Tensor] = field(default_factory=dict)
    # Parameters that have no gradient for now, which a manifest that lists its tensors may omit.
    idle: dict[str, Tensor] = field(default_factory=dict)
    # Whether they are a PyTorch model's, which loading and wrapping may have renamed.
    is_loaded: bool = False

    def check(self, spec: Spec) -> None:
        """Raise `OptgraphError`, with every mismatch, unless the manifest fits these tensors."""
        own, problems = self.trainable | self.frozen | self.optional | self.idle, []
        listed = {t.name: t for t in (*spec.parameters, *spec.frozen)}
        covered = {self.ties.get(name, name) for name in (*listed, *spec.excluded)}
        if names := [name for name in self.trainable if name not in covered]:
            remedy = "; without `model` and `parameters`, the manifest takes the model's tensors"
            problems.append(f"only the model has {listing(names)}{remedy}")
        if names := [p.name for p in spec.parameters if self.ties.get(p.name, p.name) not in own]:
            problems.append(f"only the manifest has {listing(names)}")
        if names := [p.name for p in spec.parameters if p.name in self.frozen]:
            problems.append(f"{listing(names)} get no gradient in the model; make them `frozen`")
        for name, wanted in listed.items():
            found = own.get(self.ties.get(name, name), wanted)
            if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                problems.append(
                    f"{name!r} is {found.dtype} {list(found.shape)} in the model, "
                    f"but {wanted.dtype} {list(wanted.shape)} in the manifest"
                )
        if problems:
            raise OptgraphError(
                "\n  ".join(["the manifest does not fit the model", *problems[:20]])
            )


def host_tensors(
    trainable: Mapping[str, Any], frozen: Mapping[str, Any], ties: Mapping[str, str] | None = None
) -> HostTensors:
    """Describe arrays of any library. Frozen ones that are not floating-point are left out."""

    def described(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
        names = {name: dtypes.name_of(x) for name, x in arrays.items()}
        return {name: Tensor(name, tuple(x.shape), names[name]) for name, x in arrays.items()}

    floats = {name: x for name, x in described(frozen).items() if x.dtype in dtypes.FLOATS}
    return HostTensors(described(trainable), floats, ties or {})

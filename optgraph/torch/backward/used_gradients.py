"""The placeholder that is in `.grad` from the moment backward uses a gradient up, until `step()`.

With None there, a clip would find nothing to do and say nothing. The placeholder has the gradient's
shape and no memory, and every operation on it is an error.
"""

from collections.abc import Callable, Iterable
from typing import NoReturn

import torch

from optgraph.base.errors import OptgraphError
from optgraph.runtime.state.open_step import CLIPS_IN_BACKWARD
from optgraph.torch import private
from optgraph.torch.backward.backward_pass import is_in_backward
from optgraph.torch.memory.tensors import is_sharded, local

SCALED = (
    "GradScaler needs all gradients first, so it cannot go with in_backward, and this backward "
    "has used the scaled ones; use bfloat16, which needs no scaler, with skip_nonfinite='tensor'"
)
_NO_ACCESS = (
    "So nothing can read or change that between backward and step(). To clip, give the optimizer "
    f"{CLIPS_IN_BACKWARD}. Give a trainer optgraph's callback, and set its own clip to 0. To read "
    "a gradient, use the parameter's register_hook, or turn in_backward off"
)


class UsedGradient(torch.Tensor):
    """A gradient that a step in backward has used and freed."""

    parameter_name: str
    #: Given the parameter's name, says why a further gradient cannot be added to this one.
    explain_addition: Callable[[str], str]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.parameter_name!r}, which was used and freed in backward>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Callable[..., object],
        types: tuple[type, ...],
        arguments: tuple[object, ...] = (),
        options: dict[str, object] | None = None,
    ) -> NoReturn:
        used = _placeholders_among([*arguments, *(options or {}).values()])[0]
        if operator in (torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor) and is_in_backward():
            raise OptgraphError(used.explain_addition(used.parameter_name))
        raise used.error(SCALED if private.is_unscaling(operator) else _NO_ACCESS)

    def error(self, advice: str) -> OptgraphError:
        return OptgraphError(
            f"with in_backward, {self.parameter_name!r} has stepped already and its gradient is "
            f"freed. {advice}"
        )

    def _refuse_access(self, *arguments: object, **options: object) -> NoReturn:
        raise self.error(_NO_ACCESS)

    # These reach for the memory without an operator.
    data_ptr = untyped_storage = numpy = tolist = _refuse_access
    __array__ = __dlpack__ = __deepcopy__ = __reduce_ex__ = _refuse_access


def placeholder_for(
    gradient: torch.Tensor, parameter_name: str, explain_addition: Callable[[str], str]
) -> torch.Tensor:
    """Makes the tensor that takes this gradient's place in `.grad`."""
    used = private.tensor_without_memory(UsedGradient, like=local(gradient))
    used.parameter_name = parameter_name
    used.explain_addition = explain_addition
    # FSDP2 takes nothing but a DTensor for a gradient.
    return private.with_local_part(gradient, used) if is_sharded(gradient) else used


def _placeholders_among(arguments: Iterable[object]) -> list[UsedGradient]:
    """Returns the placeholders among an operator's arguments, some of which may be lists."""
    found = []
    for argument in arguments:
        if isinstance(argument, UsedGradient):
            found.append(argument)
        elif isinstance(argument, list | tuple):
            found += _placeholders_among(argument)
    return found

"""What stands in `.grad` from the moment that backward uses a gradient up, until `step()`.

With None there, a clip would find nothing to do and say nothing. The placeholder has the gradient's
shape and no memory, and every operation on it is an error.
"""

from collections.abc import Callable
from typing import NoReturn

import torch

from optgraph.base.errors import OptgraphError
from optgraph.torch.backward.hooks import is_in_backward
from optgraph.torch.memory.tensors import is_sharded, local

_REMEDIES = (
    "To clip, give the optimizer a manifest with `clip: {value: V}` or `clip: {norm: N, scope: "
    "tensor}`, or use StableAdamW. Give a trainer optgraph's callback, and set its own clip to 0. "
    "Instead of GradScaler, use bfloat16. To read a gradient, use the parameter's register_hook, "
    "or turn in_backward off"
)


class UsedGradient(torch.Tensor):  # type: ignore[misc]
    """A gradient that a step in backward has used and freed."""

    owner: str
    # Given the owner's name, says why a further gradient cannot be added.
    explain_addition: Callable[[str], str]

    def __repr__(self) -> str:
        return f"<the gradient of {self.owner!r}, which was used and freed in backward>"

    @classmethod
    def __torch_dispatch__(
        cls,
        operator: Callable[..., object],
        types: tuple[type, ...],
        arguments: tuple[object, ...] = (),
        options: dict[str, object] | None = None,
    ) -> NoReturn:
        given = [*arguments, *(options or {}).values()]
        given += [x for several in given if isinstance(several, list | tuple) for x in several]
        used = next(x for x in given if isinstance(x, cls))
        if operator in (torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor) and is_in_backward():
            raise OptgraphError(used.explain_addition(used.owner))
        used.refuse()

    def refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise OptgraphError(
            f"with in_backward, {self.owner!r} has stepped already and its gradient is freed, so "
            f"nothing can read or change that between backward and step(). {_REMEDIES}"
        )

    # These reach for the memory without an operator.
    data_ptr = untyped_storage = numpy = tolist = refuse
    __array__ = __dlpack__ = __deepcopy__ = __reduce_ex__ = refuse


def placeholder_for(
    gradient: torch.Tensor, owner: str, explain_addition: Callable[[str], str]
) -> torch.Tensor:
    part = local(gradient)
    used = torch.Tensor._make_wrapper_subclass(
        UsedGradient, part.shape, dtype=part.dtype, device=part.device
    )
    used.owner, used.explain_addition = owner, explain_addition
    if not is_sharded(gradient):
        return used
    # FSDP2 takes nothing but a DTensor for a gradient.
    sharded = gradient.detach()
    sharded._local_tensor = used
    return sharded

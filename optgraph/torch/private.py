"""Every private member of torch that `optgraph.torch` uses, each behind a plain name.

torch offers none of this in public. The module is tested with the oldest torch that `versions.py`
allows and with the one that `pyproject.toml` pins, so read it first when either changes.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

_Subclass = TypeVar("_Subclass", bound=torch.Tensor)
# `torch.optim` hides this module, which holds the hooks of all optimizers.
_OPTIMIZER_MODULE = sys.modules["torch.optim.optimizer"]
_PROFILER = torch.autograd.profiler
#: What `current_backward_id` returns when no backward is running.
NO_BACKWARD = -1


# Tensors


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part of a DTensor, or any other tensor itself.

    `to_local()` would make a new view at every call.
    """
    return getattr(tensor, "_local_tensor", tensor)


def with_local_part(sharded: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor like `sharded` that holds `part`, without running an operator on `part`."""
    result: Any = sharded.detach()
    result._local_tensor = part
    return result  # type: ignore[no-any-return]


def without_lazy_negation(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of the tensor's memory as it is stored, without the sign of `is_neg()`."""
    return tensor._neg_view() if tensor.is_neg() else tensor


def write_count(tensor: torch.Tensor) -> int:
    """Returns autograd's version counter, which every write in place advances."""
    return tensor._version


#: `torch.autograd.graph.increment_version` for a list. It runs no Python, so no signal stops it.
advance_write_counts: Callable[[list[torch.Tensor]], None] = torch._C._increment_version


#: Identifies the C++ tensor behind a Python object, which `swap_tensors` replaces.
implementation_id: Callable[[torch.Tensor], int] = operator.attrgetter("_cdata")


def has_alias(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares this one's storage."""
    storage = tensor.untyped_storage()
    # One reference is the tensor's own, and one is that of `storage`.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def tensor_without_memory(subclass: type[_Subclass], like: torch.Tensor) -> _Subclass:
    """Makes a tensor with the shape, dtype and device of `like`, but no memory."""
    return torch.Tensor._make_wrapper_subclass(
        subclass, like.shape, dtype=like.dtype, device=like.device
    )


def divide_all(tensors: list[torch.Tensor], divisor: torch.Tensor) -> None:
    """Divides the tensors in place, with a few kernel launches for all of them."""
    torch._foreach_div_(tensors, divisor)


def check_each_use(tensor: torch.Tensor, check: Callable[[Callable[..., object]], None]) -> None:
    """Has torch call `check` with each function that is about to get the tensor.

    This changes the tensor's class to a subclass, until `stop_checking`. No public interface can do
    the job from inside backward. The engine restores its thread's state for every node, which drops
    a `TorchFunctionMode` that a hook has entered. Version counters guard only saved tensors, and a
    checkpoint that runs its forward again reads weights that it never saved.
    """
    tensor.__class__ = checking_subclass(type(tensor), check)


def stop_checking(tensor: torch.Tensor, original_class: type[torch.Tensor]) -> None:
    """Undoes `check_each_use`."""
    tensor.__class__ = original_class


@functools.cache
def checking_subclass(original: type, check: Callable[[Callable[..., object]], None]) -> type:
    """The class that `check_each_use` gives a tensor."""

    def check_and_call(
        cls: type,
        function: Callable[..., object],
        types: tuple[type, ...],
        arguments: tuple[object, ...] = (),
        options: dict[str, object] | None = None,
    ) -> object:
        check(function)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(options or {}))

    return type(original.__name__, (original,), {"__torch_function__": classmethod(check_and_call)})


def native_library_path() -> str:
    """Returns the file of torch's extension module, which links to torch's OpenMP runtime."""
    return torch._C.__file__


# Autograd


def current_backward_id() -> int:
    """Returns the number of the backward that this thread is running, or `NO_BACKWARD`."""
    return torch._C._current_graph_task_id()


#: What `current_backward_id` and `has_alias` are made of, for the hook that is written in C.
FOR_NATIVE_HOOK = torch._C._current_graph_task_id, torch._C._storage_Use_Count, "_cdata"


def current_autograd_node() -> Node | None:
    """Returns the node that this thread is evaluating, if any."""
    return torch._C._current_autograd_node()


def is_accumulating_gradient() -> bool:
    """Whether this thread is in the node that writes a parameter's `.grad` and runs its hooks."""
    node = current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def call_at_end_of_backward(callback: Callable[[], None]) -> None:
    """Queues a callback behind those that the running backward has already."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def reattach_gradient_hooks(parameter: torch.Tensor) -> None:
    """Gives a parameter's post-accumulate hooks to the tensor that `swap_tensors` put behind it."""
    # The setter of this attribute is what registers the hooks with autograd.
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def is_unscaling(function: Callable[..., object]) -> bool:
    """Whether this is the operator by which GradScaler checks and unscales gradients."""
    return function is torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


# Optimizers


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook of this optimizer, or of all optimizers, runs before its step."""
    return bool(
        optimizer._optimizer_step_pre_hooks or _OPTIMIZER_MODULE._global_optimizer_pre_hooks
    )


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any step hook or the profiler needs torch's wrapper around the optimizer's step."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZER_MODULE._global_optimizer_pre_hooks
        or _OPTIMIZER_MODULE._global_optimizer_post_hooks
        or _PROFILER._is_profiler_enabled
    )


def is_profiling() -> bool:
    return _PROFILER._is_profiler_enabled


def is_scheduler_wrapper(step: Callable[..., object]) -> bool:
    """Whether this is the `step` that a scheduler puts on an optimizer to learn that it ran."""
    return hasattr(step, "_wrapped_by_lr_sched")


# Wrappers of a model


def compiled_child(module: nn.Module) -> nn.Module | None:
    """Returns the module inside a result of `torch.compile`, or None for any other module."""
    return dict(module.named_children()).get("_orig_mod")


def divides_by_initial_world_size(wrapper: DistributedDataParallel) -> bool:
    """Returns that argument of DDP's `join`, which is true outside a `join`."""
    return getattr(wrapper, "_divide_by_initial_world_size", True)


def is_fsdp1_shard(tensor: torch.Tensor) -> bool:
    """Whether `FullyShardedDataParallel` has made this tensor a piece of a flat parameter."""
    return getattr(tensor, "_fsdp_flattened", False)


def fsdp2_modules() -> list[tuple[Any, list[torch.Tensor]]]:
    """Returns every `FSDPModule` of this process, each with the shards that it manages.

    A shard does not lead to its module. Nor does `module.parameters()` list the shards while the
    module holds gathered copies, which is just when they are needed.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    composed = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
    return [(x, _fsdp2_shards(x)) for x in composed if isinstance(x, fsdp.FSDPModule)]


def _fsdp2_shards(module: Any) -> list[torch.Tensor]:
    state = module._get_fsdp_state()
    # Older versions of torch have at most one group.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [held.sharded_param for group in groups if group for held in group.fsdp_params]

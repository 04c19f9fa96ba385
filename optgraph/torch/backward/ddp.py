"""Gradients that `DistributedDataParallel` has yet to reduce."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from optgraph.base.errors import OptgraphError, warn
from optgraph.torch.distributed.fsdp import ids_of_shards
from optgraph.torch.memory.tensors import is_dense, is_sharded

_UNREDUCED = (
    "in a distributed run, in_backward needs DistributedDataParallel or fully_shard over every "
    "parameter; any other reduction would come after the step"
)
# For each wrapper, our hook on it, or None if it has another.
_reducers = WeakIdKeyDictionary()


class Replicas:
    def __init__(self, on_reduced: Callable[[Any, Any], None]) -> None:
        self.on_reduced = on_reduced
        # By a parameter's `id`.
        self._wrappers: dict[int, weakref.ref[Any]] = {}
        self._shards, self._is_alone = set[int](), False

    def will_reduce(self, parameter: Any) -> bool:
        """If so, `on_reduced` may later be given the result. If not, `step` finds it."""
        if not (dist.is_available() and dist.is_initialized()):
            return False
        if is_sharded(parameter):
            self._require_whole_gradient(parameter)
            return False
        wrapper = self._wrapper_of(parameter)
        if wrapper is None and not self._is_alone:
            self._find_wrappers()
            wrapper = self._wrapper_of(parameter)
            self._is_alone = wrapper is None and dist.get_world_size() == 1
        if wrapper is None and not self._is_alone:
            raise OptgraphError(_UNREDUCED)
        if wrapper is not None and not getattr(wrapper, "_divide_by_initial_world_size", True):
            raise OptgraphError("in_backward cannot go with divide_by_initial_world_size=False")
        if wrapper is not None and (reducer := _reducer_of(wrapper)):
            reducer.takers[id(parameter)] = self
            reducer.addresses[id(parameter)] = parameter.grad.data_ptr()
        return wrapper is not None

    def _require_whole_gradient(self, parameter: Any) -> None:
        """Ranks beyond its mesh may hold replicas, unless FSDP2 sees to those."""
        if (
            id(parameter) not in self._shards
            and parameter.device_mesh.size() < dist.get_world_size()
        ):
            self._shards = ids_of_shards()
            if id(parameter) not in self._shards:
                raise OptgraphError(_UNREDUCED)

    def _wrapper_of(self, parameter: Any) -> Any:
        return (reference := self._wrappers.get(id(parameter))) and reference()

    def _find_wrappers(self) -> None:
        """A parameter does not lead to its wrapper, which is often made after the optimizer."""
        gc.collect()
        for x in gc.get_objects():
            if issubclass(type(x), DistributedDataParallel) and hasattr(x, "reducer"):
                self._wrappers |= dict.fromkeys(map(id, x._module_parameters), weakref.ref(x))


def _reducer_of(wrapper: Any) -> "_Reducer | None":
    if wrapper not in _reducers:
        reducer: _Reducer | None = _Reducer(wrapper.process_group)
        try:
            wrapper.register_comm_hook(reducer, _reduce)
        except RuntimeError:
            reducer = None
            warn("DDP has a communication hook already, so its tensors step only in step()")
        _reducers[wrapper] = reducer
    return _reducers[wrapper]  # type: ignore[no-any-return]


class _Reducer:
    """DDP's own all-reduce. Each bucket is handed over while the next one travels."""

    def __init__(self, group: Any) -> None:
        self._group = group
        # Those that wait for a parameter's gradient. One that this rank did not use has none.
        self.takers = weakref.WeakValueDictionary[int, Replicas]()
        # Where its gradient was, before DDP copied it to a bucket.
        self.addresses: dict[int, int] = {}
        self._travelling: tuple[Any, list[Any], list[Any]] | None = None

    def __reduce__(self) -> Any:
        """A copy of the wrapper has no hook, and only lists this one."""
        return tuple, ()

    def __call__(self, bucket: Any) -> Any:
        self._divide(bucket)
        future = dist.all_reduce(bucket.buffer(), group=self._group, async_op=True).get_future()
        previous, self._travelling = self._travelling, None
        # Before a first bucket, it is what a backward that failed has left.
        if previous and bucket.index():
            self._hand_over(*previous)
        if bucket.is_last():
            self.takers.clear()
        else:
            self._travelling = future, bucket.parameters(), bucket.gradients()
        return future.then(lambda done: done.value()[0])

    def _divide(self, bucket: Any) -> None:
        """With DDP's own bits: it divides what lay in the bucket, and multiplies what it copies."""
        ranks = self._group.size()
        for p, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            present = 0 if p.grad is None else p.grad.data_ptr()
            if self.addresses.pop(id(p), present) == gradient.data_ptr():
                gradient.div_(ranks)
            else:
                gradient.mul_(1 / ranks)

    def _hand_over(self, future: Any, parameters: list[Any], gradients: list[Any]) -> None:
        future.wait()
        for p, gradient in zip(parameters, gradients, strict=True):
            if (taker := self.takers.pop(id(p), None)) and is_dense(p, p):
                # A bucket holds it in the parameter's layout, but shows it as row-major.
                taker.on_reduced(p, gradient.as_strided(p.shape, p.stride()))


def _reduce(reducer: _Reducer, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return reducer(bucket)

"""Gets the step in backward its gradients from `DistributedDataParallel`, once they are reduced.

Autograd's hook sees only this rank's gradient. DDP then copies it into a bucket, and all-reduces
each bucket when it is full. So a communication hook does that all-reduce as DDP would, and hands
over the gradients of each bucket while the next one travels. The last bucket waits for `step()`.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from optgraph.base.errors import OptgraphError, warn
from optgraph.torch import modules, private
from optgraph.torch.distributed.fsdp import ids_of_shards
from optgraph.torch.distributed.shards import as_dtensor
from optgraph.torch.memory.tensors import is_dense, is_sharded

if TYPE_CHECKING:
    from torch.distributed import GradBucket  # type: ignore[attr-defined]
    from torch.distributed.tensor import DTensor

_UNREDUCED = (
    "in a distributed run, in_backward needs DistributedDataParallel or fully_shard over every "
    "parameter; any other reduction would come after the step"
)
_UNSEEN_WRAPPER = (
    f"{_UNREDUCED}. If there is such a wrapper, optgraph has not seen it: make it after "
    "`import optgraph.torch`, and not as a copy of another"
)
# For each wrapper, our `_BucketReducer` on it, or None if it has another communication hook.
_reducers = WeakIdKeyDictionary()


class DdpGradients:
    """Tells, for one optimizer, which gradients DDP has yet to reduce."""

    def __init__(self, on_reduced: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        """`on_reduced` is called with a parameter and its reduced gradient."""
        self.on_reduced = on_reduced
        # By a parameter's `id`.
        self._wrappers: dict[int, weakref.ref[DistributedDataParallel]] = {}
        self._fsdp_shard_ids: set[int] = set()
        # Whether the run has turned out to have one rank, so that no wrapper is needed.
        self._is_single_rank = False

    def watch_for_wrapper(self, parameter: torch.Tensor) -> None:
        """Makes sure that the parameter's wrapper, if it has one, is known by the next backward."""
        if has_process_group() and not is_sharded(parameter):
            modules.watch_for_model(parameter, owner=self)

    def will_reduce(self, parameter: torch.Tensor) -> bool:
        """Whether DDP has yet to reduce the gradient that the parameter has just got.

        If so, `on_reduced` may be given the result, and otherwise `step()` finds it in `.grad`. A
        gradient that differs between ranks, and that neither DDP nor FSDP2 reduces, is an error.
        """
        if not has_process_group():
            return False
        shard = as_dtensor(parameter)
        if shard is not None:
            self._require_complete_gradient(shard)
            return False
        wrapper = self._find_wrapper(parameter)
        if wrapper is None:
            return False
        if not private.divides_by_initial_world_size(wrapper):
            raise OptgraphError("in_backward cannot go with divide_by_initial_world_size=False")
        # A sparse gradient has a bucket of its own, and waits for `step()`.
        assert parameter.grad is not None
        if (reducer := _reducer_of(wrapper)) and not parameter.grad.is_sparse:
            reducer.expect(parameter, self)
        return True

    def _require_complete_gradient(self, shard: "DTensor") -> None:
        """Refuses a DTensor that ranks beyond its mesh may replicate, unless FSDP2 manages it."""
        if id(shard) in self._fsdp_shard_ids:
            return
        if shard.device_mesh.size() < dist.get_world_size():
            self._fsdp_shard_ids = ids_of_shards()
            if id(shard) not in self._fsdp_shard_ids:
                raise OptgraphError(_UNREDUCED)

    def _find_wrapper(self, parameter: torch.Tensor) -> DistributedDataParallel | None:
        """Returns the parameter's wrapper. Only a run with one rank may lack it."""
        wrapper = self._cached_wrapper(parameter)
        if wrapper is not None or self._is_single_rank:
            return wrapper
        self._wrappers = _wrappers_by_parameter()
        wrapper = self._cached_wrapper(parameter)
        if wrapper is None:
            if dist.get_world_size() > 1:
                raise OptgraphError(_UNSEEN_WRAPPER)
            self._is_single_rank = True
        return wrapper

    def _cached_wrapper(self, parameter: torch.Tensor) -> DistributedDataParallel | None:
        reference = self._wrappers.get(id(parameter))
        return reference() if reference else None


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _wrappers_by_parameter() -> dict[int, weakref.ref[DistributedDataParallel]]:
    """Maps the `id` of each parameter that DDP reduces to its newest wrapper."""
    found: dict[int, weakref.ref[DistributedDataParallel]] = {}
    for wrapper in modules.known_modules():
        # A wrapper whose constructor failed has no reducer.
        if isinstance(wrapper, DistributedDataParallel) and hasattr(wrapper, "reducer"):
            for name, parameter in wrapper.module.named_parameters():
                if name not in wrapper.parameters_to_ignore:
                    found.setdefault(id(parameter), weakref.ref(wrapper))
    return found


def _reducer_of(wrapper: DistributedDataParallel) -> "_BucketReducer | None":
    """Returns our communication hook on the wrapper, and registers it at the first call."""
    if wrapper not in _reducers:
        new = _BucketReducer(wrapper.process_group)
        try:
            wrapper.register_comm_hook(new, _communication_hook)
            _reducers[wrapper] = new
        except RuntimeError:
            warn("DDP has a communication hook already, so its tensors step only in step()")
            _reducers[wrapper] = None
    reducer: _BucketReducer | None = _reducers[wrapper]
    return reducer


class _BucketInFlight(NamedTuple):
    all_reduce: torch.futures.Future[list[torch.Tensor]]
    parameters: list[torch.Tensor]
    gradients: list[torch.Tensor]


class _BucketReducer:
    """Averages each of DDP's buckets over the ranks, with the same bits as DDP's own all-reduce."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        # By a parameter's `id`, who waits for its gradient. Nobody does if this rank has none.
        self._waiting = weakref.WeakValueDictionary[int, DdpGradients]()
        # By a parameter's `id`, where its gradient was before DDP put it in a bucket.
        self._addresses: dict[int, int] = {}
        self._in_flight: _BucketInFlight | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickles as an empty tuple. A copy of the wrapper lists this hook, but never calls it."""
        return tuple, ()

    def expect(self, parameter: torch.Tensor, taker: DdpGradients) -> None:
        """Notes that the parameter has a gradient, which `taker` wants once it is reduced."""
        assert parameter.grad is not None
        self._waiting[id(parameter)] = taker
        self._addresses[id(parameter)] = parameter.grad.data_ptr()

    def reduce(self, bucket: "GradBucket") -> torch.futures.Future[torch.Tensor]:
        """Starts this bucket's all-reduce, and hands over the gradients of the one before."""
        self._divide_by_ranks(bucket)
        future = dist.all_reduce(bucket.buffer(), group=self._group, async_op=True).get_future()
        previous, self._in_flight = self._in_flight, None
        # What precedes the first bucket was left by a backward that failed.
        if previous and bucket.index() > 0:
            self._hand_over(previous)
        if bucket.is_last():
            self._waiting.clear()
        elif not bucket.buffer().is_sparse:
            self._in_flight = _BucketInFlight(future, bucket.parameters(), bucket.gradients())
        result: torch.futures.Future[torch.Tensor] = future.then(lambda done: done.value()[0])
        return result

    def _divide_by_ranks(self, bucket: "GradBucket") -> None:
        """Rounds like DDP, which divides what lay in the bucket and multiplies what it copies."""
        ranks = self._group.size()
        if bucket.buffer().is_sparse:
            bucket.buffer().div_(ranks)
            return
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            address_now = 0 if parameter.grad is None else parameter.grad.data_ptr()
            if self._addresses.pop(id(parameter), address_now) == gradient.data_ptr():
                gradient.div_(ranks)
            else:
                gradient.mul_(1 / ranks)

    def _hand_over(self, bucket: _BucketInFlight) -> None:
        bucket.all_reduce.wait()
        for parameter, gradient in zip(bucket.parameters, bucket.gradients, strict=True):
            taker = self._waiting.pop(id(parameter), None)
            if taker and is_dense(parameter, parameter):
                # A bucket holds it in the parameter's layout, but shows it as row-major.
                taker.on_reduced(
                    parameter, gradient.as_strided(parameter.shape, parameter.stride())
                )


def _communication_hook(
    reducer: _BucketReducer,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[torch.Tensor]:
    # DDP checks the name and the annotations of `bucket` and of the result.
    return reducer.reduce(bucket)

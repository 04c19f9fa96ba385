"""What the ranks of a distributed run must agree on. torch.distributed does the sending."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief
from optgraph.format.contract import Role
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Sums, Transfer
from optgraph.runtime.state.statistics import Statistics
from optgraph.torch.distributed.shards import shard_group
from optgraph.torch.groups.hyperparameters import Scalar, number_on
from optgraph.torch.memory.tensors import is_sharded


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def checked_norm_group(group: Any) -> Any:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise OptgraphError(
            "norm_group: expected a process group that this rank is in, such as "
            f"mesh.get_group('pp'), got {brief(group)}"
        )
    return group


def refuse_across_stages(spec: Spec) -> None:
    rules = (group.rule for group in spec.groups if group.rule)
    if spec.running or spec.reads_loss:
        what = "running state" if spec.running else "a rule that reads the loss"
    elif kind := next((x.kind for x in rules if x.sums_all or x.overall), None):
        what = f"the rule {kind}, which sums over all its tensors"
    else:
        return
    raise OptgraphError(
        f"norm_group agrees only the norm and the skip, so it cannot go with {what}"
    )


def _carrier(device: Any, group: Any) -> Any:
    """Where the group can send from. With NCCL alone that is not the host."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return device if device.type in kinds else torch.device(kinds[0])


def _all_reduce(tensor: Any, group: Any = None) -> Any:
    sent = tensor.to(_carrier(tensor.device, group))
    dist.all_reduce(sent, group=group)
    return sent.to(tensor.device)


def _sums_between(values: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """In a fixed order, which `index_add_` lacks on a GPU. To check the bounds would be to wait."""
    return torch.segment_reduce(values, "sum", offsets=bounds, unsafe=True)


class Ranks:
    """For the back end. `tensors` are the model's, by name.

    The ranks of `norm_group` hold other tensors. The sum of their squares stands in the last
    place of the norm's sums, which is a spare one.
    """

    def __init__(self, tensors: Mapping[str, Any], norm_group: Any, shares_norm: bool) -> None:
        self._tensors, self._norm_group, self._shares_norm = tensors, norm_group, shares_norm
        self._mesh: Any = next((x.device_mesh for x in tensors.values() if is_sharded(x)), None)

    def combine(self, phase: Sequence[Sums]) -> Callable[[], None]:
        # Statistics are the same on every rank already.
        sharded = [sums for sums in phase if sums.of is not Role.STAT and self._mesh is not None]
        parts = [self._over_shards(sharded)] if sharded else []
        if self._shares_norm:
            parts += [self._over_stages(sums) for sums in phase if sums.of is Role.GRAD]

        def combine() -> None:
            for part in parts:
                part()

        return combine

    def exchange(self, scratch: Array, transfers: Sequence[Transfer]) -> Callable[[], None]:
        memory = torch.from_dlpack(scratch)
        parts = [memory[x.start : x.end] for x in transfers]
        groups = [shard_group(self._tensors[x.tensor]) for x in transfers]

        def exchange() -> None:
            carried = [x.to(_carrier(x.device, g)) for x, g in zip(parts, groups, strict=True)]
            operations = [
                dist.P2POp(dist.isend if x.is_sent else dist.irecv, part, x.rank, group)
                for x, part, group in zip(transfers, carried, groups, strict=True)
            ]
            for request in dist.batch_isend_irecv(operations):
                request.wait()
            for x, part, copy in zip(transfers, parts, carried, strict=True):
                if copy is not part and not x.is_sent:
                    part.copy_(copy)

        return exchange

    def _over_shards(self, phase: Sequence[Sums]) -> Callable[[], None]:
        """Makes each tensor's sums those of all its shards."""
        chunks = [torch.from_dlpack(sums.chunks) for sums in phase]
        on_device = functools.partial(torch.tensor, device=chunks[0].device)
        bounds = [on_device(sums.bounds) for sums in phase]
        firsts = [x[:-1] for x in bounds]
        names = [name for sums in phase for name in sums.names]
        weights = on_device([float(n in self._tensors and self._counts_here(n)) for n in names])
        empties = [x[on_device(sums.is_empty)] for x, sums in zip(firsts, phase, strict=True)]
        is_whole = self._mesh.size() == dist.get_world_size()
        groups = [None] if is_whole else self._mesh.get_all_groups()
        lengths = [len(sums.names) for sums in phase]

        def combine() -> None:
            # No kernel has replaced what the last step left for an empty shard.
            for chunk, empty in zip(chunks, empties, strict=True):
                chunk.index_fill_(0, empty, 0)
            totals = torch.cat(list(map(_sums_between, chunks, bounds)))
            # By multiplying, so that a NaN anywhere still reaches everyone.
            totals = functools.reduce(_all_reduce, groups, totals.mul_(weights))
            for part, chunk, first in zip(totals.split(lengths), chunks, firsts, strict=True):
                chunk.zero_().index_copy_(0, first, part)

        return combine

    def _over_stages(self, sums: Sums) -> Callable[[], None]:
        group, chunks = self._norm_group, torch.from_dlpack(sums.chunks)
        own, others, place = chunks[:-1], chunks[-1:], group.rank()

        def combine() -> None:
            # Each in an entry of its own, since to subtract ours from a total would lose digits.
            totals = chunks.new_zeros(group.size())
            totals[place] = own.sum()
            totals = _all_reduce(totals, group)
            totals[place].zero_()
            others.copy_(totals.sum())

        return combine

    def _counts_here(self, name: str) -> bool:
        """Of the ranks that hold the same part of a tensor, just one adds it to a sum."""
        tensor, ranks = self._tensors[name], self._mesh.size()
        if not is_sharded(tensor):
            return not any(self._mesh.get_coordinate())
        mesh, is_stage = tensor.device_mesh, self._norm_group is not None
        if mesh.size() != (ranks if is_stage else dist.get_world_size()):
            remedy = "" if is_stage else "; in a pipeline, give the stages' group as norm_group"
            raise OptgraphError(
                f"{name!r} lies on {mesh.size()} of {ranks if is_stage else dist.get_world_size()} "
                f"ranks, so its norm cannot be agreed{remedy}"
            )
        places = zip(tensor.placements, mesh.get_coordinate(), strict=True)
        return all(place == 0 for placement, place in places if placement.is_replicate())


def mean_over_ranks(
    spec: Spec, statistics: Statistics, stats: Mapping[str, Any], device: torch.device
) -> dict[str, torch.Tensor]:
    """Each running state's mean over the replicas of all ranks, with one all-reduce."""
    checked = statistics.check(stats)
    parts = []
    for running in spec.running:
        given = stats.get(running.name)
        listed = given if isinstance(given, list | tuple) else [given]
        replicas = [x for x in listed if x is not None]
        total = torch.zeros(running.size, dtype=torch.float64, device=device)
        for replica, view in zip(replicas, checked.get(running.name, ()), strict=True):
            is_tensor = isinstance(replica, torch.Tensor)
            values = replica.detach() if is_tensor else torch.from_numpy(np.array(view, np.float64))
            total += values.to(device).reshape(-1)
        parts += [total, number_on(device, len(replicas)).reshape(1)]
    parts = _all_reduce(torch.cat(parts)).split([len(part) for part in parts])
    return {
        running.name: (total / count).to(getattr(torch, running.dtype)).reshape(running.shape)
        for running, total, count in zip(spec.running, parts[::2], parts[1::2], strict=True)
        # To read the count is to wait for a GPU, and is needless if this rank has a replica.
        if checked.get(running.name) or count
    }


def mean_loss(loss: Scalar, device: torch.device) -> torch.Tensor:
    """A rule that reads the loss must get the same on every rank."""
    return _all_reduce(number_on(device, loss).clone()) / dist.get_world_size()

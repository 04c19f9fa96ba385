"""What the ranks of a distributed run must agree on: sums, statistics and the loss.

A kernel leaves one partial sum for each chunk of each tensor. To make those the sums of whole
tensors, each rank adds up its chunks, one all-reduce adds up the ranks, and each total goes back
into its tensor's first chunk. The next kernel then adds up the chunks as it would on one rank:

    rank 0   [1, 2 | 5]      becomes      [7, 0 | 11]
    rank 1   [3, 1 | 6]                   [7, 0 | 11]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief
from optgraph.format.contract import Role
from optgraph.format.spec import Spec
from optgraph.runtime.backends.backend import Sums, Transfer
from optgraph.runtime.state.statistics import Statistics
from optgraph.torch.distributed.shards import as_dtensor, shard_group
from optgraph.torch.groups.hyperparameters import Scalar, number_on

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def is_distributed() -> bool:
    """Whether this process is one of several ranks."""
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def checked_norm_group(group: object) -> dist.ProcessGroup | None:
    """Returns the argument `norm_group`, which must be a process group or None."""
    if group is None:
        return None
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise OptgraphError(
            "norm_group: expected a process group that this rank is in, such as "
            f"mesh.get_group('pp'), got {brief(group)}"
        )
    return group


def refuse_across_stages(spec: Spec) -> None:
    """Raises an error if the stages of a pipeline would have to agree on more than the norm."""
    rules = [group.rule for group in spec.groups if group.rule]
    summing_kinds = [rule.kind for rule in rules if rule.sums_all or rule.overall]
    if spec.running:
        what = "running state"
    elif spec.reads_loss:
        what = "a rule that reads the loss, or a skip_spikes that does"
    elif summing_kinds:
        what = f"the rule {summing_kinds[0]}, which sums over all its tensors"
    else:
        return
    raise OptgraphError(
        f"norm_group agrees only the norm and the skip, so it cannot go with {what}"
    )


def _as_tensor(memory: Array) -> torch.Tensor:
    """Returns a tensor over a back end's memory, which may be on a GPU."""
    return torch.from_dlpack(memory)  # type: ignore[attr-defined]


def _sending_device(device: torch.device, group: dist.ProcessGroup | None) -> torch.device:
    """Returns `device` if the group can send from it, and otherwise one that it can send from."""
    # A configuration reads "cpu:gloo,cuda:nccl". With NCCL alone, the host is not in it.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return device if device.type in kinds else torch.device(kinds[0])


def _all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Returns the sum over the group's ranks. It may overwrite `tensor`."""
    sent = tensor.to(_sending_device(tensor.device, group))
    dist.all_reduce(sent, group=group)
    return sent.to(tensor.device)


def _segment_sums(values: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """Sums the values between each two bounds, in a fixed order, unlike `index_add_` on a GPU."""
    # To check the bounds would be to wait for the GPU.
    return torch.segment_reduce(values, "sum", offsets=bounds, unsafe=True)


class Ranks:
    """Does a back end's communication, through torch.distributed.

    Args:
        tensors: The model's tensors, by name.
        norm_group: The ranks that hold other tensors, as the stages of a pipeline do, or None.
        shares_norm: Whether the norm spans `norm_group`. The norm's sums then end in a spare
            entry, which gets the sum of the other stages.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        norm_group: dist.ProcessGroup | None,
        shares_norm: bool,
    ) -> None:
        self._tensors = tensors
        self._norm_group = norm_group
        self._shares_norm = shares_norm
        sharded = (x for x in map(as_dtensor, tensors.values()) if x is not None)
        self._mesh = next((tensor.device_mesh for tensor in sharded), None)

    def combine(self, phase: Sequence[Sums]) -> Callable[[], None]:
        """Returns the function that makes these sums those of all shards and stages."""
        parts = []
        # Statistics are the same on every rank already.
        of_tensors = [sums for sums in phase if sums.of is not Role.STAT]
        if of_tensors and self._mesh is not None:
            parts.append(self._over_shards(of_tensors, self._mesh))
        if self._shares_norm:
            parts += [self._over_stages(sums) for sums in phase if sums.of is Role.GRAD]

        def combine() -> None:
            for part in parts:
                part()

        return combine

    def exchange(self, scratch: Array, transfers: Sequence[Transfer]) -> Callable[[], None]:
        """Returns the function that sends and receives these parts of a matrix rule's memory."""
        memory = _as_tensor(scratch)
        parts = [memory[transfer.start : transfer.end] for transfer in transfers]
        groups = [shard_group(self._tensors[transfer.tensor]) for transfer in transfers]

        def exchange() -> None:
            buffers, operations = [], []
            for transfer, part, group in zip(transfers, parts, groups, strict=True):
                buffers.append(part.to(_sending_device(part.device, group)))
                operation = dist.isend if transfer.is_sent else dist.irecv
                operations.append(dist.P2POp(operation, buffers[-1], transfer.rank, group))
            for request in dist.batch_isend_irecv(operations):
                request.wait()
            for transfer, part, buffer in zip(transfers, parts, buffers, strict=True):
                if buffer is not part and not transfer.is_sent:
                    part.copy_(buffer)

        return exchange

    def _over_shards(self, phase: Sequence[Sums], mesh: DeviceMesh) -> Callable[[], None]:
        """Returns the function that makes each tensor's sums those of all its shards."""
        chunks = [_as_tensor(sums.chunks) for sums in phase]
        on_device = functools.partial(torch.tensor, device=chunks[0].device)
        bounds = [on_device(sums.bounds) for sums in phase]
        first_chunks = [x[:-1] for x in bounds]
        empty_chunks = [
            firsts[on_device(sums.is_empty)]
            for firsts, sums in zip(first_chunks, phase, strict=True)
        ]
        names = [name for sums in phase for name in sums.names]
        counts_here = on_device([float(self._counts_here(name, mesh)) for name in names])
        groups = [None] if mesh.size() == dist.get_world_size() else mesh.get_all_groups()
        lengths = [len(sums.names) for sums in phase]

        def combine() -> None:
            # No kernel has replaced what the last step left for an empty shard.
            for chunk, empty in zip(chunks, empty_chunks, strict=True):
                chunk.index_fill_(0, empty, 0)
            totals = torch.cat(list(map(_segment_sums, chunks, bounds)))
            # It multiplies and does not select, so that a NaN anywhere still reaches everyone.
            totals.mul_(counts_here)
            for group in groups:
                totals = _all_reduce(totals, group)
            for part, chunk, firsts in zip(
                totals.split(lengths), chunks, first_chunks, strict=True
            ):
                chunk.zero_().index_copy_(0, firsts, part)

        return combine

    def _over_stages(self, sums: Sums) -> Callable[[], None]:
        """Returns the function that puts the other stages' squared norm in the spare entry."""
        group = self._norm_group
        assert group is not None
        chunks = _as_tensor(sums.chunks)
        own_chunks, spare, stage = chunks[:-1], chunks[-1:], group.rank()

        def combine() -> None:
            # Each stage has an entry, since to subtract ours from a total would lose digits.
            totals = chunks.new_zeros(group.size())
            totals[stage] = own_chunks.sum()
            totals = _all_reduce(totals, group)
            totals[stage].zero_()
            spare.copy_(totals.sum())

        return combine

    def _counts_here(self, name: str, mesh: DeviceMesh) -> bool:
        """Whether this rank adds its part of a tensor to a sum. Of its replicas, just one does."""
        if name not in self._tensors:
            return False  # It is the spare entry, for the other stages' sum.
        tensor = as_dtensor(self._tensors[name])
        if tensor is None:
            return not any(_coordinate_in(mesh))
        if self._norm_group is None:
            ranks = dist.get_world_size()
            remedy = "; in a pipeline, give the stages' group as norm_group"
        else:
            ranks, remedy = mesh.size(), ""
        if tensor.device_mesh.size() != ranks:
            raise OptgraphError(
                f"{name!r} lies on {tensor.device_mesh.size()} of {ranks} ranks, so its norm "
                f"cannot be agreed{remedy}"
            )
        axes = zip(tensor.placements, _coordinate_in(tensor.device_mesh), strict=True)
        return all(index == 0 for placement, index in axes if placement.is_replicate())


def _coordinate_in(mesh: DeviceMesh) -> Sequence[int]:
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    return coordinate


def mean_over_ranks(
    spec: Spec, statistics: Statistics, stats: Mapping[str, object], device: torch.device
) -> dict[str, torch.Tensor]:
    """Returns each running state's statistic as its mean over all ranks, with one all-reduce.

    Args:
        spec: The step, which lists the running states.
        statistics: Checks what was given.
        stats: By a running state's name, this rank's statistic or a list of its replicas'.
        device: Where the means are computed.
    """
    checked = statistics.check(stats)
    # For each running state, its sum over this rank's replicas and then their count.
    parts = []
    for running in spec.running:
        given = stats.get(running.name)
        listed = given if isinstance(given, list | tuple) else [given]
        replicas = [x for x in listed if x is not None]
        total = torch.zeros(running.size, dtype=torch.float64, device=device)
        for replica, view in zip(replicas, checked.get(running.name, ()), strict=True):
            if isinstance(replica, torch.Tensor):
                values = replica.detach()
            else:
                values = torch.from_numpy(np.array(view, np.float64))
            total += values.to(device).reshape(-1)
        parts += [total, number_on(device, len(replicas)).reshape(1)]
    summed = _all_reduce(torch.cat(parts)).split([len(part) for part in parts])
    means = {}
    for running, total, count in zip(spec.running, summed[::2], summed[1::2], strict=True):
        # To read the count is to wait for a GPU, and is needless if this rank has a replica.
        if checked.get(running.name) or count:
            mean = (total / count).to(getattr(torch, running.dtype))
            means[running.name] = mean.reshape(running.shape)
    return means


def mean_loss(loss: Scalar, device: torch.device) -> torch.Tensor:
    """Returns the loss's mean over all ranks, since a rule must read the same one on each."""
    return _all_reduce(number_on(device, loss).clone()) / dist.get_world_size()

"""The sums that the ranks of a sharded model agree on, here with a single rank."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode

from optgraph.format.contract import Role
from optgraph.runtime.backends.backend import Sums
from optgraph.torch.distributed import ranks as _ranks
from tests.cuda import torch_extras
from tests.cuda.waiting import IS_EMULATED, no_waiting

pytestmark = pytest.mark.gpu


class AtomicsInAnyOrder(TorchDispatchMode):
    """A real card may happen to keep one order, and the emulator always does."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator in (torch.ops.aten.index_add_.default, torch.ops.aten.scatter_add_.default):
            target, axis, index, source = arguments
            order = torch.randperm(len(index)).to(index.device)
            arguments = target, axis, index.index_select(0, order), source.index_select(0, order)
        return operator(*arguments, **options or {})


@pytest.fixture
def shard(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    sharded = DTensor.from_local(torch.ones(1), DeviceMesh("cpu", [0]), [Shard(0)])
    # gloo would take the sums through the host.
    monkeypatch.setattr(_ranks, "_all_reduce", lambda tensor, group: tensor)
    if IS_EMULATED:
        torch_extras.install(monkeypatch)
    yield sharded
    dist.destroy_process_group()


def test_a_tensors_chunks_are_summed_in_a_fixed_order_without_waiting(shard, monkeypatch):
    names, bounds = ["large", "empty", "small"], np.array([0, 5000, 5001, 5004])
    values = torch.from_numpy(np.random.default_rng(0).lognormal(0, 3, 5004))
    chunks = values.cuda()
    monkeypatch.setattr(torch, "from_dlpack", lambda tensor: tensor)
    sums = Sums(names, chunks, bounds, [False, True, False], Role.GRAD)
    combine = _ranks.Ranks(dict.fromkeys(names, shard), None, False).combine([sums])
    results = set()
    for _ in range(8):
        chunks.copy_(values)
        with AtomicsInAnyOrder():
            combine()
        results.add(tuple(chunks.tolist()))
    expected = np.zeros(5004)
    expected[[0, 5001]] = values[:5000].sum(), values[5001:].sum()
    assert len(results) == 1
    np.testing.assert_allclose(results.pop(), expected, rtol=1e-13)
    with no_waiting():
        combine()

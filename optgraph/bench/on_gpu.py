"""The benchmark on a GPU. Each call ends when the GPU is idle, so its time includes the host's."""

import functools
from collections.abc import Callable, Mapping, Sequence

from optgraph.api.program import Program, compiled_step
from optgraph.api.summary import summarize
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.bench.measure import (
    OURS,
    PEERS,
    Timing,
    fitting_peers,
    interleave,
    refuse_unfit_peers,
    sample_data,
)
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays.cuda import CudaDevice
from optgraph.runtime.arrays.devices import copies_on

COPY = "copy"


def fitting_gpu_peers(program: Program) -> list[str]:
    peers = [peer for peer in fitting_peers(program) if PEERS[peer] == "torch"]
    return peers if peers and _torch_has_cuda() else []


def benchmark_on_gpu(
    program: Program, peers: Sequence[str], device: CudaDevice, seconds: float
) -> dict[str, Timing]:
    """Time the step on a GPU for about `seconds`, beside a plain copy and these peers."""
    if others := [peer for peer in peers if PEERS[peer] != "torch"]:
        raise OptgraphError(f"cannot time against {others[0]} on {device.name}: it runs on the CPU")
    refuse_unfit_peers(program, peers)
    if peers and not _torch_has_cuda():
        raise OptgraphError(
            f"cannot time against {peers[0]} on {device.name}: the installed torch is not built "
            "for CUDA, or not for this driver"
        )
    spec = compiled_step(program).spec

    def uploaded(arrays: Mapping[str, Array]) -> Mapping[str, object]:
        if not peers:
            return copies_on(device, arrays)
        # Beside torch, both steps get the same kind of tensors, as they would in training.
        from optgraph.bench.torch_peer import tensor_on

        return {name: tensor_on(device.name, array) for name, array in arrays.items()}

    params, grads = map(uploaded, sample_data(spec))
    contenders: dict[str, Callable[[], object]] = {
        OURS: functools.partial(program.bind(params).step, grads, loss=1.0),
        COPY: _copy_step(device, summarize(program)["bytes_moved"]),
    }
    for peer in peers:
        from optgraph.bench.torch_peer import torch_step

        is_fused = peer == "torch-fused"
        contenders[peer] = torch_step(spec, *sample_data(spec), is_fused, device.name)
    awaited = {name: functools.partial(_until_idle, device, x) for name, x in contenders.items()}
    return interleave(awaited, seconds)


def _until_idle(device: CudaDevice, contender: Callable[[], object]) -> None:
    contender()
    device.context.synchronize()


def _copy_step(device: CudaDevice, bytes_moved: int) -> Callable[[], None]:
    """A copy on the GPU that moves this many bytes: it reads half, and writes the other half."""
    target, source = device.allocate([Tensor("", (bytes_moved // 2,), "uint8")] * 2, [[0]] * 2)
    return functools.partial(device.write, target, source)


def _torch_has_cuda() -> bool:
    from optgraph.bench.torch_peer import has_cuda

    return has_cuda()

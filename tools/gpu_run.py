"""Checks every kernel against float64 on a card, then times the workloads.

It is the `run.py` of a GPU bundle. In a clone, `make gpu` runs it on what gpu_bundle.py has filled.
"""

import random
import statistics
import sys
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROUNDS = 50


def check(folder):
    """Each step starts from the reference's state. Every third sums two micro-batches."""
    import numpy as np
    import torch

    import optgraph
    from optgraph.api.program import compiled_step
    from optgraph.runtime.arrays.devices import copies_on, find_device
    from optgraph.verify.execution import errors
    from optgraph.verify.tolerances import TOLERANCES

    program, rng, card = optgraph.load(folder), np.random.default_rng(0), find_device("cuda")
    spec = compiled_step(program).spec

    def noise(tensors, scale=1):
        return {t.name: np.array(scale * rng.standard_normal(t.shape), t.dtype) for t in tensors}

    def upload(arrays):
        """As torch's own tensors, where it can have any."""
        if not torch.cuda.is_available():
            return copies_on(card, arrays)
        words = {
            name: torch.from_numpy(x.view(f"i{x.itemsize}")).cuda() for name, x in arrays.items()
        }
        return {name: x.view(getattr(torch, arrays[name].dtype.name)) for name, x in words.items()}

    state = program.bind(upload(params := noise(spec.parameters)))
    reference, worst = program.bind(params, backend="reference"), 0
    for step in range(6):
        state.load_state_dict(before := reference.state_dict())
        grads, stats = noise(spec.parameters, 0.3**step), noise(spec.running)
        for _ in range(step % 3 == 2):
            reference.accumulate(grads)
            state.accumulate(upload(grads))
        reference.step(grads, stats=stats)
        state.step(upload(grads), stats=upload(stats))
        actual, expected = state.state_dict(), reference.state_dict()
        for name in expected.keys() - {"info"}:
            error = errors(actual[name], expected[name], before[name]).max()
            worst = max(worst, error and error / TOLERANCES.get(actual[name].dtype.name, 1))
    print(f"{folder.name}: the largest error is {worst:.2f} of its tolerance")
    return worst <= 1


def measure(folder):
    import torch

    import optgraph
    from optgraph.api.program import compiled_step
    from optgraph.api.summary import summarize

    program = optgraph.load(folder)
    spec, moved = compiled_step(program).spec, summarize(program)["bytes_moved"]

    def tensors():
        return {p.name: 0.01 * torch.randn(p.shape, device="cuda") for p in spec.parameters}

    state, grads = program.bind(tensors()), tensors()
    weights, averages = list(tensors().values()), list(tensors().values())
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights, fused=True)
    source, target = torch.empty(2, moved // 2, dtype=torch.uint8, device="cuda")

    def theirs():
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_lerp_(averages, weights, 0.001)

    def behind_other_work():
        """As in training, where the GPU is still on the backward pass while the host steps."""
        torch.cuda._sleep(20_000_000)

    contenders = [lambda: state.step(grads), theirs, lambda: target.copy_(source)]
    times = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for index in random.sample(range(3), 3):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            behind_other_work()
            start.record()
            contenders[index]()
            end.record()
            end.synchronize()
            times[index].append(start.elapsed_time(end))
    ours, peer, copy = (statistics.median(samples[5:]) for samples in times)
    print(f"| {folder.name} | {ours:.3g} | {peer:.3g} | {peer / ours:.2f}x | {copy / ours:.0%} |")


def main():
    if not (site := HERE / "site").exists():
        for wheel in HERE.glob("wheels/*.whl"):
            zipfile.ZipFile(wheel).extractall(site)
    sys.path.insert(1, str(site))
    results = [check(folder) for folder in sorted(HERE.glob("checks/*"))]
    if not results or not all(results):
        sys.exit("The check failed.")
    for number, folder in enumerate(sorted(HERE.glob("workloads/*"))):
        if not number:
            print(
                "| Workload | optgraph, ms | torch fused, ms | Speed-up | Of a copy's bandwidth |"
            )
            print("|---|--:|--:|--:|--:|")
        measure(folder)


if __name__ == "__main__":
    main()

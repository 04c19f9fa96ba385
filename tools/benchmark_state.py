"""Time records and the stand-alone EMA beside their peers.

Usage: python tools/benchmark_state.py [--seconds S] [--folder DIR] [WORKLOAD]
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
from figure_rows import compared, print_row

import optgraph
from optgraph.api.program import compiled_step
from optgraph.bench.measure import interleave


def extra_memory(call):
    """By how many bytes the resident set peaks above its level before the call."""

    def field(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = field("VmRSS")
    call()
    return field("VmHWM") - before


def compare(arguments, label, ours, peer_name, peer, size):
    """Print the times of our call and a peer's, and our extra memory as a share of `size`."""
    a, b = (x.median_ms for x in interleave({0: ours, 1: peer}, arguments.seconds).values())
    print_row(
        "state", label, peer_name, *compared(a, b), f"{max(extra_memory(ours), 0) / size:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="gpt2")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--folder", help="on the disk to measure")
    arguments = parser.parse_args()

    program = optgraph.compile(Path(__file__).parent / f"workloads/{arguments.workload}.yaml")
    params = {p.name: torch.randn(p.shape) for p in compiled_step(program).spec.parameters}
    state = program.bind(params)
    state.step({name: torch.randn_like(p) for name, p in params.items()})

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        record, plain = Path(folder, "record"), Path(folder, "plain")
        state.save(record)
        data = np.fromfile(record, np.uint8)

        def write():
            # Into a new file, as a save must: the pages of a truncated one are cheaper.
            with (new := Path(folder, "new")).open("wb") as file:
                file.write(data.data)
                file.flush()
                os.fsync(file.fileno())
            new.replace(plain)

        def read():
            with plain.open("rb") as file:
                file.readinto(data.data)

        compare(
            arguments,
            "`state.save`",
            lambda: state.save(record),
            "write, fsync",
            write,
            data.size,
        )
        compare(arguments, "`state.load`", lambda: state.load(record), "read", read, data.size)

    ema, weights = optgraph.EMA(0.999), [p.clone() for p in params.values()]
    averages = [p.clone() for p in weights]
    compare(
        arguments,
        "`optgraph.EMA.update`",
        lambda: ema.update(params),
        "torch foreach",
        lambda: torch._foreach_lerp_(averages, weights, 0.001),
        sum(p.nbytes for p in weights),
    )


if __name__ == "__main__":
    main()

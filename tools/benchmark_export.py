"""Time an exported library's step beside `state.step`.

Usage: python tools/benchmark_export.py
"""

import ctypes
import functools
import tempfile
from pathlib import Path

from figure_rows import compared, print_row

import optgraph
from optgraph.api.program import compiled_step
from optgraph.bench.measure import interleave, sample_data
from optgraph.cli import main

WORKLOADS = Path(__file__).parent / "workloads"


def compare(workload, folder):
    """Export a workload into `folder`, and print the times of its step from C and from Python."""
    manifest, path = WORKLOADS / f"{workload}.yaml", folder / "liboptgraph.so"
    main(["export", str(manifest), "-o", str(folder)], standalone_mode=False)
    program, library = optgraph.compile(manifest), ctypes.CDLL(str(path))
    (params, grads), (own, own_grads) = (sample_data(compiled_step(program).spec) for _ in range(2))
    library.optgraph_create.restype = pointer = ctypes.c_void_p
    state, number = pointer(library.optgraph_create(0)), ctypes.c_int64
    for index, x in enumerate(own.values()):
        assert not library.optgraph_bind(
            state, number(index), pointer(x.ctypes.data), number(x.nbytes)
        )
    pointers = (pointer * len(own))(*(x.ctypes.data for x in own_grads.values()))
    steps = {"C": functools.partial(library.optgraph_step, state, pointers, None)}
    assert not steps["C"]()
    steps["Python"] = functools.partial(program.bind(params).step, grads)
    ours, peer = (x.median_ms for x in interleave(steps, 8).values())
    print_row("export", workload, *compared(ours, peer), str(path.stat().st_size >> 10))
    library.optgraph_destroy(state)


if __name__ == "__main__":
    for name in ("lora", "minilm", "gpt2"):
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch))

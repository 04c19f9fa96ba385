"""Times an exported library's step beside `state.step`."""

import contextlib
import ctypes
import functools
import io
import json

import optgraph
from optgraph.api.program import compiled_step
from optgraph.bench.measure import sample_data
from optgraph.cli import main
from tools.benchmarks.cells import compared


def export(run, workload):
    """Exports a workload's step, and returns the path of its shared library."""
    manifest, folder = run.scratch / f"{workload}.json", run.scratch / workload
    manifest.write_text(json.dumps(run.manifest(workload)))
    options = run.size([], ["--cpu", "native"])
    with contextlib.redirect_stdout(io.StringIO()):
        main(["export", str(manifest), "-o", str(folder), *options], standalone_mode=False)
    return folder / "liboptgraph.so"


def time_library(run, path, program):
    """The milliseconds of a step through the library, and of one through `state.step`."""
    library, spec = ctypes.CDLL(str(path)), compiled_step(program).spec
    library.optgraph_create.restype = pointer = ctypes.c_void_p
    state, number = pointer(library.optgraph_create(0)), ctypes.c_int64
    own_params, own_grads = sample_data(spec)
    for index, array in enumerate(own_params.values()):
        address, size = pointer(array.ctypes.data), number(array.nbytes)
        assert library.optgraph_bind(state, number(index), address, size) == 0
    addresses = (pointer * len(own_grads))(*(x.ctypes.data for x in own_grads.values()))
    params, grads = sample_data(spec)
    steps = {
        "C": functools.partial(library.optgraph_step, state, addresses, None),
        "Python": functools.partial(program.bind(params).step, grads),
    }
    assert steps["C"]() == 0
    found = run.medians(steps, 2)
    library.optgraph_destroy(state)
    return found["C"], found["Python"]


def measure(run):
    for workload in run.each(["minilm", "lora"]):
        path = export(run, workload)
        found = time_library(run, path, optgraph.compile(run.manifest(workload)))
        yield "export", workload, *compared(*found), str(path.stat().st_size >> 10)

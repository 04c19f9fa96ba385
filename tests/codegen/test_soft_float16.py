"""The conversions of float16 on an x86-64 without F16C, against NumPy's."""

import platform

import numpy as np
import pytest

from optgraph.api.build import build_library
from optgraph.export.targets import find_target
from optgraph.format import summing
from optgraph.format.plan import Schedule
from optgraph.native import runtime
from optgraph.runtime.backends.cpu_sums import CpuSums
from optgraph.runtime.backends.library import load_kernel

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 needs them")
EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def assert_converts_as_numpy(source, dtype):
    (cpu,) = find_target(None, "baseline").cpus
    kind = source.dtype.name, dtype
    library = build_library(b"", summing.gather(*kind), cpu, Schedule())

    def run(tasks, elements):
        runtime.run(tasks.ctypes.data, len(tasks), 1)

    sums = CpuSums([source.size], [kind], lambda x: load_kernel(library, x.symbol), run)
    # A dense source goes in vectors, and a reversed one element by element.
    for given in (source, source[::-1]):
        sums.gather(0, result := np.zeros(source.size, dtype), given, add=False)
        with np.errstate(all="ignore"):
            expected = given.astype(dtype)
        is_nan = np.isnan(expected)
        assert np.array_equal(np.isnan(result), is_nan)
        assert result[~is_nan].tobytes() == expected[~is_nan].tobytes()


def test_every_float16_widens_exactly():
    assert_converts_as_numpy(EVERY_HALF, "float32")


def test_each_tie_and_its_neighbours_round_to_nearest_even():
    exact = np.append(EVERY_HALF[:0x7C00].astype(np.float32), np.float32(65536))
    ties = (exact[:-1] + exact[1:]) / 2
    near = np.concatenate([exact, ties]).view(np.int32)[:, None] + np.array([-1, 0, 1], np.int32)
    anything = np.random.default_rng(0).integers(0, 2**31, 100_000, np.int32)
    sizes = np.concatenate([near.ravel(), anything]).view(np.float32)
    assert_converts_as_numpy(np.concatenate([sizes, -sizes, [np.inf]], dtype="f"), "float16")

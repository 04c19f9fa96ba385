"""An exported library that takes rows, beside the runtime."""

import ctypes
import dataclasses

import numpy as np
import pytest

from optgraph import Rows
from tests.export.host import Refused, address_of, export
from tests.export.test_library import NATIVE, assert_same_state, twins
from tests.runtime.test_sparse import GUARDED, PACKED, gradients, run

# Each tensor has its own clip, so that it can also step alone.
MANIFEST = GUARDED | {"clip": {"norm": 1, "scope": "tensor"}, "skip_nonfinite": "tensor"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    export(MANIFEST, folder := tmp_path_factory.mktemp("sparse"), *NATIVE)
    return folder


@pytest.mark.parametrize("threads", [1, 3])
def test_it_has_the_runtimes_bits(folder, threads):
    program, host, state = twins(MANIFEST, folder, threads=threads)
    reports = [dataclasses.astuple(x) for x in run(program, state, range(6))]
    assert run(program, host, range(6)) == reports
    assert_same_state(host, state)


def test_it_takes_more_indices_than_it_groups_at_a_time_and_a_table_alone(folder):
    program, host, state = twins(MANIFEST, folder)
    grads = gradients(program, 0, count=140_000)
    state.step(grads)
    host.call("apply", host.index("table"), ctypes.c_void_p(address_of(grads["table"])))
    host.step({name: grads[name] for name in ("head", "bias")})
    assert_same_state(host, state)


@pytest.mark.parametrize("index", [-1, 300])
def test_an_index_out_of_range_changes_nothing(folder, index):
    program, host, state = twins(MANIFEST, folder)
    bad = gradients(program, 0) | {"bias": Rows(np.int64([0, index]), np.ones(2, np.float32))}
    for call in (host.accumulate, host.step):
        with pytest.raises(Refused, match=f"'bias' names the row {index}, but it has 300 rows"):
            call(bad)
    for one in (host, state):
        run(program, one, range(1))
    assert_same_state(host, state)


@pytest.mark.slow
def test_a_16_bit_table_with_packed_state_has_the_runtimes_bits(tmp_path):
    manifest = PACKED | {"clip": {"norm": 1}}
    export(manifest, tmp_path, *NATIVE)
    program, host, state = twins(manifest, tmp_path)
    for one in (host, state):
        run(program, one, range(6))
    assert_same_state(host, state)

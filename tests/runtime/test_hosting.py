"""The step of a framework's optimizer: compiled for a sample, on memory that moves."""

import numpy as np
import pytest

from optgraph.api.hosting import backends_for
from optgraph.format import contract
from optgraph.runtime.arrays.devices import copies_on, find_device
from optgraph.runtime.arrays.layout import span
from optgraph.runtime.state.binding import bind_arrays
from optgraph.runtime.state.stepper import Stepper
from tests.support import HAS_A_CARD, bound, contents, random_grads, random_params, spec_of

MANIFEST = {
    "parameters": {"a": [3, 700], "b": {"shape": [5], "dtype": "bfloat16"}, "c": []},
    "optimizer": {"kind": "adamw", "lr": 0.1},
    "groups": [{"match": "b", "lr": 0.2}],
    "clip": {"norm": 1},
    "ema": {"decay": 0.5},
}


@pytest.mark.parametrize(
    "place", ["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * HAS_A_CARD]
)
def test_it_gives_what_the_manifests_own_program_does(place):
    (program, expected), device = bound(MANIFEST), find_device(place)
    spec = spec_of(program)
    params = {p.name: np.zeros(p.shape, p.dtype) for p in spec.parameters} | random_params(program)
    arrays = bind_arrays(spec, copies_on(device, params), device).arrays
    stepper = Stepper(spec, arrays, device, lambda _: backends_for(spec, device)(arrays, 2))
    live = {x.name: arrays[x.name] for x in contract.state_tensors(spec) if x.size}
    for step in range(3):
        grads = random_grads(program, step)
        found = stepper.find(copies_on(device, grads))
        assert stepper.run(found, 1.0, {}, None, lambda: None).lr == expected.step(grads).lr
        live = copies_on(device, live)
        spans = np.array(sorted(map(span, live.values())))
        stepper.relocate({name: x.ctypes.data for name, x in live.items()}, spans)
    for name, array in live.items():
        np.testing.assert_allclose(
            np.asarray(array, np.float64), contents(expected)[name].astype(np.float64), rtol=1e-6
        )

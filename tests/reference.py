"""Any back end beside the float64 reference, on any manifest."""

import numpy as np

from tests.strategies import is_narrow
from tests.support import (
    TOLERANCES,
    assert_close,
    assert_same_update,
    assert_states_close,
    contents,
    random_params,
    spec_of,
    train,
)

STEPS = 6
# One unit in the last place of a packed value, relative to the tensor's largest.
LAST_PLACES = {"8bit": 2**-3, "split8": 2**-15, "split16": TOLERANCES["float32"]}
# Back ends draw the same random bits, so an element is rounded the other way only where float32's
# errors carry it over a boundary. With other bits, a third of the elements would be.
MOST_ROUNDED_APART = 1 / 32


def assert_follows_the_reference(manifest, program, state, train=train):
    """Trains `state`, which must start from `random_params(program)`, and compares each step.

    One element that is rounded the other way changes all its later steps. So where state is
    narrow, each step starts from the reference's state.
    """
    reference = program.bind(random_params(program), backend="reference")
    start = contents(reference)
    for step in range(STEPS):
        (report,), (wanted,) = (train(program, run, [step]) for run in (state, reference))
        assert report.applied == wanted.applied
        assert_close(report.lr, wanted.lr)
        assert_close(report.grad_norm or 0.0, wanted.grad_norm or 0.0)
        if is_narrow(manifest):
            _assert_rounded_alike(state, reference, manifest["precision"])
            state.load_state_dict(reference.state_dict())
    if not is_narrow(manifest):
        found, expected = contents(state), contents(reference)
        assert_states_close(found, expected)
        for p in spec_of(program).parameters:
            name = f"master/{p.name}" if f"master/{p.name}" in found else f"param/{p.name}"
            assert_same_update(found[name], expected[name], start[name], STEPS, name)


def _assert_rounded_alike(state, reference, precision):
    found, expected = _values(state), _values(reference)
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        slot = name.partition("/")[0]
        if wanted.dtype.name in ("float16", "bfloat16"):
            last_place = TOLERANCES[wanted.dtype.name]
        elif slot == "decoded master":
            last_place = LAST_PLACES[precision["master"]]
        elif slot.startswith("decoded"):
            last_place = LAST_PLACES["8bit"]
        else:
            assert_states_close({name: found[name]}, {name: wanted})
            continue
        errors = np.abs(found[name].astype(np.float64) - wanted.astype(np.float64))
        largest = np.abs(wanted.astype(np.float64)).max(initial=0)
        assert np.all(errors <= last_place * largest), name
        apart = np.count_nonzero(errors > TOLERANCES["float32"] * largest)
        assert apart <= 1 + MOST_ROUNDED_APART * wanted.size, name


def _values(state):
    """The state's contents, with each packed value decoded in the place of its codes."""
    values = {
        name: array
        for name, array in contents(state).items()
        if array.dtype.kind not in "iu" or array.dtype == np.int64
    }
    for name, slots in state.slots.items():
        for slot, array in slots.items():
            is_decoded = isinstance(array, np.ndarray) and not array.flags.writeable
            if is_decoded:
                values[f"decoded {slot}/{name}"] = array
    return values

"""A card's memory: the host never points at it, and it is given back without harm to a capture."""

import contextlib
import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import optgraph.torch
from optgraph import OptgraphError
from optgraph.runtime.arrays import cuda_driver, cuda_frameworks, dlpack, layout
from optgraph.runtime.arrays.cuda import cuda_device
from optgraph.runtime.arrays.cuda_context import Context
from optgraph.runtime.arrays.region import Region
from optgraph.runtime.arrays.views import as_array
from tests.cuda import frameworks
from tests.cuda.mirror import Foreign, upload, uploads
from tests.cuda.streams import capture, new_stream
from tests.cuda.test_on_a_card import MANIFEST, counter, emulated
from tests.support import (
    assert_states_close,
    bound,
    contents,
    random_grads,
    random_params,
    run_python,
)

pytestmark = pytest.mark.gpu


def use_torch(monkeypatch):
    if "EMULATED_CUDA" in os.environ:
        frameworks.install_torch(monkeypatch)


@pytest.fixture
def device(monkeypatch):
    """The first card with the driver's own memory, and with nothing left over from other tests."""
    monkeypatch.setattr(cuda_frameworks, "likeliest", lambda: "")
    gc.collect()
    (device := cuda_device(0, None)).context.synchronize()
    return device


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def showing_locals():
    """Does to every frame of optgraph what a debugger could. Gives the names of the functions."""
    home, shown = str(Path(optgraph.__file__).parent), set()

    def show(value, depth):
        if isinstance(value, np.ndarray):
            value.tobytes()  # as `repr` does, this reads the memory, but it is far quicker
        elif depth and isinstance(value, dict | list | tuple):
            for item in list(value.values() if isinstance(value, dict) else value):
                show(item, depth - 1)
        elif depth and type(value).__module__.startswith("optgraph.runtime.arrays"):
            with contextlib.suppress(AttributeError):  # it may be half made
                repr(value)
            show(getattr(value, "__dict__", None), depth)

    def on_event(frame, event, result):
        if event == "return" and frame.f_code.co_filename.startswith(home):
            shown.add(frame.f_code.co_name)
            show([result, *frame.f_locals.values()], 3)

    sys.setprofile(on_event)
    try:
        yield shown
    finally:
        sys.setprofile(None)


def train_a_state(folder):
    program, _ = bound(MANIFEST)
    with showing_locals() as shown:
        params = {name: Foreign(x) for name, x in uploads(random_params(program)).items()}
        state = program.bind(params)
        state.accumulate(uploads(random_grads(program, 0)))
        state.step(uploads(random_grads(program, 1)), stats=uploads({"r": np.ones(5, "f")}))
        state.save(Path(folder, "state"))
        state.fork().load(Path(folder, "state"))
        with state.ema.applied():
            as_array(params["a"], "a")[1, ::2].copy()
    assert {"region_of", "export", "view_like", "allocate"} <= shown


def train_with_torch(folder):
    use_torch(pytest.MonkeyPatch())
    matrix, rate = torch.ones(4, 2).cuda(), torch.tensor(0.1).cuda()
    # Columns lie between each other's rows, so the binding must ask whether they share memory.
    params = [torch.nn.Parameter(x) for x in (matrix[:, 0], matrix[:, 1], torch.ones(3).cuda())]
    for p in params:
        p.grad = torch.ones(p.shape).cuda()
    with showing_locals() as shown:
        optimizer = optgraph.torch.AdamW(params, rate, capturable=True, ema_decay=0.5)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        with optimizer.ema.applied():
            assert optimizer.report.applied
    assert {"_torch_region", "share_memory"} <= shown


@pytest.mark.parametrize("train", [train_a_state, train_with_torch])
@pytest.mark.slow
def test_any_frame_can_be_shown_with_its_locals(train, tmp_path):
    """In a process of its own, since a NumPy array at a card's address would end it."""
    run_python(f"import sys, {train.__module__} as x; x.{train.__name__}(sys.argv[1])", tmp_path)


@given(st.data())
def test_a_view_lies_where_numpys_does(data):
    host = np.zeros(data.draw(arrays.array_shapes(min_dims=0, min_side=0, max_side=4)), "f")
    host = host.transpose(data.draw(st.permutations(range(host.ndim))))
    index = data.draw(arrays.basic_indices(host.shape))
    index = index if isinstance(index, tuple) else (index,)
    region = Region(host.ctypes.data, host.shape, host.strides, host.dtype)
    ours = cuda_device(0, None).wrap(region)[index]
    theirs = host[index if ... in index else (*index, ...)]
    assert (ours.shape, ours.nbytes) == (theirs.shape, theirs.nbytes)
    assert ours.flags.c_contiguous == theirs.flags.c_contiguous
    assert layout.same_view(ours, theirs)


@pytest.mark.parametrize("index", [2, -3, (0, 0, 0), (..., ...)])
def test_an_index_outside_the_array_is_refused(index):
    with pytest.raises(IndexError):
        upload(np.zeros((2, 3), "f"))[index]


def test_two_parameters_with_one_element_in_common_are_refused(monkeypatch):
    use_torch(monkeypatch)
    matrix = torch.ones(4, 4).cuda()
    params = [torch.nn.Parameter(x) for x in (matrix[:, 1], matrix[2])]
    for p in params:
        p.grad = torch.ones(4).cuda()
    with pytest.raises(OptgraphError, match="two tensors over the same memory"):
        optgraph.torch.AdamW(params).step()


@pytest.mark.parametrize("index", [..., (1, 2), (slice(None), slice(1, None, 2)), slice(0)])
def test_torch_shares_a_view_and_keeps_its_memory_alive(index, device, monkeypatch):
    use_torch(monkeypatch)
    values = np.arange(12, dtype="f").reshape(3, 4)
    view = upload(values)[index]
    tensor, owner = torch.from_dlpack(view), weakref.ref(view.region.owner)
    del view
    device.context.synchronize()
    assert tensor.is_cuda and owner() is not None
    assert tensor.shape == values[index].shape
    if tensor.numel():
        assert np.asarray(as_array(tensor, "it")).tolist() == values[index].tolist()
    del tensor
    device.context.synchronize()
    assert owner() is None


def test_a_read_only_array_is_shared_as_such():
    array = upload(np.zeros(3, "f"))
    assert dlpack.region_of(array).is_writable
    array.region.is_writable = False
    assert not dlpack.region_of(array).is_writable


def test_a_shared_array_may_end_during_an_error_or_with_the_process():
    code = """
        import numpy as np
        from tests.cuda.mirror import Foreign, as_array, upload
        try:
            [upload(np.ones(3, "f")).__dlpack__(), 1 / 0]
        except ZeroDivisionError:
            print("caught")
        np.kept = as_array(Foreign(upload(np.ones(3, "f"))), "it")
    """
    assert run_python(code) == "caught\n"


def note_calls(monkeypatch, *names):
    """Gives a list, to which these functions of the driver add their names when they are called."""
    calls = []

    def noting(function):
        def call(*arguments):
            calls.append(function.__name__)
            return function(*arguments)

        return call

    for name in names:
        monkeypatch.setattr(cuda_driver, name, noting(getattr(cuda_driver, name)))
    return calls


@pytest.fixture
def freed(device, monkeypatch):
    return note_calls(monkeypatch, "free", "free_pinned")


def stepped_state():
    """It leases its parameters, and has memory of its own on the card and pinned."""
    program, _ = bound(MANIFEST)
    state = program.bind({n: Foreign(x) for n, x in uploads(random_params(program)).items()})
    state.step(uploads(random_grads(program, 0)))
    return state


@contextlib.contextmanager
def capturing_elsewhere(device):
    """Captures a graph that zeroes an array, and then checks that the graph does so."""
    ones = upload(np.ones(4, "f"))
    with device.context.current():
        with capture(stream := new_stream()) as graph:
            cuda_driver.zero_async(ones.ctypes.data, ones.nbytes, stream)
            yield
        graph.launch(stream)
    assert not np.asarray(ones).any()


@pytest.mark.parametrize("run", [on_another_thread, lambda drop: drop()], ids=["other", "same"])
def test_a_state_that_is_collected_on_any_thread_spoils_no_capture(run, device, freed):
    (program, _), states = bound(MANIFEST), [stepped_state()]
    grads, kept = uploads(random_grads(program, 1)), stepped_state()
    with capturing_elsewhere(device):
        freed.clear()
        # Unfinished work keeps the leases' finalizers from having nothing to do.
        states[0].step(grads)
        run(lambda: (states.clear(), gc.collect()))
        on_another_thread(lambda: kept.step(grads))
        assert not freed
    assert {*freed} == {"free", "free_pinned"}


def test_a_step_frees_nothing_and_the_next_allocation_does(device, freed):
    (program, _), state, dropped = bound(MANIFEST), stepped_state(), stepped_state()
    grads = uploads(random_grads(program, 1))
    freed.clear()
    del dropped
    gc.collect()
    state.step(grads)
    assert not freed
    device.allocate([], [])
    assert {*freed} == {"free", "free_pinned"}


class Memory:
    """Stands for another library's array."""


def test_a_lease_that_ends_after_our_work_needs_no_later_call(device):
    with device.context.queue(0):
        pass
    with device.context.current():
        cuda_driver.synchronize_context()
    alive = weakref.ref(memory := Memory())
    device.context.let_go(memory, None)
    del memory
    assert alive() is None


@emulated
def test_a_lease_outlasts_the_work_of_two_threads_that_overlap(device):
    context, array = device.context, upload(np.ones(4, "f"))
    with context.current():
        first, second = new_stream(), new_stream()

    def zero():
        with context.queue(second):
            cuda_driver.zero_async(array.ctypes.data, array.nbytes, second)

    with context.queue(first):
        on_another_thread(zero)
    alive, waits = weakref.ref(memory := Memory()), counter("waits")
    context.let_go(memory, None)
    del memory
    assert alive() is not None and counter("waits") == waits
    context.collect(wait=True)
    assert alive() is None


def test_threads_step_their_states_on_streams_of_their_own(device, monkeypatch):
    own, (program, expected) = threading.local(), bound(MANIFEST)
    monkeypatch.setattr(cuda_frameworks, "current_stream", lambda *_: getattr(own, "stream", 0))
    states = [bound(MANIFEST)[1].to("cuda") for _ in range(3)]
    batches = [uploads(random_grads(program, seed)) for seed in range(6)]

    def train(state):
        with device.context.current():
            own.stream = new_stream()
        for grads in batches:
            state.step({name: Foreign(x) for name, x in grads.items()})

    with ThreadPoolExecutor(len(states)) as pool:
        list(pool.map(train, states))
    for seed in range(len(batches)):
        expected.step(random_grads(program, seed))
    for state in states:
        assert_states_close(contents(state), contents(expected))


def test_work_on_one_stream_needs_one_event_and_never_asks_after_it(monkeypatch):
    context = Context(0)
    calls = note_calls(monkeypatch, "create_event", "is_event_reached", "stream_wait_event")
    for _ in range(100):
        with context.queue(0):
            pass
    assert calls == ["create_event"]

"""Nothing damaged is accepted, and nothing saved is lost."""

import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import optgraph
import optgraph.torch
from optgraph import OptgraphError
from optgraph.runtime.records import record as records
from tests.records.counting import ONES, assert_whole, counting
from tests.support import ROOT, assert_identical, bound, compiled, contents, run_python, train

SMALL = {"parameters": {"a": [3, 5], "b": [4]}, "optimizer": "adamw", "ema": {}}


@pytest.fixture
def saved(tmp_path):
    program, state = bound(SMALL)
    train(program, state, range(2))
    state.save(tmp_path / "record")
    return tmp_path / "record"


def refusal(path, manifest=SMALL):
    _, state = bound(manifest, "reference")
    before = contents(state)
    with pytest.raises(OptgraphError) as caught:
        state.load(path)
    assert_identical(contents(state), before)
    return str(caught.value)


def test_a_flipped_bit_anywhere_is_refused(saved):
    data, rng = saved.read_bytes(), random.Random(0)
    _, state = bound(SMALL)
    before = contents(state)
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.randrange(8)
        saved.write_bytes(damaged)
        with pytest.raises(OptgraphError):
            state.load(saved)
    assert_identical(contents(state), before)


def test_a_cut_or_padded_file_is_refused(saved):
    data = saved.read_bytes()
    for length in [0, 7, 8, 9, len(data) - 1, *random.Random(0).sample(range(len(data)), 40)]:
        saved.write_bytes(data[:length])
        assert "truncated" in refusal(saved)
    saved.write_bytes(data + b"\0")
    assert "damaged" in refusal(saved)


def test_a_newer_format_says_so(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(records, "FORMAT", 3)
        bound(SMALL)[1].save(saved)
    assert "format 3" in refusal(saved)


def test_another_models_record_lists_every_mismatch(saved):
    parameters = {"a": [5, 3], "b": {"shape": [4], "dtype": "float64"}, "c": [1]}
    message = refusal(saved, SMALL | {"parameters": parameters})
    for part in ("'m/a' is float32 [3, 5]", "'v/b' is float32 [4]", "lacks 'param/c'"):
        assert part in message
    assert "optimizer was adamw" in refusal(saved, SMALL | {"optimizer": "sgd"})


def test_other_files_are_named_for_what_they_are(tmp_path):
    save_file({"a": np.zeros(1)}, tmp_path / "model")
    optgraph.RunningState(np.zeros(1)).save(tmp_path / "running")
    (tmp_path / "text").write_text(json.dumps(SMALL))
    assert "not an optgraph record" in refusal(tmp_path / "model")
    assert "RunningState" in refusal(tmp_path / "running")
    assert "not a safetensors file" in refusal(tmp_path / "text")
    assert "No such file" in refusal(tmp_path / "absent")
    assert "not a file" in refusal(tmp_path)


def test_a_killed_save_leaves_a_whole_record_and_no_scraps(tmp_path):
    """One parent forks each victim, which saves an import for every kill."""
    code = """
import os, random, signal, sys, time
from tests.records.counting import ONES, assert_whole, counting
state, check, rng = counting("reference"), counting("reference"), random.Random(0)
state.save(path := sys.argv[1])
for _ in range(40):
    if (child := os.fork()) == 0:
        state.load(path)
        state.step(ONES)
        while True:
            state.save(path)
    time.sleep(rng.uniform(0.01, 0.08))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    before = check.step_count
    check.load(path)
    assert_whole(check)
    assert check.step_count >= before
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "record"], cwd=ROOT, check=True)
    # Only a kill between naming the finished file and renaming it leaves one, and that is whole.
    for path in tmp_path.iterdir():
        (state := counting("reference")).load(path)
        assert_whole(state)


@pytest.mark.parametrize("room", [0, 100, 1 << 20, 5 << 20])
def test_running_out_of_room_leaves_the_previous_record(room, tmp_path):
    """The kernel refuses the writes, by a limit on the size of files."""
    import resource  # Windows lacks it, and runs this file's other tests.

    (state := counting()).save(tmp_path / "record")
    before = (tmp_path / "record").read_bytes()
    state.step(ONES)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OptgraphError, match="cannot write: File too large"):
            state.save(tmp_path / "record")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_full_disk_leaves_the_previous_record(tmp_path):
    code = """
import os, pytest
from optgraph import OptgraphError
from tests.records.counting import ONES, assert_whole, counting
(state := counting("reference")).save(path := os.environ["DISK"] + "/record")
state.step(ONES)
with pytest.raises(OptgraphError, match="No space left"):
    state.save(path)
state.load(path)
assert_whole(state)
assert state.step_count == 0 and os.listdir(os.environ["DISK"]) == ["record"]
"""
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=9m none "$DISK" && "$@"', "-"]
    options = {"env": os.environ | {"DISK": str(tmp_path)}, "cwd": ROOT}
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], **options).returncode:
        pytest.skip("a small disk needs user namespaces, which this system forbids")
    subprocess.run([*mounted, sys.executable, "-c", code], check=True, **options)


def test_a_disk_that_is_found_full_on_syncing(saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, (_, state) = saved.read_bytes(), bound(SMALL)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OptgraphError, match="No space left"):
        state.save(saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


def test_an_error_that_only_an_early_sync_reports_fails_the_save(saved, monkeypatch):
    def once(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    before, (_, state), fsync = saved.read_bytes(), bound(SMALL), os.fsync
    monkeypatch.setattr(records, "_SYNC_BYTES", 0)
    monkeypatch.setattr(os, "fsync", once)
    with pytest.raises(OptgraphError, match="Input/output error"):
        state.save(saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


def test_steps_saves_and_swaps_from_several_threads(tmp_path):
    state, check, failures = counting(), counting(), []

    def step():
        while state.step_count < 40:
            try:
                state.step(ONES)
            except OptgraphError as error:
                assert "applied()" in str(error)

    def swap():
        with state.ema.applied():
            state.save(tmp_path / "inside")
        time.sleep(0.005)

    def save():
        state.save(tmp_path / "outside")
        for path in list(tmp_path.glob("*side")):
            check.load(path)
            assert_whole(check)

    def repeat(action):
        try:
            while not failures and state.step_count < 40:
                action()
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=repeat, args=[job]) for job in (step, step, swap, save)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert_whole(state)


def test_a_signal_at_any_moment_tears_nothing():
    """In a process of its own, since only a main thread is interrupted."""
    code = """
import contextlib, random, signal
from tests.records.counting import ONES, assert_whole, counting
state, rng = counting(), random.Random(0)
state.accumulate(ONES)  # which builds kernels
state.step(ONES)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(150):
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 4e-3))
        while True:
            state.accumulate(ONES)
            state.step(ONES)
    assert_whole(state)
assert state.step_count > 1
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=200)


@pytest.mark.parametrize("with_stats", [False, True])
def test_an_interrupt_between_any_two_instructions_finds_a_step_done_or_not_begun(with_stats):
    manifest = {"parameters": {"w": [4]}, "optimizer": {"kind": "sgd", "lr": 1}}
    w = torch.zeros(4)
    state = compiled(manifest | {"running_state": {"r": {"shape": [1], "momentum": 1}}})
    state = state.bind({"w": w})
    state.step({"w": torch.ones(4)}, loss=1)
    outcomes = set()
    for moment in itertools.count():
        count, version, left = state.step_count, w._version, iter(range(moment))

        def trace(frame, event, argument, left=left):
            frame.f_trace_opcodes = True
            # Python runs no handler between a lock's block and its release.
            is_safe = event == "opcode" and frame.f_code.co_qualname != "BoundState.step"
            if is_safe and next(left, None) is None:
                raise KeyboardInterrupt
            return trace

        stats = {"r": np.full(1, count + 1, "f")} if with_stats else None
        try:
            sys.settrace(trace)
            state.step({"w": torch.ones(4)}, loss=count + 1, stats=stats)
            break
        except KeyboardInterrupt:
            outcomes.add(is_done := state.step_count > count)
        finally:
            sys.settrace(None)
        assert (w == -state.step_count).all() and state.loss == state.step_count
        assert w._version > version or not is_done
        before = contents(state)["running/r"]
        state.step({"w": torch.ones(4)}, loss=state.step_count + 1)
        assert contents(state)["running/r"] == before
    assert outcomes == {False, True}


def test_a_plain_step_leaves_signal_handlers_alone(monkeypatch):
    state, w = counting(), torch.ones(3, requires_grad=True)
    w.grad, optimizer, average = torch.ones(3), optgraph.torch.SGD([w], lr=1), optgraph.EMA()
    optimizer.step()
    average.update(ONES)
    monkeypatch.setattr("optgraph.base.signals.uninterrupted.__enter__", None)
    optimizer.step()
    average.update(ONES)
    assert state.step(ONES).applied and (w == -1).all()


def test_a_record_is_whole_though_a_bound_array_is_being_written(tmp_path):
    state, check, done = counting("reference"), counting("reference"), threading.Event()

    def forward_passes():
        while not done.is_set():
            state.params["a"][...] += 1

    (thread := threading.Thread(target=forward_passes)).start()
    try:
        for _ in range(20):
            state.save(tmp_path / "record")
            check.load(tmp_path / "record")
    finally:
        done.set()
        thread.join()
    assert check.params["a"].any()


def test_a_large_record_saves_and_loads_while_python_exits(tmp_path):
    code = f"""
        import atexit, numpy as np, optgraph
        weights = {{"w": np.ones({records.PIECE_BYTES}, "f")}}
        manifest = {{"parameters": {{"w": [weights["w"].size]}}, "optimizer": "sgd"}}
        state = optgraph.compile(manifest).bind(weights)

        @atexit.register
        def round_trip():
            state.save("record")
            weights["w"][:] = 0
            state.load("record")
            print("restored", weights["w"].all())
    """
    assert "restored True" in run_python(code, cwd=tmp_path)

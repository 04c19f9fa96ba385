"""Using optgraph leaves its host process as it was."""

import signal
import sys
import threading

import pytest
import torch

from optgraph.base.signals import uninterrupted
from tests.support import assert_identical, bound, contents, random_grads, run_python

MANIFEST = {"parameters": {"w": [1 << 20]}, "optimizer": {"kind": "adamw"}, "clip": {"norm": 1}}


def test_a_fresh_process_with_no_compiler_keeps_its_settings_and_can_fork(tmp_path):
    code = f"""
        import ctypes, os, signal, sys, threading, time
        import numpy as np

        def settings():
            fpu = ctypes.create_string_buffer(64)
            ctypes.CDLL(None).fegetmode(fpu)
            # Without the exception flags, which any arithmetic sets.
            mode = fpu.raw[:2], int.from_bytes(fpu.raw[4:8], "little") >> 6
            return (os.sched_getaffinity(0), sys.excepthook, dict(os.environ), mode,
                    signal.getsignal(signal.SIGINT))

        def threads():
            return set(os.listdir("/proc/self/task"))

        before = settings()
        import optgraph
        w, g = np.zeros(1 << 20, "f"), np.ones(1 << 20, "f")
        state = optgraph.compile({MANIFEST}).bind({{"w": w}})
        old = threads()
        state.step({{"w": g}})
        workers = threads() - old
        assert settings() == before
        assert len(workers) == min(optgraph.base.cores.available_cores(), 32) - 1
        for allowed in (os.sched_getaffinity(int(worker)) for worker in workers):
            assert allowed < before[0] and len(allowed) == len(before[0]) - 1
        assert all(os.sched_getaffinity(int(thread)) == before[0] for thread in old)

        # Fork while another thread keeps stepping: the child must get whole state.
        def keep_stepping():
            while running:
                state.step({{"w": g}})
        running = True
        (thread := threading.Thread(target=keep_stepping)).start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                count = state.step_count
                state.step({{"w": g}})
                os._exit(0 if state.step_count == count + 1 and (w == w[0]).all() else 1)
            assert os.waitpid(child, 0)[1] == 0
        running = False
        thread.join()
    """
    environment = {"PATH": str(tmp_path), "OPTGRAPH_CACHE_DIR": str(tmp_path / "cache")}
    run_python(code, env=environment)


def test_a_step_releases_the_gil():
    program, state = bound({**MANIFEST, "parameters": {"w": [1 << 23]}}, threads=1)
    grads, go, seen = random_grads(program, 0), threading.Event(), []
    thread = threading.Thread(target=lambda: (go.wait(), seen.append(True)))
    interval = sys.getswitchinterval()
    # The other thread can now run only if this one lets go of its own accord.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        go.set()
        for _ in range(50):
            state.step(grads)
            if seen:
                break
        assert seen
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_workers_follow_the_callers_fpu_mode():
    results = []
    for threads in (2, 1):
        manifest = {**MANIFEST, "optimizer": {"kind": "sgd", "lr": 1}}
        program, state = bound(manifest, threads=threads)
        state.step()
        state.params["w"][:] = 0
        grads = random_grads(program, 0, scale=1e-38)
        torch.set_flush_denormal(True)
        try:
            state.step(grads)
        finally:
            torch.set_flush_denormal(False)
        results.append(contents(state))
    assert_identical(*results)


def test_states_step_from_many_threads_at_once():
    program, expected = bound(MANIFEST)
    grads, states = random_grads(program, 0), [bound(MANIFEST)[1] for _ in range(2)]

    def run(state, steps):
        for _ in range(steps):
            state.step(grads)

    threads = [threading.Thread(target=run, args=(state, 15)) for state in states * 2]
    for thread in threads:
        thread.start()
    run(expected, 30)
    for thread in threads:
        thread.join()
    for state in states:
        assert_identical(contents(state), contents(expected))


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_waits_for_the_block():
    finished = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        finished.append(sum(range(10**5)))
    assert finished


def test_native_signal_handlers_stay():
    code = f"""
        import ctypes, faulthandler, signal
        def handlers():
            for number in (signal.SIGINT, signal.SIGSEGV):
                ctypes.CDLL(None).sigaction(number, None, action := (ctypes.c_uint64 * 32)())
                yield action[0]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.enable()
        faulthandler.register(signal.SIGINT, chain=True)
        before = list(handlers())
        from tests.support import bound
        bound({MANIFEST})[1].step()
        assert list(handlers()) == before
    """
    run_python(code)


@pytest.mark.parametrize("backend", ["tvm", "onnxruntime"])
def test_a_fork_amid_busy_states_goes_through_and_its_child_exits(backend):
    code = f"""
        import os, signal, sys, threading
        from tests.support import bound, random_grads
        def keep_stepping(program, state):
            grads = random_grads(program, 0)
            while running:
                state.step(grads)
        running = True
        runs = [bound({MANIFEST}, {backend!r}, threads=2) for _ in range(3)]
        threads = [threading.Thread(target=keep_stepping, args=run) for run in runs]
        for thread in threads:
            thread.start()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            sys.exit(0 if runs[0][1].step().applied else 1)
        running = False
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(code, timeout=120)

"""The step on torch's own threads."""

from tests.warm import run_with_torch

START = """
        import os, signal, sys, threading
        import torch, optgraph.torch

        def threads():
            return set(os.listdir("/proc/self/task"))

        def made():
            weight = torch.linspace(-1, 1, 1 << 21).requires_grad_()
            weight.grad = weight.detach().cos()
            return weight, optgraph.torch.AdamW([weight], max_grad_norm=1.0, ema_decay=0.9)
"""


def test_it_starts_no_threads_and_their_number_changes_no_result():
    code = """
        results = []
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            weight, optimizer = made()
            before = threads()
            optimizer.step()
            assert threads() == before
            results.append(weight.detach())
        assert not torch.equal(results[0], made()[0])
        assert all(torch.equal(results[0], other) for other in results)
    """
    run_with_torch(START + code)


def test_it_works_from_another_thread_and_in_a_forked_child():
    code = """
        torch.set_num_threads(2)
        weight, optimizer = made()
        optimizer.step()
        (other := threading.Thread(target=optimizer.step)).start()
        other.join()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            optimizer.step()
            os._exit(int(optimizer.state[weight]["step"]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    """
    run_with_torch(START + code)


def test_a_forked_child_keeps_to_torchs_number_of_threads():
    code = """
        weight, optimizer = made()
        if (child := os.fork()) == 0:
            torch.set_num_threads(1)
            before = threads()
            optimizer.step()
            os._exit(len(threads() - before))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_with_torch(START + code)


def test_the_threads_take_the_callers_floating_point_mode_and_get_their_own_back():
    code = """
        torch.set_num_threads(2)
        tiny = torch.full([1 << 22], 1e-40)
        weight = torch.zeros_like(tiny, requires_grad=True)
        weight.grad = tiny
        optimizer = optgraph.torch.SGD([weight], lr=1.0)
        assert torch.set_flush_denormal(True)  # in this thread alone
        optimizer.step()
        torch.set_flush_denormal(False)
        assert not weight.detach().view(torch.int32).bitwise_and(0x7FFFFFFF).any()
        assert (tiny * 2).view(torch.int32).all()
    """
    run_with_torch(START + code)


def test_a_launchers_single_thread_does_not_hold_the_step_back():
    code = """
        os.sched_getaffinity = lambda process: set(range(6))
        sys.modules["optgraph.base.cores"].cpu_quota = lambda: None
        os.environ |= {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}
        torch.set_num_threads(1)
        weight, optimizer = made()
        before = threads()
        optimizer.step()
        assert len(threads() - before) == 2
    """
    run_with_torch(START + code)

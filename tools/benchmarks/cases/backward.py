"""Times a whole iteration that steps during backward, beside those with an ordinary step."""

import ctypes

import torch

import optgraph.torch
from tools.benchmarks.cells import compared
from tools.benchmarks.in_torch import DECAY, RATE
from tools.benchmarks.models import language_model, stack

# glibc's M_MMAP_MAX and M_TRIM_THRESHOLD, and the values with which it keeps freed memory.
KEEP_FREED_MEMORY = (-4, 0), (-1, -1)


def in_backward(params):
    return optgraph.torch.AdamW(params, RATE, ema_decay=DECAY, in_backward=True).step


def ordinary(params):
    return optgraph.torch.AdamW(params, RATE, ema_decay=DECAY).step


def fused(params):
    optimizer = torch.optim.AdamW(params, RATE, fused=True)
    averages = [param.detach().clone() for param in params]

    @torch.no_grad()
    def step():
        optimizer.step()
        torch._foreach_lerp_(averages, params, 1 - DECAY)

    return step


def iteration_of(model, loss, make_step):
    step = make_step(list(model.parameters()))

    def iterate():
        loss().backward()
        step()
        model.zero_grad()

    return iterate


def compare(run, workload, build):
    makers = {"ours": in_backward, "our ordinary step": ordinary, "torch fused": fused}
    loops = {
        name: iteration_of(*build(torch.float32, run.is_tiny), make_step)
        for name, make_step in makers.items()
    }
    found = run.medians(loops, 10)
    ours = found.pop("ours")
    for peer, theirs in found.items():
        yield "backward", workload, peer, *compared(ours, theirs)


def measure(run):
    if not run.is_tiny:
        # Otherwise much of the time would go to page faults in the memory for new gradients.
        for setting, value in KEEP_FREED_MEMORY:
            ctypes.CDLL(None).mallopt(setting, value)
    for workload, build in run.each({"distilgpt2": language_model, "stack": stack}.items()):
        yield from compare(run, workload, build)

"""Measures the peak memory of training under each optimizer, and the time of an iteration."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import optgraph.torch
from tools.benchmarks.cells import ms
from tools.benchmarks.in_torch import PACKED, RATE
from tools.benchmarks.models import MODEL_PARAMETERS, STACK_PARAMETERS, language_model, stack
from tools.benchmarks.peaks import train_in_turns

EIGHT_BIT = {"moments": "8bit"}


class Mode(NamedTuple):
    # A function from the parameters to an optimizer, or to None if hooks take the whole step.
    make: Callable
    dtype: torch.dtype = torch.float32


def ours(kind="AdamW", dtype=torch.float32, **options):
    return Mode(functools.partial(our_optimizer, kind, options), dtype)


def our_optimizer(kind, options, params):
    return getattr(optgraph.torch, kind)(params, RATE, **options)


def adafactor_in_backward(params):
    """torch's Adafactor in backward, with an optimizer and a hook for each tensor."""

    def step(optimizer, param):
        optimizer.step()
        optimizer.zero_grad()

    for param in params:
        hook = functools.partial(step, torch.optim.Adafactor([param], RATE))
        param.register_post_accumulate_grad_hook(hook)


def bitsandbytes_adamw(params):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(params, RATE)


FUSED = "torch's fused AdamW"
LEANEST = {
    "8-bit AdamW in backward": ours(precision=EIGHT_BIT, in_backward=True),
    "8-bit AdamW in backward, bfloat16, `split8`": ours(
        dtype=torch.bfloat16, precision=PACKED, in_backward=True
    ),
    "8-bit AdamW in backward, bfloat16, `master: false`": ours(
        dtype=torch.bfloat16, precision=EIGHT_BIT | {"master": False}, in_backward=True
    ),
}
MODES = {
    FUSED: Mode(functools.partial(torch.optim.AdamW, lr=RATE, fused=True)),
    "torch's Adafactor in backward": Mode(adafactor_in_backward),
    "bitsandbytes' 8-bit AdamW": Mode(bitsandbytes_adamw),
    "AdamW": ours(),
    "AdamW in backward": ours(in_backward=True),
    "8-bit AdamW": ours(precision=EIGHT_BIT),
    **LEANEST,
    "Adafactor in backward": ours("Adafactor", in_backward=True),
}


def train(build, mode, is_tiny, goes_on):
    model, loss = build(mode.dtype, is_tiny)
    optimizer = mode.make(list(model.parameters()))
    while True:
        model.zero_grad()
        loss().backward()
        if optimizer:
            optimizer.step()
        if not goes_on():
            return


def usages_of(run, build, names, seconds):
    loops = {name: functools.partial(train, build, MODES[name]) for name in names}
    return train_in_turns(run, loops, seconds)


def measure(run):
    names = run.size(MODES, ["torch's Adafactor in backward", "AdamW in backward"])
    for name, usage in usages_of(run, language_model, names, 20).items():
        yield "memory", name, f"{usage.peak_bytes / MODEL_PARAMETERS:.1f}", ms(usage.iteration_ms)

    for name, usage in usages_of(run, stack, run.each([FUSED, *LEANEST]), 0).items():
        yield "stack", name, f"{usage.peak_bytes / STACK_PARAMETERS:.1f}"

"""Times the step on one flat partition, as ZeRO-Offload gives it, beside DeepSpeed's own."""

import functools
import os

import torch

import optgraph.torch
from tools.benchmarks.cells import compared
from tools.benchmarks.in_torch import step_of

GPT2_ELEMENTS = 124_439_808
PEER = "DeepSpeedCPUAdam"
PRECISIONS = {
    "AdamW": {},
    "AdamW, bfloat16 moments": {"moments": "bfloat16"},
    "AdamW, 8-bit moments": {"moments": "8bit"},
}


def deepspeed_adam(params, lr):
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(params, lr, weight_decay=0.01)


def measure(run):
    # DeepSpeed builds its optimizer from C++ on first use, which takes a minute.
    makers = {PEER: run.size(deepspeed_adam, torch.optim.AdamW)}
    for step, precision in run.each(PRECISIONS.items()):
        makers[step] = functools.partial(optgraph.torch.AdamW, precision=precision)
    shapes = [(run.size(GPT2_ELEMENTS, 1000),)]
    found = run.medians({name: step_of(make, shapes) for name, make in makers.items()}, 4)
    peer = found.pop(PEER)
    for step, ours in found.items():
        yield "offload", step, PEER, *compared(ours, peer)

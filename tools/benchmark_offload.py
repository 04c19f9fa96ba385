"""Time the step on one flat partition, as ZeRO-Offload gives it, beside DeepSpeed's own.

Usage: python tools/benchmark_offload.py [--seconds S]
"""

import argparse
import functools
import os

import torch
from figure_rows import compared, print_row

import optgraph.torch
from optgraph.bench.measure import interleave

os.environ["DS_ACCELERATOR"] = "cpu"
ELEMENTS = 124_439_808  # GPT-2's


def stepper(make):
    """The step of the optimizer that `make` gives, on one flat partition."""
    partition = torch.nn.Parameter(0.02 * torch.randn(ELEMENTS))
    partition.grad = 0.01 * torch.randn(ELEMENTS)
    return make([partition], lr=1e-5, weight_decay=0.01).step


def main():
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    ours = optgraph.torch.AdamW
    makers = {
        "DeepSpeedCPUAdam": DeepSpeedCPUAdam,
        "AdamW": ours,
        "AdamW, bfloat16 moments": functools.partial(ours, precision={"moments": "bfloat16"}),
        "AdamW, 8-bit moments": functools.partial(ours, precision={"moments": "8bit"}),
    }
    timings = interleave({k: stepper(x) for k, x in makers.items()}, parser.parse_args().seconds)
    peer = timings.pop("DeepSpeedCPUAdam").median_ms
    for step, timing in timings.items():
        print_row("offload", step, "DeepSpeedCPUAdam", *compared(timing.median_ms, peer))


if __name__ == "__main__":
    main()

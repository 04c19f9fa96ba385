"""Time `state.step` on the four workloads, beside its floor and torch's fused float32 step.

Usage: python tools/benchmark.py [--seconds S] [WORKLOAD ...]
"""

import argparse
from pathlib import Path

import yaml
from figure_rows import above, compared, print_row

import optgraph
from optgraph.base.cores import available_cores
from optgraph.bench.measure import FLOOR, OURS, benchmark

WORKLOADS = Path(__file__).parent / "workloads"
ALONE = {"clip": None, "ema": None}
BFLOAT16 = {"precision": {"moments": "bfloat16", "ema": "bfloat16"}}
STEPS = {
    "Full": {},
    "Full, bfloat16 state": BFLOAT16,
    "AdamW": ALONE,
    "AdamW, bfloat16 state": ALONE | BFLOAT16,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["lora", "minilm", "resnet50", "gpt2"])
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()

    for step, changes in STEPS.items():
        for name in arguments.workloads:
            manifest = yaml.safe_load((WORKLOADS / f"{name}.yaml").read_bytes())
            program = optgraph.compile(manifest | changes)
            timings = benchmark(program, ["torch-fused"], available_cores(), arguments.seconds)
            ours, floor, peer = (timings[key].median_ms for key in (OURS, FLOOR, "torch-fused"))
            print_row("step", name, step, *compared(ours, peer), above(ours, floor))


if __name__ == "__main__":
    main()

"""Time a new process to the end of its first step in PyTorch, and read its peak memory.

Usage: python tools/benchmark_startup.py [--rounds N]
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
from pathlib import Path

from figure_rows import compared, print_row

import optgraph

FIRST_STEP = """
import re, time
start = time.perf_counter()
import torch, {module}
model = torch.nn.Linear(3, 4)
model(torch.ones(3)).sum().backward()
{module}.AdamW(model.parameters()).step()
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print([1000 * (time.perf_counter() - start), peak / 1024])
"""


def first_step(module):
    """The milliseconds and the peak MiB of a new process that steps with this module's AdamW."""
    command = [sys.executable, "-c", FIRST_STEP.format(module=module)]
    return json.loads(subprocess.check_output(command))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    compileall.compile_dir(Path(optgraph.__file__).parent, quiet=1)  # as pip does
    first_step("optgraph.torch")  # fills the cache
    runs = [first_step("optgraph.torch") + first_step("torch.optim") for _ in range(rounds)]
    ours, our_peak, peer, peer_peak = map(statistics.median, zip(*runs, strict=True))
    print_row("startup", *compared(ours, peer), f"{our_peak - peer_peak:.0f}")


if __name__ == "__main__":
    main()

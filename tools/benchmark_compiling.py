"""Time compiling and `verify` from a cold cache, each in a new process.

Usage: python tools/benchmark_compiling.py [--against CHECKOUT]

With `--against`, it instead times making a PyTorch optimizer for many tensors and taking its first
step, here and in another checkout in turns, with a cold cache and with a warm one.
"""

import argparse
import compileall
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from figure_rows import print_row, times

ROOT = Path(__file__).resolve().parent.parent
ROUNDS = 3
DROP_IN = """
import sys, time, torch, optgraph.torch
count, types = int(sys.argv[1]), [torch.float32, torch.float32, torch.bfloat16]
params = [torch.zeros(8, 1 + n % 50, dtype=types[n % 3], requires_grad=True) for n in range(count)]
torch.optim.SGD(params[:1])  # the first optimizer imports much of torch
start = time.perf_counter()
optgraph.torch.AdamW(params, max_grad_norm=1.0, ema_decay=0.999)
print("seconds", time.perf_counter() - start)
"""
FIRST_STEP = """
import sys, time, torch, optgraph.torch
kind, count, types = sys.argv[1], int(sys.argv[2]), [torch.float32, torch.float32, torch.bfloat16]
params = [torch.zeros(8, 1 + n % 50, dtype=types[n % 3], requires_grad=True) for n in range(count)]
for p in params:
    p.grad = torch.ones_like(p)
torch.optim.SGD(params[:1])  # the first optimizer imports much of torch
options = {"max_grad_norm": 1.0, "ema_decay": 0.999} if kind == "AdamW" else {}
start = time.perf_counter()
optimizer = getattr(optgraph.torch, kind)(params, **options)
optimizer.step()
first, later = time.perf_counter() - start, []
for _ in range(15):
    start = time.perf_counter()
    optimizer.step()
    later.append(time.perf_counter() - start)
print(first, min(later))
"""
FIRST_STEP_CASES = (("AdamW", 10), ("AdamW", 10_000), ("Muon", 15_000))


def many_tensors(count):
    """The text of a manifest with this many tensors, of mixed shapes and dtypes."""
    rng = random.Random(0)
    lines = ["parameters:"]
    for number in range(count):
        shape = [rng.randint(1, 999) for _ in range(rng.randint(0, 3))]
        dtype = rng.choice(["float32", "float32", "bfloat16"])
        lines.append(f"  layer.{number}.weight: {{shape: {shape}, dtype: {dtype}}}")
    lines += ["optimizer: {kind: adamw}", "groups: [{ndim: [0, 1], weight_decay: 0}]"]
    return "\n".join([*lines, "clip: {norm: 1}", "ema: {decay: 0.999}"])


def run(folder, arguments):
    """Run Python with an empty cache, and return its seconds and its peak megabytes.

    A script that prints "seconds N" is taken at its word. The peak is that of the largest process.
    """
    with tempfile.TemporaryDirectory() as cache:
        paths = {"OPTGRAPH_CACHE_DIR": cache, "PYTHONPATH": f"{ROOT}:{ROOT}/passes"}
        start, options = time.perf_counter(), {"cwd": folder, "env": os.environ | paths}
        with subprocess.Popen(
            [sys.executable, *arguments], stdout=subprocess.PIPE, **options
        ) as child:
            words = child.stdout.read().split()
            _, status, usage = os.wait4(child.pid, 0)
        assert not status, arguments
        seconds = float(words[1]) if words[0] == b"seconds" else time.perf_counter() - start
        return seconds, usage.ru_maxrss / 1000


def in_turns(*calls):
    """Alternate between the calls of `run`, and return the median results of each."""
    runs = [[run(*call) for call in calls] for _ in range(ROUNDS)]
    return [list(map(statistics.median, zip(*x, strict=True))) for x in zip(*runs, strict=True)]


def first_steps(checkout, kind, count):
    """The seconds to the end of a first step with a cold cache and a warm, and of a later step."""
    with tempfile.TemporaryDirectory() as cache:
        paths = {"OPTGRAPH_CACHE_DIR": cache, "PYTHONPATH": f"{checkout}:{checkout}/passes"}
        command = [sys.executable, "-c", FIRST_STEP, kind, str(count)]
        cold, warm = (
            subprocess.check_output(command, cwd=cache, env=os.environ | paths).split()
            for _ in range(2)
        )
    return float(cold[0]), float(warm[0]), min(float(cold[1]), float(warm[1]))


def compile_sources(checkout):
    """Give a checkout its bytecode, as pip does."""
    for source in (checkout / "optgraph", checkout / "passes"):
        if not compileall.compile_dir(source, quiet=2):
            sys.exit(f"cannot write the bytecode of {source}; give a writable copy")


def compare_first_steps(other):
    """Print the other checkout's median seconds, ours, and how many times as fast we are."""
    for kind, count in FIRST_STEP_CASES:
        runs = [[first_steps(x, kind, count) for x in (other, ROOT)] for _ in range(ROUNDS)]
        theirs, ours = (
            map(statistics.median, zip(*x, strict=True)) for x in zip(*runs, strict=True)
        )
        labels = "first step, cold cache", "first step, warm cache", "a later step"
        for label, before, now in zip(labels, theirs, ours, strict=True):
            case = f"`{kind}`, {count:,} tensors: {label}"
            print_row("first", case, f"{before:.3g}", f"{now:.3g}", times(before / now))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another checkout")
    other = parser.parse_args().against
    compile_sources(ROOT)
    if other:
        compile_sources(other)
        compare_first_steps(other.resolve())
        return
    with tempfile.TemporaryDirectory() as folder:
        gpt2 = ["-m", "optgraph", "compile", ROOT / "tools/workloads/gpt2.yaml", "--force", "-o"]
        ((seconds, _),) = in_turns((folder, [*gpt2, "gpt2"]))
        print_row("cold", "`optgraph compile`, gpt2", f"{seconds:.1f}")

        counts = "100", "10000"
        for count in counts:
            Path(folder, f"{count}.yaml").write_text(many_tensors(int(count)))
        commands = {
            "`optgraph compile`": lambda n: ["-m", "optgraph", "compile", f"{n}.yaml"],
            "Making `optgraph.torch.AdamW`": lambda n: ["-c", DROP_IN, n],
            "`optgraph verify`, one step": lambda n: ["-m", "optgraph", "verify", f"{n}.yaml"],
            "`optgraph verify`, an unchanged golden graph": lambda n: [
                *["-m", "optgraph", "verify", f"build/{n}/step.onnx", f"{n}.yaml"]
            ],
        }
        for label, command in commands.items():
            (few, _), (many, peak) = in_turns(*((folder, command(n)) for n in counts))
            print_row("many", label, f"{few:.1f}", f"{many:.1f}", times(many / few), f"{peak:.0f}")


if __name__ == "__main__":
    main()

"""Times compiling and `verify` for few tensors and for many, each from an empty cache."""

import random

from tools.benchmarks.cells import times

COMMAND = """
import time
start = time.perf_counter()
from optgraph.cli import main
assert not main({arguments}, standalone_mode=False)
result = time.perf_counter() - start
"""
MAKING_AN_OPTIMIZER = """
import time, torch, optgraph.torch
dtypes = [torch.float32, torch.float32, torch.bfloat16]
params = [torch.zeros(8, 1 + n % 50, dtype=dtypes[n % 3]).requires_grad_() for n in range({count})]
torch.optim.SGD(params[:1])  # The first optimizer imports much of torch.
start = time.perf_counter()
optgraph.torch.AdamW(params, max_grad_norm=1.0, ema_decay=0.999)
result = time.perf_counter() - start
"""


def many_tensors(count):
    """The text of a manifest with this many tensors, of mixed shapes and dtypes."""
    rng = random.Random(0)
    lines = ["parameters:"]
    for number in range(count):
        shape = [rng.randint(1, 999) for _ in range(rng.randint(0, 3))]
        dtype = ["float32", "float32", "bfloat16"][number % 3]
        lines.append(f"  layer.{number}.weight: {{shape: {shape}, dtype: {dtype}}}")
    lines += ["optimizer: {kind: adamw}", "groups: [{ndim: [0, 1], weight_decay: 0}]"]
    return "\n".join([*lines, "clip: {norm: 1}", "ema: {decay: 0.999}"])


def scripts(run, count):
    """What to time for this many tensors, by its label. The last needs the first's output."""
    manifest, compiled = run.scratch / f"{count}.yaml", run.scratch / str(count)
    manifest.write_text(many_tensors(count))

    def command(*arguments):
        return COMMAND.format(arguments=list(map(str, arguments)))

    return {
        "`optgraph compile`": command("compile", manifest, "-o", compiled),
        "Making `optgraph.torch.AdamW`": MAKING_AN_OPTIMIZER.format(count=count),
        "`optgraph verify`, an unchanged golden graph": command(
            "verify", compiled / "step.onnx", manifest
        ),
    }


def measure(run):
    with_few, with_many = (scripts(run, count) for count in run.size((100, 10_000), (1, 2)))
    for label in with_few:
        few, many = (run.script(each[label], is_cold=True) for each in (with_few, with_many))
        yield "compiling", label, f"{few:.1f}", f"{many:.1f}", times(many / few)

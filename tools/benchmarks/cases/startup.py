"""Times a new process to the end of its first step in PyTorch, and reads its peak memory."""

import compileall
import statistics

from tools.benchmarks.cells import compared
from tools.benchmarks.harness import ROOT

FIRST_STEP = """
import resource, time
start = time.perf_counter()
import torch, {module}
model = torch.nn.Linear(3, 4)
model(torch.ones(3)).sum().backward()
{module}.AdamW(model.parameters()).step()
mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
result = [1000 * (time.perf_counter() - start), mebibytes]
"""


def measure(run):
    if not run.is_tiny:
        compileall.compile_dir(ROOT / "optgraph", quiet=1)  # as pip does
    ours, theirs = (FIRST_STEP.format(module=x) for x in ("optgraph.torch", "torch.optim"))
    run.script(ours)  # which fills the cache
    rounds = [run.script(ours) + run.script(theirs) for _ in range(run.size(3, 1))]
    our_ms, our_peak, their_ms, their_peak = map(statistics.median, zip(*rounds, strict=True))
    yield "startup", *compared(our_ms, their_ms), f"{our_peak - their_peak:.0f}"

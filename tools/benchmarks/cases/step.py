"""Times `state.step` on the four workloads, beside its floor and torch's fused step."""

import optgraph
from optgraph.base.cores import available_cores
from optgraph.bench.measure import FLOOR, OURS, benchmark
from tools.benchmarks.cells import above, compared

STEPS = {"Full": {}, "AdamW": {"clip": None, "ema": None}}


def measure(run):
    for step, changes in run.each(STEPS.items()):
        for workload in run.each(["minilm", "resnet50", "gpt2", "lora"]):
            program = optgraph.compile(run.manifest(workload) | changes)
            timings = benchmark(program, ["torch-fused"], available_cores(), run.size(2, 0))
            ours, floor, peer = (timings[key].median_ms for key in (OURS, FLOOR, "torch-fused"))
            yield "step", workload, step, *compared(ours, peer), above(ours, floor)

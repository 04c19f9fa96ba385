"""Times what norms and each guard add to the full step."""

import functools

import optgraph
from optgraph.api.program import compiled_step
from optgraph.bench.measure import sample_data
from tools.benchmarks.cells import above, ms

# Each is past its warm-up from the second step on.
VARIANTS = {
    "full": {},
    "norms": {"norms": True},
    "zclip": {"clip": {"kind": "zclip", "warmup_steps": 1}},
    "adagc": {"clip": {"kind": "adagc", "warmup_steps": 1}},
    "skip_spikes": {"skip_spikes": True},
}


def measure(run):
    for workload in run.each(["minilm", "lora"]):
        steps = {}
        for name, changes in VARIANTS.items():
            program = optgraph.compile(run.manifest(workload) | changes)
            params, grads = sample_data(compiled_step(program).spec)
            steps[name] = functools.partial(program.bind(params).step, grads)
        full, *others = run.medians(steps, 3).values()
        yield "guards", workload, ms(full), *(above(other, full) for other in others)

"""Runs that move from system to system: `python -m tests.windows.relay FOLDER LEG`.

Leg 0 compiles each run, takes some steps and saves a record. Each later leg loads that compiled
folder and the record before its own, goes on, and saves. It must end with the bits of a run that
was compiled and stepped from the start on its own system.
"""

import sys
from pathlib import Path

import numpy as np

import optgraph
from optgraph.base import dtypes
from tests.support import PACKED, assert_identical, contents, spec_of

STEPS_OF_A_LEG = 400
COSINE = {"kind": "cosine", "warmup_steps": 7, "total_steps": 3 * STEPS_OF_A_LEG}
# In float64, the last bit of every power and sine reaches the weights.
WIDE = {"parameters": {"w": {"shape": [37], "dtype": "float64"}}, "schedule": COSINE}
RUNS = {
    "threads": {"parameters": {"w": [400, 401]}, "optimizer": "adamw", "clip": {"norm": 1}},
    "adamw": WIDE | {"optimizer": "adamw", "ema": {"schedule": "power", "sigma_rel": 0.1}},
    "nadam": WIDE | {"optimizer": "nadam"},
    "prodigy": WIDE | {"optimizer": "prodigy"},
    "packed": PACKED | {"schedule": COSINE},
    "muon": {"parameters": {"w": [24, 40]}, "optimizer": "muon"},
    "sparse": {
        "parameters": {"table": {"shape": [50, 9], "sparse": True}, "head": [5]},
        "optimizer": "adamw",
        "clip": {"norm": 1},
    },
}


def arrays(program, seed):
    """Fractions, since NumPy's normal numbers take a logarithm from the C library."""
    rng = np.random.default_rng(seed)
    return {
        p.name: (rng.integers(-999, 1000, p.shape) / 999).astype(dtypes.NUMPY[p.dtype])
        for p in spec_of(program).parameters
    }


def take_steps(program, state, last_leg):
    while state.step_count < (last_leg + 1) * STEPS_OF_A_LEG:
        grads = arrays(program, 1 + state.step_count)
        if "table" in grads:
            rows = np.random.default_rng(state.step_count).integers(50, size=20)
            grads["table"] = optgraph.Rows(rows, grads["table"][:20])
        assert state.step(grads).applied


def run_leg(folder, run, leg):
    program = optgraph.compile(RUNS[run])
    state = program.bind(arrays(program, 0))
    take_steps(program, state, leg)
    if leg == 0:
        program.save(folder / run)
    else:
        unbroken, program = contents(state), optgraph.load(folder / run)
        state = program.bind(arrays(program, 0))
        state.load(folder / f"{run}-{leg - 1}.safetensors")
        assert state.step_count == leg * STEPS_OF_A_LEG
        take_steps(program, state, leg)
        assert_identical(contents(state), unbroken)
    state.save(folder / f"{run}-{leg}.safetensors")


if __name__ == "__main__":
    for name in RUNS:
        run_leg(Path(sys.argv[1]), name, int(sys.argv[2]))
    print(f"{len(RUNS)} runs came back from Windows, and went on with the same bits.")

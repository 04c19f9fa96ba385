"""Checks each kind of kernel on a card against the float64 reference, as `optgraph verify` does."""

import optgraph
from optgraph.api.program import compiled_step
from optgraph.verify.graphs.interface import Interface
from optgraph.verify.running.backends import measure
from optgraph.verify.running.card import Card

DTYPES = ("float32", "float64", "float16", "bfloat16")
VECTORS = {f"{x}.{n}": {"shape": [n], "dtype": x} for x in DTYPES for n in (15, 9_001)}
# Matrices of one shape are multiplied as a batch.
MATRICES = {"wide": [70, 1030], "tall": [260, 36], "alike.{0..2}": [24, 40], "vector": [99]}
CHECKS = {
    "adamw": {
        "parameters": VECTORS,
        "optimizer": {"kind": "adamw", "lr": 0.1},
        "schedule": {"kind": "cosine", "warmup_steps": 1, "total_steps": 9},
        "clip": {"norm": 1},
        "ema": {"schedule": "warm"},
        "running_state": {"r": [33]},
    },
    "lean": {
        "parameters": VECTORS,
        "optimizer": {"kind": "sgd", "lr": 0.1, "momentum": 0.9},
        "clip": {"value": 0.5},
        "ema": {},
        "precision": {"moments": "bfloat16", "ema": "bfloat16", "master": False},
    },
    "packed": {
        "parameters": {"w": {"shape": [9_001], "dtype": "bfloat16"}},
        "optimizer": "adamw",
        "precision": {"moments": "8bit", "master": "split8"},
    },
    "muon": {"parameters": MATRICES, "optimizer": "muon"},
    "adafactor": {"parameters": MATRICES, "optimizer": "adafactor"},
}


def check(folder):
    """Prints the outcome, and returns whether it is within every tolerance."""
    program = optgraph.load(folder)
    step, interface = compiled_step(program), Interface(program.model, folder.name)
    card = Card()
    steps, errors = measure(step.spec, interface, card.runners("cuda", step, step.spec), seed=0)
    errors += card.narrow_product_errors(step, step.spec, interface, seed=0)
    failures = [str(error) for error in errors if not error.passed] if errors else ["nothing ran"]
    print(f"{folder.name}: {'; '.join(failures) or f'{steps} steps agree with the reference'}")
    return not failures

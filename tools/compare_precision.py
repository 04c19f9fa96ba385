"""Fine-tune MiniLM in float32 and with 16-bit state. Prints the table of the docs.

The task is to tell, from the first line of a docstring, which package of Python's standard library
it is from. A seed decides the head, the dropout, the order of the batches and the rounding.

Usage: python tools/compare_precision.py [--steps N] [--seeds N]
"""

import argparse
import ast
import random
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

import optgraph.torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "concurrent", "email", "http", "importlib", "json", "logging"]
PACKAGES += ["multiprocessing", "unittest", "urllib", "xml"]
BATCH, TOKENS, RATE, DECAY, HELD_OUT = 16, 20, 5e-5, 0.98, 400
# The model's dtype and the manifest's `precision`; None is torch's AdamW, which rounds to nearest.
RUNS = {
    "float32": (torch.float32, {}),
    "bfloat16 weights, moments and EMA, and no master": (
        torch.bfloat16,
        {"moments": "bfloat16", "ema": "bfloat16", "master": False},
    ),
    "torch's AdamW in bfloat16, which rounds to nearest": (torch.bfloat16, None),
}


def docstrings():
    found, library = {}, Path(sysconfig.get_path("stdlib"))
    for label, package in enumerate(PACKAGES):
        files = (
            path
            for path in (library / package).rglob("*.py")
            if "test" not in path.parent.parts[-2:]
        )
        for path in sorted(files):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                    found.setdefault(ast.get_docstring(node).partition("\n")[0], label)
    return random.Random(0).sample(list(found.items()), len(found))


def train(dtype, precision, seed, steps, data):
    """The mean loss of the last 50 batches, and the held-out loss of the weights and the EMA."""
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(PACKAGES))
    model = model.to(dtype).train()
    held_out, seen = list(range(HELD_OUT)), range(HELD_OUT, len(data["labels"]))

    def loss_on(rows):
        logits = model(data["input_ids"][rows], data["attention_mask"][rows]).logits
        return torch.nn.functional.cross_entropy(logits.float(), data["labels"][rows])

    if precision is None:
        optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    else:
        manifest = {"optimizer": {"kind": "adamw", "lr": RATE}, "clip": {"norm": 1}}
        manifest |= {"ema": {"decay": DECAY}, "precision": precision | {"seed": seed}}
        optimizer = optgraph.torch.Optimizer(model, manifest)
    order, losses = random.Random(seed), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_on(order.sample(seen, BATCH))).backward()
        if precision is None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    model.eval().requires_grad_(False)
    results = [sum(losses[-50:]) / len(losses[-50:]), loss_on(held_out).item()]
    if precision is not None:
        with optimizer.ema.applied():
            results.append(loss_on(held_out).item())
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    texts, labels = zip(*docstrings(), strict=True)
    tokenize = AutoTokenizer.from_pretrained(MODEL)
    data = tokenize(
        list(texts), padding=True, truncation=True, max_length=TOKENS, return_tensors="pt"
    )
    data = {**data, "labels": torch.tensor(labels)}

    print(f"{len(texts)} lines\n")
    print("| Run | Last 50 batches | Held out | Held out, EMA |\n|---|---|---|---|")
    for name, (dtype, precision) in RUNS.items():
        runs = [
            train(dtype, precision, seed, arguments.steps, data) for seed in range(arguments.seeds)
        ]
        cells = [", ".join(f"{x:.3f}" for x in column) for column in zip(*runs, strict=True)]
        print(f"| {name} | {' | '.join([*cells, ''][:3])} |", flush=True)


if __name__ == "__main__":
    main()

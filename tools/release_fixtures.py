"""Write what users store with a release, and how its runs went on, for tests/test_stored_files.py.

Each run takes three steps and is saved. It then takes three more, and their results are kept too.
Only the documented interface is used, so that the script runs with the release's own source:

    PYTHONPATH=RELEASE:RELEASE/passes python tools/release_fixtures.py tests/fixtures/NAME.zip
"""

import copy
import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

import optgraph
import optgraph.torch

STEPS_BEFORE, STEPS_AFTER = range(3), range(3, 6)

CLIP_AND_EMA = {"max_grad_norm": 1.0, "ema_decay": 0.9}
MANIFEST = {
    "optimizer": {"kind": "adamw", "lr": 0.01},
    "groups": [{"name": "vectors", "ndim": 1, "weight_decay": 0}],
    "schedule": {"kind": "cosine", "warmup_steps": 2, "total_steps": 10},
    "clip": {"norm": 1.0},
    "ema": {"decay": 0.9},
}
PACKED = {"moments": "8bit", "master": "split8", "seed": 7}
STOCHASTIC = {"moments": "bfloat16", "ema": "bfloat16", "master": False, "seed": 5}

# For each run: the class, the dtype of the model, and the arguments or the manifest.
TORCH_RUNS = {
    "adadelta": ("Adadelta", "float32", {}),
    "adafactor": ("Adafactor", "float32", {}),
    "adagrad": ("Adagrad", "float32", {"lr_decay": 0.1}),
    "adam": ("Adam", "float32", {"amsgrad": True}),
    "adamax": ("Adamax", "float32", {}),
    "adamw": ("AdamW", "float32", CLIP_AND_EMA),
    "ademamix": ("AdEMAMix", "float32", {}),
    "lamb": ("Lamb", "float32", {}),
    "lion": ("Lion", "float32", {}),
    "muon": ("Muon", "float32", {}),
    "nadam": ("NAdam", "float32", {}),
    "prodigy": ("Prodigy", "float32", {}),
    "radam": ("RAdam", "float32", {}),
    "rmsprop": ("RMSprop", "float32", {"momentum": 0.9, "centered": True}),
    "schedule-free": ("AdamWScheduleFree", "float32", {}),
    "schedule-free-ema": ("AdamWScheduleFree", "float32", {"ema_decay": 0.9}),
    "sgd": ("SGD", "float32", {"momentum": 0.9, **CLIP_AND_EMA}),
    "stable-adamw": ("StableAdamW", "float32", {"lr": 0.001}),
    "master": ("AdamW", "bfloat16", CLIP_AND_EMA),
    "split16": ("AdamW", "bfloat16", {"precision": {"master": "split16"}}),
    "stochastic": ("AdamW", "bfloat16", {"precision": STOCHASTIC, **CLIP_AND_EMA}),
    "8bit-split8": ("AdamW", "bfloat16", {"precision": PACKED, **CLIP_AND_EMA}),
    "manifest": ("Optimizer", "float32", MANIFEST),
    "manifest-8bit-split8": ("Optimizer", "bfloat16", MANIFEST | {"precision": PACKED}),
}
# For each run of a `TrainState`, the precision of its manifest.
RECORD_RUNS = {"8bit-split8": PACKED, "split16": {"master": "split16", "moments": "bfloat16"}}


def pattern(shape, seed):
    """Numbers between -1 and 1 that bfloat16 holds exactly, the same on any machine."""
    positions = np.arange(np.prod(shape), dtype=np.int64).reshape(shape)
    return (((positions + 3) * (2 * seed + 37) % 61 - 30) / 32).astype(np.float32)


def matrix_shape(run):
    """Only a tensor of 4,096 elements or more gets moments in 8 bits."""
    return (65, 64) if "8bit" in run else (4, 3)


def new_model(run):
    class_name, dtype, _ = TORCH_RUNS[run]
    rows, columns = matrix_shape(run)
    layers = [torch.nn.Linear(columns, rows, bias=False)]
    if class_name != "Muon":  # Muon takes only matrices.
        layers.append(torch.nn.BatchNorm1d(rows))
    model = torch.nn.Sequential(*layers).to(getattr(torch, dtype))
    for number, parameter in enumerate(model.parameters()):
        parameter.data.copy_(torch.from_numpy(pattern(parameter.shape, 100 + number)))
    return model


def new_optimizer(run, model):
    class_name, _, arguments = TORCH_RUNS[run]
    if class_name == "Optimizer":
        return optgraph.torch.Optimizer(model, arguments)
    optimizer = getattr(optgraph.torch, class_name)(model.named_parameters(), **arguments)
    if "ema_decay" in arguments:
        optimizer.ema.include_buffers(model)
    if class_name == "AdamWScheduleFree":
        optimizer.train()
    return optimizer


def step_model(model, optimizer, steps):
    for step in steps:
        for number, parameter in enumerate(model.parameters()):
            gradient = pattern(parameter.shape, 10 * number + step)
            # The last of several tensors misses a step, so that the counts of steps differ.
            is_absent = step == 1 and number == 2
            parameter.grad = None if is_absent else torch.from_numpy(gradient).to(parameter.dtype)
        for buffer in model.buffers():
            buffer += 1
        optimizer.step()
    optimizer.zero_grad()


def model_values(run, model, optimizer):
    """Copies of the weights and buffers, and of their averages if the run has any."""
    values = {"weights": copy.deepcopy(model.state_dict())}
    if TORCH_RUNS[run][2].keys() & {"ema", "ema_decay"}:
        with optimizer.ema.applied():
            values["averages"] = copy.deepcopy(model.state_dict())
    return values


def write_torch_run(run, folder):
    model = new_model(run)
    optimizer = new_optimizer(run, model)
    # A load must bring the rate, which a new optimizer would not have.
    for group in optimizer.param_groups:
        group["lr"] *= 0.5
    step_model(model, optimizer, STEPS_BEFORE)
    torch.save(optimizer.state_dict(), folder / "state_dict.pt")
    torch.save((model, optimizer), folder / "pickle.pt")
    saved = model_values(run, model, optimizer)
    step_model(model, optimizer, STEPS_AFTER)
    torch.save({"saved": saved, "later": model_values(run, model, optimizer)}, folder / "values.pt")


def record_shapes(run):
    return {"weight": matrix_shape(run), "bias": (5,)}


def record_manifest(run):
    shapes = record_shapes(run)
    parameters = {name: {"shape": list(shapes[name]), "dtype": "bfloat16"} for name in shapes}
    return MANIFEST | {"parameters": parameters, "precision": RECORD_RUNS[run]}


def arrays(run, seed):
    shapes = record_shapes(run)
    return {name: pattern(shapes[name], seed).astype(ml_dtypes.bfloat16) for name in shapes}


def write_record_run(run, folder):
    program = optgraph.compile(record_manifest(run), target="onnx")
    program.save(folder / "compiled")
    state = program.bind(arrays(run, 100))
    state.groups["vectors"].lr = 0.02
    for name, steps in (("saved", STEPS_BEFORE), ("later", STEPS_AFTER)):
        for step in steps:
            state.step(arrays(run, step))
        state.save(folder / f"{name}.safetensors")


def main(archive):
    kinds = (("torch", TORCH_RUNS, write_torch_run), ("records", RECORD_RUNS, write_record_run))
    with tempfile.TemporaryDirectory() as root:
        for kind, runs, write in kinds:
            for run in runs:
                folder = Path(root, kind, run)
                folder.mkdir(parents=True)
                write(run, folder)
        shutil.make_archive(archive.removesuffix(".zip"), "zip", root)


if __name__ == "__main__":
    main(sys.argv[1])

"""Times saving and loading beside plain writes and reads, and measures their extra memory."""

import functools
import os
import warnings
from dataclasses import replace

import numpy as np
import torch

import optgraph
import optgraph.torch
from tools.benchmarks.cells import compared
from tools.benchmarks.in_torch import PACKED, weights_of
from tools.benchmarks.peaks import peak_of


def stepped_state(manifest, dtype="float32"):
    """The state of a manifest after one step, with weights of this dtype."""
    shapes = manifest["parameters"]
    weights = dict(zip(shapes, weights_of(shapes.values(), getattr(torch, dtype)), strict=True))
    parameters = {name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}
    program = optgraph.compile(manifest | {"parameters": parameters})
    state = program.bind({name: weight.detach() for name, weight in weights.items()})
    state.step({name: weight.grad for name, weight in weights.items()})
    return state


def time_records(run):
    state, record, plain = stepped_state(run.manifest("minilm")), *paths(run, "record", "plain")
    state.save(record)
    data = np.fromfile(record, np.uint8)

    def write():
        # Into a new file, as a save must: the pages of a truncated one are cheaper.
        with (new := run.scratch / "new").open("wb") as file:
            file.write(data.data)
            file.flush()
            os.fsync(file.fileno())
        new.replace(plain)

    def read():
        with plain.open("rb") as file:
            file.readinto(data.data)

    found = run.medians({"ours": lambda: state.save(record), "peer": write}, 4)
    yield "saving", "`state.save`", "write, fsync", *compared(*found.values())
    found = run.medians({"ours": lambda: state.load(record), "peer": read}, 2)
    yield "saving", "`state.load`", "read", *compared(*found.values())


def paths(run, *names):
    return [run.scratch / name for name in names]


def peaks_of_records(run):
    manifest, (wide, own) = run.manifest("gpt2") | {"ema": None}, paths(run, "wide", "packed")
    stepped_state(manifest).save(wide)
    state = stepped_state(manifest | {"precision": PACKED}, "bfloat16")
    calls = {
        "`state.save`": lambda: state.save(own),
        "`state.load` of that record": lambda: state.load(own),
        "`state.load(convert=True)` of a float32 record": lambda: state.load(wide, convert=True),
    }
    return {label: peak_of(call) for label, call in calls.items()}


def peaks_of_state_dicts(run):
    shapes, path = run.shapes("gpt2").values(), run.scratch / "optimizer.pt"
    theirs = torch.optim.AdamW(weights_of(shapes), fused=True)
    theirs.step()
    optimizer = optgraph.torch.AdamW(weights_of(shapes, torch.bfloat16), precision=PACKED)
    load = functools.partial(optimizer.load_state_dict, theirs.state_dict())
    first_load = peak_of(load)
    made = [x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)]
    optimizer.step()
    return {
        "`torch.save(optimizer.state_dict())`": peak_of(
            lambda: torch.save(optimizer.state_dict(), path)
        ),
        "`load_state_dict` of torch's float32 state, beyond the packed state that it makes": (
            first_load - sum(x.nbytes for x in made)
        ),
        "The same, in an optimizer that has stepped": peak_of(load),
    }


def measure(run):
    yield from time_records(run)
    for peaks_of in (peaks_of_records, peaks_of_state_dicts):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*were rounded", optgraph.OptgraphWarning)
            if not run.is_tiny:
                peaks_of(replace(run, is_tiny=True))  # so that loading code does not count
            peaks = peaks_of(run)
        for label, peak in peaks.items():
            yield "saving-memory", label, f"{max(peak, 0) / 1e6:,.0f}"

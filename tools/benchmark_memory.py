"""Measure the peak resident memory of training, and of saving and loading packed state.

Each contender has a fresh process, which first does the same work on a tiny model. Linux only.

Usage: python tools/benchmark_memory.py [--steps N] [--batch ROWS TOKENS] [--untied] [--folder DIR]
                                        [NAME...]
"""

import argparse
import ctypes
import gc
import multiprocessing
import re
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GPT2Config, logging

import optgraph
import optgraph.torch

TINY = {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 512}
SMALL = {"n_embd": 768, "n_layer": 12, "n_head": 12}
MEDIUM = {"n_embd": 1024, "n_layer": 24, "n_head": 16}
PACKED = {"moments": "8bit", "master": "split8"}

fused = partial(torch.optim.AdamW, fused=True)
packed = partial(optgraph.torch.AdamW, precision=PACKED)
LOOPS = {
    "torch": ("torch's fused AdamW, float32", torch.float32, fused),
    "torch16": ("torch's fused AdamW, all in bfloat16", torch.bfloat16, fused),
    "float32": ("Ours, float32", torch.float32, optgraph.torch.AdamW),
    "master": ("Ours, bfloat16 weights and a float32 master", torch.bfloat16, optgraph.torch.AdamW),
    "packed": ("Ours, bfloat16 weights, `split8`, `8bit`", torch.bfloat16, packed),
}


def peak_of(call):
    """By how many bytes the resident set peaks above its level before the call."""

    def field(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    # Memory that is free but still resident would hide some of what the call needs.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = field("VmRSS")
    call()
    return field("VmHWM") - before


def gpt2(sizes, dtype):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(GPT2Config(**sizes, use_cache=False), dtype=dtype)


def state_bytes(optimizer):
    values = (x for state in optimizer.state.values() for x in state.values())
    return sum(x.nbytes for x in values if torch.is_tensor(x))


def loop(sizes, arguments, name):
    """The table's row for one training loop. Its peak includes the making of the model."""
    (title, dtype, kind), counted = LOOPS[name], []

    def train():
        model = gpt2(sizes | {"tie_word_embeddings": not arguments.untied}, dtype).train()
        optimizer = kind(model.parameters(), lr=1e-4)
        for _ in range(arguments.steps):
            tokens = torch.randint(model.config.vocab_size, arguments.batch)
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        tensors = sum(p.nbytes + p.grad.nbytes for p in model.parameters())
        counted.extend([model.num_parameters(), tensors + state_bytes(optimizer)])

    peak = peak_of(train)
    count, held = counted
    return [f"| {title} | {held / count:.2f} | {peak / count:.2f} | {peak / 1e6:,.0f} |"]


def with_gradients(sizes, dtype):
    """The parameters of a GPT-2 by name, each with a random gradient."""
    params = dict(gpt2(sizes, dtype).named_parameters())
    for p in params.values():
        p.grad = torch.randn_like(p)
    return params


def stepped(optimizer):
    optimizer.step()
    return optimizer


def rows_of(peaks, params):
    """A table's row for each peak, also as a share of the largest tensor in float32."""
    copy = 4 * max(p.numel() for p in params.values())
    return [f"| {title} | {x / 1e6:.1f} | {x / copy:.1%} |" for title, x in peaks.items()]


def state_dicts(sizes, arguments):
    """The rows for saving and loading a packed optimizer's `state_dict`."""
    theirs = stepped(fused(with_gradients(sizes, torch.float32).values())).state_dict()
    params = with_gradients(sizes, torch.bfloat16)
    optimizer = packed(params.values())
    load = partial(optimizer.load_state_dict, theirs)
    first = peak_of(load) - state_bytes(optimizer)
    optimizer.step()
    path = Path(arguments.folder, "optimizer.pt")
    peaks = {
        "`torch.save(optimizer.state_dict())`": peak_of(
            lambda: torch.save(optimizer.state_dict(), path)
        ),
        "`load_state_dict` of torch's float32 state, in a new optimizer": first,
        "The same, in an optimizer that has stepped": peak_of(load),
    }
    return rows_of(peaks, params)


def records(sizes, arguments):
    """The rows for saving and loading a packed state's record."""

    def bound(dtype, precision):
        params = with_gradients(sizes, getattr(torch, dtype))
        shapes = {name: {"shape": list(p.shape), "dtype": dtype} for name, p in params.items()}
        manifest = {"parameters": shapes, "optimizer": "adamw", "precision": precision}
        state = optgraph.compile(manifest).bind({name: p.detach() for name, p in params.items()})
        state.step({name: p.grad for name, p in params.items()})
        return state, params

    wide, own = Path(arguments.folder, "float32"), Path(arguments.folder, "packed")
    bound("float32", {})[0].save(wide)
    state, params = bound("bfloat16", PACKED)
    calls = {
        "`state.save`": lambda: state.save(own),
        "`state.load` of that record": lambda: state.load(own),
        "`state.load(convert=True)` of a float32 record": lambda: state.load(wide, convert=True),
    }
    return rows_of({title: peak_of(call) for title, call in calls.items()}, params)


def warmed_up(measure, sizes, arguments):
    """The result of a measurement, after it has run once on a tiny model."""
    logging.set_verbosity_error()
    warnings.filterwarnings("ignore", ".*were rounded", optgraph.OptgraphWarning)
    measure(TINY, arguments)
    return measure(sizes, arguments)


def print_table(heading, measures, sizes, arguments):
    """Run the chosen measurements, each in a fresh process, and print their rows."""
    if chosen := [x for name, x in measures.items() if name in (arguments.names or measures)]:
        print(f"\n| {' | '.join(heading)} |\n|---|{'--:|' * (len(heading) - 1)}")
    for measure in chosen:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(
                *fresh.submit(warmed_up, measure, sizes, arguments).result(), sep="\n", flush=True
            )


def main():
    loops = {name: partial(loop, name=name) for name in LOOPS}
    saving = {"state_dicts": state_dicts, "records": records}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(loops | saving)}; by default all")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, nargs=2, default=[2, 32])
    parser.add_argument("--untied", action="store_true", help="give the head a table of its own")
    parser.add_argument("--folder", help="for the saved files")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*loops, *saving}:
        parser.error(f"nothing is named {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as arguments.folder:
        print_table(["Optimizer", "Tensors", "Peak", "Peak, MB"], loops, MEDIUM, arguments)
        print_table(["Call", "Rise, MB", "Share of a float32 copy"], saving, SMALL, arguments)


if __name__ == "__main__":
    main()

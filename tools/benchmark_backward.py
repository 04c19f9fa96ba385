"""Measure stepping during backward, and the sums of micro-batches.

Usage: python tools/benchmark_backward.py [--seconds S] [speed] [sums] [stack] [chart]

`speed` and `sums` give rows for the page on performance, `stack` and `chart` for that on memory.
"""

import argparse
import ctypes
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import yaml
from benchmark_memory import PACKED, TINY, gpt2, peak_of
from figure_rows import compared, ms, print_row
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import optgraph
import optgraph.torch
from optgraph.api.program import compiled_step
from optgraph.base.cores import available_cores
from optgraph.bench.measure import interleave, sample_data

TOOLS = Path(__file__).parent
MODEL = "distilbert/distilgpt2"
TOKENS = 32
RATE = 1e-5
EIGHT_BIT = {"moments": "8bit"}
CALLS_PER_TURN = 4
# glibc's M_MMAP_MAX and M_TRIM_THRESHOLD.
KEEP_FREED_MEMORY = (-4, 0), (-1, -1)


def ours(kind="AdamW", **options):
    """A function from parameters to the step of one of our optimizers."""
    return lambda params: getattr(optgraph.torch, kind)(params, RATE, **options).step


def fused(params):
    return torch.optim.AdamW(params, RATE, fused=True).step


def fused_with_ema(params):
    """torch's fused AdamW, followed by an update of an average."""
    step, averages = fused(params), [p.detach().clone() for p in params]

    @torch.no_grad()
    def step_and_average():
        step()
        torch._foreach_lerp_(averages, params, 1e-3)

    return step_and_average


def adafactor_in_backward(params):
    """torch's Adafactor in backward, with an optimizer and a hook for each tensor."""

    def step(optimizer, p):
        optimizer.step()
        optimizer.zero_grad()

    for p in params:
        hook = functools.partial(step, torch.optim.Adafactor([p], RATE))
        p.register_post_accumulate_grad_hook(hook)
    return lambda: None


def bitsandbytes_peer(params):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(params, RATE).step


def torchao_peer(params):
    import torchao.optim

    return torchao.optim.AdamW8bit(params, RATE).step


WIDE, NARROW, IN_BACKWARD = torch.float32, torch.bfloat16, {"in_backward": True}
# For each contender: the model's dtype, and a function from its parameters to a step.
MODES = {
    "torch's fused AdamW": (WIDE, fused),
    "torch's Adafactor in backward": (WIDE, adafactor_in_backward),
    "bitsandbytes' 8-bit AdamW": (WIDE, bitsandbytes_peer),
    "torchao's 8-bit AdamW": (WIDE, torchao_peer),
    "AdamW": (WIDE, ours()),
    "AdamW in backward": (WIDE, ours(**IN_BACKWARD)),
    "8-bit AdamW": (WIDE, ours(precision=EIGHT_BIT)),
    "8-bit AdamW in backward": (WIDE, ours(precision=EIGHT_BIT, **IN_BACKWARD)),
    "8-bit AdamW in backward, bfloat16, split8": (NARROW, ours(precision=PACKED, **IN_BACKWARD)),
    "Adafactor in backward": (WIDE, ours("Adafactor", **IN_BACKWARD)),
}


def language_model(dtype, is_tiny=False):
    """A model, and its loss on one sequence."""
    model = (
        gpt2(TINY, dtype) if is_tiny else AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    )
    for p in model.parameters():
        p.data = p.data.clone()  # out of the mapped file
    ids = AutoTokenizer.from_pretrained(MODEL)(__doc__, return_tensors="pt").input_ids
    ids = ids[:, :TOKENS] % model.config.vocab_size
    return model.train(), lambda: model(ids, labels=ids, use_cache=False).loss


def stack(dtype, is_tiny=False):
    """A deep stack of equal linear layers, and its loss on one input."""
    width, layers = (64, 2) if is_tiny else (1024, 96)
    model = torch.nn.Sequential(
        *(torch.nn.Linear(width, width, dtype=dtype) for _ in range(layers))
    )
    return model, lambda: model(torch.ones(1, width, dtype=dtype)).float().square().mean()


def iteration_of(model, loss, make):
    """A function that runs forward, backward and the step that `make` gives."""
    step = make(list(model.parameters()))

    def iterate():
        model.zero_grad()
        loss().backward()
        step()

    return iterate


def milliseconds(loops, seconds, keeps_memory=True):
    """The median time of one call of each loop.

    Each turn has several calls, since the first one meets the memory that the last contender left.
    """
    # Otherwise most of the time would go to page faults in the memory for new gradients.
    if keeps_memory:
        for setting, value in KEEP_FREED_MEMORY:
            ctypes.CDLL(None).mallopt(setting, value)
    turns = {name: lambda x=x: [x() for _ in range(CALLS_PER_TURN)] for name, x in loops.items()}
    return {name: x.median_ms / CALLS_PER_TURN for name, x in interleave(turns, seconds).items()}


def bytes_a_parameter(build, mode):
    """The peak memory of training a model, for each parameter.

    A tiny model trains first, so that loading code does not count.
    """
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    (dtype, make), counts = MODES[mode], []

    def train(is_tiny):
        model, loss = build(dtype, is_tiny)
        counts.append(sum(p.numel() for p in model.parameters()))
        iterate = iteration_of(model, loss, make)
        for _ in range(4):
            iterate()

    train(is_tiny=True)
    return peak_of(lambda: train(is_tiny=False)) / counts[-1]


def in_a_fresh_process(*call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(*call).result()


def measure_stack(seconds):
    """Print the peak memory of the stack of layers."""
    for mode in (x for x in MODES if "fused" in x or "8-bit AdamW in" in x):
        print_row("stack", mode, f"{in_a_fresh_process(bytes_a_parameter, stack, mode):.2f}")


def measure_chart(seconds):
    """Print the peak memory and the iteration's time of each mode."""
    peaks = [in_a_fresh_process(bytes_a_parameter, language_model, mode) for mode in MODES]
    loops = {name: iteration_of(*language_model(x), make) for name, (x, make) in MODES.items()}
    times = list(milliseconds(loops, seconds).values())
    for mode, peak, time in zip(MODES, peaks, times, strict=True):
        print_row("memory", mode, f"{peak:.2f}", ms(time))


def measure_speed(seconds):
    """Print the time of an iteration in backward, beside those with an ordinary step."""
    makers = {
        "early": ours(ema_decay=0.999, **IN_BACKWARD),
        "our ordinary step": ours(ema_decay=0.999),
    }
    makers["torch fused"] = fused_with_ema
    cases = [("distilgpt2", language_model, x) for x in (False, True)] + [("stack", stack, True)]
    for workload, build, keeps_memory in cases:
        loops = {name: iteration_of(*build(WIDE), make) for name, make in makers.items()}
        times = milliseconds(loops, seconds, keeps_memory)
        early = times.pop("early")
        for peer, other in times.items():
            label = workload if keeps_memory else f"{workload}, plain malloc"
            print_row("backward", label, peer, *compared(early, other))
        del loops


def measure_sums(seconds):
    """Print the time of adding a micro-batch's gradients, beside torch's."""
    for workload in ("lora", "minilm", "gpt2"):
        shapes = yaml.safe_load((TOOLS / f"workloads/{workload}.yaml").read_bytes())["parameters"]
        program = optgraph.compile({"parameters": shapes, "optimizer": "sgd"})
        spec = compiled_step(program).spec
        params, grads = sample_data(spec)
        pair = [[torch.tensor(x) for x in part.values()] for part in sample_data(spec)]
        calls = {"ours": functools.partial(program.bind(params).accumulate, grads)}
        calls["torch"] = functools.partial(torch._foreach_add_, *pair)
        mine, theirs = milliseconds(calls, seconds / 5, keeps_memory=False).values()
        print_row(
            "other", f"`state.accumulate`, {workload}", "torch foreach", *compared(mine, theirs)
        )


def main():
    measures = {
        "speed": measure_speed,
        "sums": measure_sums,
        "stack": measure_stack,
        "chart": measure_chart,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(measures))
    parser.add_argument("--seconds", type=float, default=25)
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(available_cores())
    for name in arguments.names:
        measures[name](arguments.seconds)


if __name__ == "__main__":
    main()

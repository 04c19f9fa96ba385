"""Measure peak memory and whole iterations under transformers' Trainer, before and after `attach`.

Each contender trains in a process of its own. Those of one comparison take turns, an iteration
each, so their times are interleaved. Linux only.

Usage: python tools/benchmark_trainer.py [--iterations N] [plain] [ema] [bfloat16]
"""

import argparse
import contextlib
import io
import multiprocessing
import statistics
import tempfile
import time
from typing import NamedTuple

import torch
import transformers
from benchmark_memory import PACKED, peak_of
from figure_rows import ms, print_row, times
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from optgraph.torch.transformers import attach

MODEL = "HuggingFaceTB/SmolLM2-135M"
TINY = {"hidden_size": 72, "head_dim": 8, "intermediate_size": 96, "num_hidden_layers": 1}
DECAY = 0.999
# The first iteration makes the state, and the second still finds memory that is new.
UNTIMED = 2
# A CPU without bfloat16 instructions would take minutes for as many tokens as in float32.
TOKENS = {"plain": 32, "ema": 32, "bfloat16": 2}
LEAN = {"in_backward": True, "max_grad_norm": 0}


class Contender(NamedTuple):
    title: str
    # Without a kind it is the trainer's own AdamW.
    kind: str | None = None
    settings: dict | None = None


# The first contender of each is the peer of the others.
COMPARISONS = {
    "plain": [
        Contender("Trainer's AdamW"),
        Contender("`attach(trainer)`", "adamw", {}),
        Contender(
            "8-bit moments, in backward, no clip",
            "adamw",
            LEAN | {"precision": {"moments": "8bit"}},
        ),
    ],
    "ema": [
        Contender("Trainer's AdamW, and torch's `AveragedModel` in a callback"),
        Contender("`attach(trainer, ema_decay=0.999)`", "adamw", {"ema_decay": DECAY}),
        Contender('`attach(trainer, "muon", ema_decay=0.999)`', "muon", {"ema_decay": DECAY}),
    ],
    "bfloat16": [
        Contender("Trainer's AdamW, all in bfloat16"),
        Contender(
            "bfloat16, `split8`, 8-bit moments, in backward, no clip",
            "adamw",
            LEAN | {"precision": PACKED},
        ),
        Contender(
            "The same with Adafactor's moments",
            "adafactor",
            LEAN | {"precision": {"master": "split8"}},
        ),
    ],
}


class Averaging(transformers.TrainerCallback):
    def __init__(self, model):
        self.average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))

    def on_optimizer_step(self, args, state, control, model, **given):
        self.average.update_parameters(model)


class TakingTurns(transformers.TrainerCallback):
    """Sends the time of each iteration, and waits for its turn before the next."""

    def __init__(self, pipe):
        self.pipe, self.start = pipe, time.perf_counter()

    def on_step_end(self, args, state, control, **given):
        self.pipe.send(time.perf_counter() - self.start)
        self.pipe.recv()
        self.start = time.perf_counter()


def train(model, comparison, contender, steps, callbacks=()):
    batches = torch.randint(model.config.vocab_size, (steps, TOKENS[comparison]))
    rows = [{"input_ids": row, "labels": row} for row in batches]
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=1, **quiet
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[*callbacks])
        if contender.kind:
            attach(trainer, contender.kind, **contender.settings)
        elif comparison == "ema":
            trainer.add_callback(Averaging(model))
        trainer.train()


def contend(pipe, comparison, contender, options):
    """Trains a tiny model to load all code, and then the real one. Sends its peak at the end."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    dtype = torch.bfloat16 if comparison == "bfloat16" else torch.float32
    models = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(MODEL, vocab_size=512, **TINY)
    train(models.from_config(config, dtype=dtype), comparison, contender, 2)

    def real_run():
        model, steps = models.from_pretrained(MODEL, dtype=dtype), UNTIMED + options.iterations
        train(model, comparison, contender, steps, [TakingTurns(pipe)])

    pipe.send(peak_of(real_run))


def compare(comparison, options):
    context, contenders = multiprocessing.get_context("forkserver"), COMPARISONS[comparison]
    context.set_forkserver_preload(
        ["transformers.trainer", "transformers.models.llama.modeling_llama"]
    )
    pipes, processes = [], []
    for contender in contenders:
        ours, theirs = context.Pipe()
        processes.append(
            context.Process(target=contend, args=(theirs, comparison, contender, options))
        )
        processes[-1].start()
        theirs.close()
        pipes.append(ours)

    def next_message(pipe):
        pipe.send(None)
        return pipe.recv()

    rounds = [[pipe.recv() for pipe in pipes]]
    rounds += [list(map(next_message, pipes)) for _ in range(UNTIMED + options.iterations - 1)]
    peaks = list(map(next_message, pipes))
    for process in processes:
        process.join()
    seconds = [statistics.median(own) for own in zip(*rounds[UNTIMED:], strict=True)]
    for contender, peak, own in zip(contenders, peaks, seconds, strict=True):
        cells = f"{peak / 1e6:,.0f}", ms(1000 * own), times(seconds[0] / own)
        print_row("trainer", contender.title, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(COMPARISONS)}; by default all")
    parser.add_argument("--iterations", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(COMPARISONS):
        parser.error(f"nothing is named {', '.join(sorted(unknown))}")
    for comparison in options.names or COMPARISONS:
        compare(comparison, options)


if __name__ == "__main__":
    main()

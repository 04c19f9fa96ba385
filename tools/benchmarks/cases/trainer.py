"""Measures peak memory and whole iterations under transformers' Trainer, with and without us."""

import functools
from typing import NamedTuple

import torch
import transformers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from optgraph.torch.transformers import attach
from tools.benchmarks.cells import ms, times
from tools.benchmarks.in_torch import DECAY, PACKED
from tools.benchmarks.peaks import train_in_turns

MODEL = "HuggingFaceTB/SmolLM2-135M"
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}
# More than any run takes.
STEPS = 1000
# A CPU without bfloat16 instructions would take minutes for as many tokens as in float32.
TOKENS = {torch.float32: 32, torch.bfloat16: 2}
LEAN = {"in_backward": True, "max_grad_norm": 0}


class Setting(NamedTuple):
    # Without a kind it is the trainer's own AdamW.
    kind: str | None = None
    options: dict | None = None
    dtype: torch.dtype = torch.float32
    has_averaged_model: bool = False


# The first of each set is the peer of the others.
SETS = [
    {
        "Trainer's AdamW, and torch's `AveragedModel` in a callback": Setting(
            has_averaged_model=True
        ),
        "`attach(trainer, ema_decay=0.999)`": Setting("adamw", {"ema_decay": DECAY}),
    },
    {
        "Trainer's AdamW": Setting(),
        "`attach(trainer)`": Setting("adamw", {}),
        "8-bit moments, in backward, no clip": Setting(
            "adamw", LEAN | {"precision": {"moments": "8bit"}}
        ),
    },
    {
        "Trainer's AdamW, all in bfloat16": Setting(dtype=torch.bfloat16),
        "bfloat16, `split8`, 8-bit moments, in backward, no clip": Setting(
            "adamw", LEAN | {"precision": PACKED}, torch.bfloat16
        ),
        "The same with Adafactor's moments": Setting(
            "adafactor", LEAN | {"precision": {"master": "split8"}}, torch.bfloat16
        ),
    },
]


class Averaging(transformers.TrainerCallback):
    def __init__(self, model):
        self.average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))

    def on_optimizer_step(self, args, state, control, model, **given):
        self.average.update_parameters(model)


class TakingTurns(transformers.TrainerCallback):
    def __init__(self, goes_on):
        self.goes_on = goes_on

    def on_step_end(self, args, state, control, **given):
        control.should_training_stop = not self.goes_on()


def train(setting, folder, is_tiny, goes_on):
    torch.manual_seed(0)
    models = transformers.AutoModelForCausalLM
    if is_tiny:
        config = transformers.LlamaConfig(**TINY, num_attention_heads=2)
        model = models.from_config(config, dtype=setting.dtype)
    else:
        model = models.from_pretrained(MODEL, dtype=setting.dtype)
    batches = torch.randint(model.config.vocab_size, (STEPS, TOKENS[setting.dtype]))
    rows = [{"input_ids": row, "labels": row} for row in batches]
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, per_device_train_batch_size=1, **quiet
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(TakingTurns(goes_on))
    if setting.kind:
        attach(trainer, setting.kind, **setting.options)
    if setting.has_averaged_model:
        trainer.add_callback(Averaging(model))
    trainer.train()


def measure(run):
    for settings in run.each(SETS):
        loops = {name: functools.partial(train, x, run.scratch) for name, x in settings.items()}
        usages = train_in_turns(run, loops, 15)
        peer = next(iter(usages.values()))
        for name, usage in usages.items():
            peak, speed = usage.peak_bytes / 1e6, peer.iteration_ms / usage.iteration_ms
            yield "trainer", name, f"{peak:,.0f}", ms(usage.iteration_ms), times(speed)

"""Train a small GPT with Muon + AdamW, a WSD schedule, a clip and an EMA, all from manifest.yaml.

The same run follows in plain PyTorch, where it takes two optimizers, two schedulers, a clip and
an averaged model. It learns the bytes of Python's own manual. Needs torch and transformers.

    python examples/gpt/train.py
"""

import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import GPT2Config, GPT2LMHeadModel, get_wsd_schedule

import optgraph.torch

STEPS, BATCH, CONTEXT = 120, 8, 64
TEXT = torch.tensor(list(" ".join(topics.values()).encode()))
ROWS = TEXT[: len(TEXT) // CONTEXT * CONTEXT].view(-1, CONTEXT)
ROWS = ROWS[torch.randperm(len(ROWS), generator=torch.Generator().manual_seed(0))]
HELD_OUT, TRAINING = ROWS[:64], ROWS[64:]
BATCHES = TRAINING.split(BATCH)[:STEPS]


def loss_of(model, rows):
    logits = model(rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model):
    return loss_of(model, HELD_OUT).item()


def train(model, step):
    losses, seconds = [], 0
    for number, rows in enumerate(BATCHES, 1):
        model.zero_grad()
        loss_of(model, rows).backward()
        start = time.perf_counter()
        step()
        seconds += time.perf_counter() - start
        if number % 20 == 0:
            losses.append(held_out_loss(model))
    return losses, seconds


def with_optgraph(model):
    optimizer = optgraph.torch.Optimizer(model, Path(__file__).with_name("manifest.yaml"))
    losses, seconds = train(model, optimizer.step)
    with optimizer.ema.applied():
        return [*losses, held_out_loss(model)], seconds


def with_torch(model):
    hidden = [p for p in model.transformer.h.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if all(p is not x for x in hidden)]
    optimizers = [torch.optim.Muon(hidden, 0.02), torch.optim.AdamW(rest, 3e-3, weight_decay=0)]
    schedules = [get_wsd_schedule(x, 10, 40, STEPS) for x in optimizers]
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))

    def step():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for part in (*optimizers, *schedules):
            part.step()
        average.update_parameters(model)

    losses, seconds = train(model, step)
    return [*losses, held_out_loss(average)], seconds


def new_model(seed=0):
    torch.manual_seed(seed)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 96, "n_layer": 2, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))


if __name__ == "__main__":
    ours, our_seconds = with_optgraph(new_model())
    theirs, their_seconds = with_torch(new_model())
    print("step  optgraph     torch")
    for label, a, b in zip([*range(20, STEPS + 1, 20), "EMA"], ours, theirs, strict=True):
        print(f"{label:>4}  {a:8.4f}  {b:8.4f}")
    print(f"Seconds in the optimizer: {our_seconds:.2f} and {their_seconds:.2f}")

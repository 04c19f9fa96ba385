"""Time `optimizer.step()` inside a real forward and backward loop.

Usage: python tools/benchmark_torch.py [--seconds S] [WORKLOAD ...]
"""

import argparse
import copy
import functools
import random
import statistics
import time

import torch
import transformers
from figure_rows import compared, print_row, times
from torch import nn

import optgraph.torch


class Adapted(nn.Module):
    """A frozen layer with a LoRA adapter beside it."""

    def __init__(self, base, rank=8):
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base, self.down, self.up = (
            base,
            nn.Linear(inputs, rank, False),
            nn.Linear(rank, outputs, False),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def lora():
    """GPT-2, frozen, with an adapter on each linear layer of its blocks."""
    model = transformers.GPT2Model(transformers.GPT2Config()).requires_grad_(False)
    for part in (part for block in model.h for part in (block.attn, block.mlp)):
        for name in ("c_attn", "c_fc", "c_proj"):
            if hasattr(part, name):
                setattr(part, name, Adapted(getattr(part, name)))
    return model


def minilm():
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    return transformers.BertModel(transformers.BertConfig(**sizes))


TOKENS = torch.randint(1000, (2, 32))
WORKLOADS = {
    "lora": (lora, TOKENS),
    "minilm": (minilm, TOKENS),
    "resnet50": (
        lambda: transformers.ResNetModel(transformers.ResNetConfig()),
        torch.randn(2, 3, 96, 96),
    ),
    "gpt2": (lambda: transformers.GPT2Model(transformers.GPT2Config()), TOKENS),
}


def steppers(model, is_full):
    """The model with our step, and a copy with torch's. `is_full` adds a clip and an EMA."""
    twin, options = copy.deepcopy(model), {"max_grad_norm": 1.0, "ema_decay": 0.999}
    mine, weights = ([p for p in m.parameters() if p.requires_grad] for m in (model, twin))
    ours = optgraph.torch.AdamW(mine, 1e-5, **(options if is_full else {}))
    theirs = torch.optim.AdamW(weights, 1e-5, fused=True)
    averages = [weight.detach().clone() for weight in weights]

    @torch.no_grad()
    def full_step():
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        theirs.step()
        torch._foreach_lerp_(averages, weights, 0.001)

    return [(model, ours.step), (twin, full_step if is_full else theirs.step)]


def measure(contenders, batch, seconds):
    """For each: the median milliseconds of forward and backward, and of the step."""
    samples, deadline = [[], []], time.perf_counter() + seconds
    while len(samples[0]) < 9 or time.perf_counter() < deadline:
        for index in random.sample(range(2), 2):
            model, step = contenders[index]
            model.zero_grad()
            start = time.perf_counter()
            outputs = model(batch)
            sum(
                outputs[key].square().mean() for key in outputs if key.endswith(("state", "output"))
            ).backward()
            middle = time.perf_counter()
            step()
            samples[index].append((middle - start, time.perf_counter() - middle))
    return [
        [1000 * statistics.median(part) for part in zip(*rows[2:], strict=True)] for rows in samples
    ]


def with_new_addresses(rounds=50):
    """Median milliseconds, ours and torch's, when every parameter has moved since the last step."""
    optimizers, samples = [], [[], []]
    for make in (optgraph.torch.AdamW, functools.partial(torch.optim.AdamW, fused=True)):
        weights = [torch.randn(64, 64, requires_grad=True) for _ in range(200)]
        for weight in weights:
            weight.grad = torch.randn(64, 64)
        optimizers.append(make(weights))
    for _ in range(rounds):
        for index in random.sample(range(2), 2):
            for weight in optimizers[index].param_groups[0]["params"]:
                weight.data = weight.data.clone()
            start = time.perf_counter()
            optimizers[index].step()
            samples[index].append(time.perf_counter() - start)
    return [1000 * statistics.median(each) for each in samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    for label, is_full in (("Full", True), ("AdamW", False)):
        for name in arguments.workloads:
            make, batch = WORKLOADS[name]
            (passes, ours), (their_passes, peer) = measure(
                steppers(make(), is_full), batch, arguments.seconds
            )
            whole = (their_passes + peer) / (passes + ours)
            print_row("torch", name, label, *compared(ours, peer), times(whole))
    label = "A step after all 200 parameters have moved"
    print_row("other", label, "torch fused", *compared(*with_new_addresses()))


if __name__ == "__main__":
    main()

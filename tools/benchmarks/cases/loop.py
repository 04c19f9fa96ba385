"""Times `optimizer.step()` inside a real forward and backward loop."""

import statistics
import time

import torch
import transformers
from torch import nn

import optgraph.torch
from tools.benchmarks.cells import compared, times
from tools.benchmarks.in_torch import DECAY, RATE, full_fused_step

RANK = 8
TINY_GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 1000}
TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}


class Adapted(nn.Module):
    """A frozen layer with a LoRA adapter beside it."""

    def __init__(self, base):
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base = base
        self.down = nn.Linear(inputs, RANK, bias=False)
        self.up = nn.Linear(RANK, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def with_adapters(gpt2):
    """Freezes GPT-2, and puts an adapter on each linear layer of its blocks."""
    gpt2.zero_grad()
    gpt2.requires_grad_(False)
    for part in (part for block in gpt2.h for part in (block.attn, block.mlp)):
        for name in ("c_attn", "c_fc", "c_proj"):
            if hasattr(part, name):
                setattr(part, name, Adapted(getattr(part, name)))
    return gpt2


def workloads(run):
    """Yields each workload's name, its model and a batch."""
    tokens = torch.randint(1000, (2, 32))
    minilm = transformers.BertConfig(
        hidden_size=run.size(384, 12),
        intermediate_size=run.size(1536, 12),
        num_hidden_layers=run.size(6, 1),
    )
    yield "minilm", transformers.BertModel(minilm), tokens
    resnet = transformers.ResNetConfig(**run.size({}, TINY_RESNET))
    yield "resnet50", transformers.ResNetModel(resnet), torch.randn(2, 3, 96, 96)
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(**run.size({}, TINY_GPT2)))
    yield "gpt2", gpt2, tokens
    yield "lora", with_adapters(gpt2), tokens


def compare(run, model, batch):
    """Yields the cells for the full step and for AdamW. All four contenders train one model."""
    weights = [p for p in model.parameters() if p.requires_grad]
    full = optgraph.torch.AdamW(weights, RATE, max_grad_norm=1.0, ema_decay=DECAY)
    steps = {
        ("Full", "ours"): full.step,
        ("Full", "torch"): full_fused_step(weights),
        ("AdamW", "ours"): optgraph.torch.AdamW(weights, RATE).step,
        ("AdamW", "torch"): torch.optim.AdamW(weights, RATE, fused=True).step,
    }
    passes = []

    def forward_and_backward():
        start = time.perf_counter()
        model.zero_grad()
        outputs = model(batch)
        ends = [x for key, x in outputs.items() if key.endswith(("state", "output"))]
        sum(x.square().mean() for x in ends).backward()
        passes.append(1000 * (time.perf_counter() - start))

    found = run.medians(steps, 8, before=dict.fromkeys(steps, forward_and_backward))
    # One median for all, since the passes' own noise is larger than a small step.
    rest = statistics.median(passes)
    for step in ("Full", "AdamW"):
        ours, peer = found[step, "ours"], found[step, "torch"]
        yield step, *compared(ours, peer), times((rest + peer) / (rest + ours))


def measure(run):
    rows = []
    for workload, model, batch in workloads(run):
        rows += [("loop", workload, *cells) for cells in compare(run, model, batch)]
    yield from sorted(rows, key=lambda row: row[2] != "Full")

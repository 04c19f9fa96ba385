"""Training loops that differ only in their optimizer: one of ours, or the best that torch has."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional

import optgraph.torch

RATE, EMA_DECAY = 1e-4, 0.999


@dataclass(frozen=True)
class Shape:
    """The sizes of a decoder like Llama's, with a tied head, and of its batches."""

    layers: int
    width: int
    hidden: int
    vocabulary: int
    heads: int
    key_heads: int
    tokens: tuple[int, int]

    def shrunk(self):
        """It needs the same kernels, since they depend on the kinds of tensors and not on sizes."""
        key_heads = 4 * self.key_heads // self.heads
        return replace(
            self, width=128, hidden=160, vocabulary=160, heads=4, key_heads=key_heads, tokens=(1, 4)
        )


SHAPES = {
    "150M": Shape(12, 768, 3072, 50304, 12, 12, (16, 1024)),
    "1.2B": Shape(16, 2048, 8192, 128256, 32, 8, (4, 1024)),
}


class Layer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        width, self.head_width = shape.width, shape.width // shape.heads
        self.before_attention, self.before_mlp = nn.RMSNorm(width), nn.RMSNorm(width)
        keys = shape.key_heads * self.head_width
        self.q, self.k, self.v, self.o = (
            nn.Linear(width, x, bias=False) for x in (width, keys, keys, width)
        )
        self.gate, self.up = (nn.Linear(width, shape.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.hidden, width, bias=False)

    def forward(self, x):
        h = self.before_attention(x)
        q, k, v = (
            f(h).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for f in (self.q, self.k, self.v)
        )
        h = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.before_mlp(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(shape.vocabulary, shape.width))
        self.layers = nn.Sequential(*(Layer(shape) for _ in range(shape.layers)))
        self.norm = nn.RMSNorm(shape.width)

    def forward(self, tokens):
        x = self.norm(self.layers(functional.embedding(tokens, self.embedding)))
        logits = functional.linear(x, self.embedding).flatten(0, 1)
        return functional.cross_entropy(logits, tokens.roll(-1, 1).flatten())


class TorchStep:
    """torch's optimizers, with the clip before them and the average after them."""

    def __init__(self, *optimizers, clips=False, averages=False):
        self.optimizers, self.clips = optimizers, clips
        self.param_groups = [group for x in optimizers for group in x.param_groups]
        self.weights = [p for group in self.param_groups for p in group["params"]]
        self.averages = [p.detach().clone() for p in self.weights] if averages else None

    @torch.no_grad()
    def step(self):
        if self.clips:
            nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()
        if self.averages:
            torch._foreach_lerp_(self.averages, self.weights, 1 - EMA_DECAY)


def torch_adamw(model, **extras):
    return TorchStep(torch.optim.AdamW(model.parameters(), RATE, fused=True), **extras)


def for_muon(model):
    """The hidden layers' matrices, which Muon takes, and the other parameters."""
    matrices = [p for p in model.layers.parameters() if p.ndim == 2]
    return matrices, [model.embedding, *(p for p in model.parameters() if p.ndim == 1)]


def our_muon(model):
    matrices, others = for_muon(model)
    return optgraph.torch.Muon([{"params": matrices}, {"params": others, "kind": "adamw"}], RATE)


def torch_muon(model):
    matrices, others = for_muon(model)
    return TorchStep(torch.optim.Muon(matrices, RATE), torch.optim.AdamW(others, RATE, fused=True))


def our_adamw(**options):
    return lambda model: optgraph.torch.AdamW(model.parameters(), RATE, **options)


@dataclass(frozen=True)
class Race:
    """Our optimizer against torch's, each as a function of the model."""

    dtype: torch.dtype
    ours: Callable
    theirs: Callable
    # How often our step reads each gradient. None where its bytes say nothing of its time.
    gradient_reads: int | None
    is_in_backward: bool = False


PACKED = {"moments": "8bit", "master": "split8"}
LEAN = {"moments": "bfloat16", "master": False}
RACES = {
    "AdamW": Race(torch.float32, our_adamw(), torch_adamw, 1),
    "Clip, AdamW and EMA": Race(
        torch.float32,
        our_adamw(max_grad_norm=1.0, ema_decay=EMA_DECAY),
        lambda model: torch_adamw(model, clips=True, averages=True),
        2,
    ),
    "AdamW, all in bfloat16": Race(torch.bfloat16, our_adamw(precision=LEAN), torch_adamw, 1),
    "AdamW, 8-bit moments": Race(
        torch.float32, our_adamw(precision={"moments": "8bit"}), torch_adamw, 1
    ),
    "AdamW, 8-bit moments and split8": Race(
        torch.bfloat16, our_adamw(precision=PACKED), torch_adamw, 1
    ),
    "The same, in backward": Race(
        torch.bfloat16, our_adamw(precision=PACKED, in_backward=True), torch_adamw, None, True
    ),
    "Muon": Race(torch.float32, our_muon, torch_muon, None),
    "Adafactor": Race(
        torch.float32,
        lambda model: optgraph.torch.Adafactor(model.parameters(), RATE),
        lambda model: TorchStep(torch.optim.Adafactor(model.parameters(), RATE, foreach=True)),
        None,
    ),
}

"""Weights and peers for the benchmarks that use PyTorch."""

import math

import torch

RATE = 1e-5
DECAY = 0.999
PACKED = {"moments": "8bit", "master": "split8"}
# Drawing every element afresh would take longer than many a measurement.
_NOISE_LENGTH = 1_000_003


def weights_of(shapes, dtype=torch.float32):
    """New weights of these shapes, with gradients. Their values are the same at each call."""
    generator = torch.Generator().manual_seed(0)

    def noise(shape, scale):
        count = math.prod(shape)
        values = (scale * torch.randn(min(count, _NOISE_LENGTH), generator=generator)).to(dtype)
        return values.repeat(math.ceil(count / len(values)))[:count].reshape(shape).clone()

    weights = [torch.nn.Parameter(noise(shape, 0.02)) for shape in shapes]
    for weight in weights:
        weight.grad = noise(weight.shape, 0.01)
    return weights


def equal_matrices(run):
    """Shapes for a peer under `torch.compile`, which would take minutes for a model's many."""
    return run.size([(1536, 384)] * 8, [(64, 64)] * 2)


def step_of(make, shapes):
    """A function that steps new weights of these shapes with the optimizer that `make` gives."""
    optimizer = make(weights_of(shapes), lr=RATE)
    if hasattr(optimizer, "train"):  # as a schedule-free one has
        optimizer.train()
    return optimizer.step


def full_fused_step(weights):
    """torch's fastest clip, AdamW and EMA."""
    optimizer = torch.optim.AdamW(weights, RATE, fused=True)
    averages = [weight.detach().clone() for weight in weights]

    @torch.no_grad()
    def step():
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_lerp_(averages, weights, 1 - DECAY)

    return step

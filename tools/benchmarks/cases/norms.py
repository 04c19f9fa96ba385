"""Times a clip, AdamW, two EMAs and all three norms, beside three ways to write that in torch."""

import torch

import optgraph.torch
from tools.benchmarks.cells import ms, times
from tools.benchmarks.in_torch import weights_of

LR, BETAS, EPS, DECAY, LIMIT = 1e-3, (0.9, 0.999), 1e-8, 0.01, 1.0
EMA_DECAYS = 0.999, 0.9999
# The fastest of the powers of two. With its state, it fits in the last cache.
PIECE = 1 << 19


def ours(weights):
    averages = [{"decay": decay} for decay in EMA_DECAYS]
    optimizer = optgraph.torch.AdamW(
        weights, LR, BETAS, EPS, DECAY, max_grad_norm=LIMIT, ema=averages, norms=True
    )

    def step():
        optimizer.step()
        return torch.tensor(list(optimizer.report.norms.values())).T

    return step


def clip_of(grads):
    """The gradients' norms, and the factor that clips them."""
    norms = torch.stack(torch._foreach_norm(grads))
    return norms, (LIMIT / (norms.norm() + 1e-6)).clamp(max=1)


def foreach(weights):
    """The usual way: torch's fused optimizer, with one `foreach` call for each other part."""
    optimizer = torch.optim.AdamW(weights, LR, BETAS, EPS, DECAY, fused=True)
    changes, *averages = ([x.clone() for x in weights] for _ in range(1 + len(EMA_DECAYS)))

    def step():
        grad_norms, factor = clip_of([x.grad for x in weights])
        # The fused kernel divides by this as it goes, which spares the clip's own pass.
        optimizer.grad_scale = 1 / factor
        torch._foreach_copy_(changes, weights)
        optimizer.step()
        torch._foreach_sub_(changes, weights)
        for average, decay in zip(averages, EMA_DECAYS, strict=True):
            torch._foreach_lerp_(average, weights, 1 - decay)
        return torch.stack(
            [grad_norms, *(torch.stack(torch._foreach_norm(x)) for x in (changes, weights))]
        )

    return step


def flat_states(weights):
    """For each weight: itself, its gradient, its moments and its averages, all flat."""
    flat = [(x.view(-1), x.grad.view(-1)) for x in weights]
    return [(p, g, torch.zeros_like(p), torch.zeros_like(p), p.clone(), p.clone()) for p, g in flat]


def in_pieces(weights):
    """The same kernels, on one piece of a tensor at a time, so that it stays in the cache."""
    pieces = [
        list(zip(*(x.split(PIECE) for x in own), strict=True)) for own in flat_states(weights)
    ]
    scratch, count = torch.empty(PIECE), torch.zeros(())
    settings = {"lr": LR, "beta1": BETAS[0], "beta2": BETAS[1], "weight_decay": DECAY, "eps": EPS}
    settings |= {"amsgrad": False, "maximize": False}

    def update(p, g, m, v, *averages, scale):
        change = scratch[: len(p)].copy_(p)
        torch._fused_adamw_([p], [g], [m], [v], [], [count], grad_scale=scale, **settings)
        change.sub_(p)
        for average, decay in zip(averages, EMA_DECAYS, strict=True):
            average.lerp_(p, 1 - decay)
        return torch.stack([change.dot(change), p.dot(p)])

    def step():
        grad_norms, factor = clip_of([x.grad for x in weights])
        count.add_(1)
        scale = 1 / factor
        sums = [sum(update(*piece, scale=scale) for piece in own) for own in pieces]
        return torch.cat([grad_norms[None], torch.stack(sums).T.sqrt()])

    return step


@torch.compile(dynamic=True, fullgraph=True)
def one_tensor(p, g, m, v, first, second, numbers):
    factor, rate, root = numbers
    g = g * factor
    m.lerp_(g, 1 - BETAS[0])
    v.lerp_(g * g, 1 - BETAS[1])
    change = LR * DECAY * p + rate * m / (v.sqrt() * root + EPS)
    p.sub_(change)
    for average, decay in zip((first, second), EMA_DECAYS, strict=True):
        average.lerp_(p, 1 - decay)
    return torch.stack([(change * change).sum(), (p * p).sum()])


def compiled(weights):
    """The optimizer written out by hand, with the averages and the norms, under `torch.compile`."""
    states, count = flat_states(weights), torch.zeros(())
    # It is compiled for the first length that it meets, and should use all threads.
    order = sorted(range(len(states)), key=lambda n: -len(states[n][0]))

    def step():
        grad_norms, factor = clip_of([x.grad for x in weights])
        count.add_(1)
        corrections = [1 - beta**count for beta in BETAS]
        numbers = torch.stack([factor, LR / corrections[0], corrections[1].rsqrt()])
        sums = {n: one_tensor(*states[n], numbers) for n in order}
        return torch.cat([grad_norms[None], torch.stack([sums[n] for n in sorted(sums)]).T.sqrt()])

    return step


def compare(run, shapes):
    """The milliseconds of each way, after checking that they all find the same norms."""
    steps = {}
    for make in (ours, foreach, in_pieces, compiled):
        weights = [weight.requires_grad_(False) for weight in weights_of(shapes)]
        steps[make] = make(weights)
    expected, *others = (step() for step in steps.values())
    for norms in others:
        torch.testing.assert_close(norms, expected, rtol=0.02, atol=0)
    return run.medians(steps, 4).values()


def measure(run):
    for workload in run.each(["minilm", "resnet50"]):
        own, *peers = compare(run, run.shapes(workload).values())
        yield "norms", workload, ms(own), *(f"{ms(x)} ({times(x / own)})" for x in peers)

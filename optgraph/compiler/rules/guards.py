"""Guards against spikes. Each judges a step by statistics that it keeps of the earlier ones.

ZCLIP (Kumar et al., 2025), on the global norm N, with its running mean u and deviation s
    z = (N - u) / (s + eps)
    N is clipped to u + z_thresh^2 s / z if z > z_thresh, and always to `norm`
ADAGC (Wang et al., 2025), on each tensor's own norm n, with its running mean r
    n is clipped to lambda_rel r
SKIP_SPIKES (OLMo 2), on a window of the last values
    the step is skipped if its value lies more than `sigmas` deviations above their mean

Both clips learn from the norm as it is after their own limit, so a spike cannot raise that much. A
norm of 0 says nothing of the gradients' size, and so no guard learns from one.
"""

from collections.abc import Mapping
from typing import TypeAlias

from optgraph.compiler.rules.clip import norm_factor
from optgraph.format.contract import Guard, Window
from optgraph.language.symbolic import Symbol, clamp, equal, is_finite, quotient, sqrt, total, where

# By their names in the graph, or for hyperparameters by their keys.
Symbols: TypeAlias = Mapping[str, Symbol]
# What torch's clip adds to the norm, and so zclip's package too, whatever its own eps.
_TORCH_EPS = 1e-6


def is_informative(norm: Symbol) -> Symbol:
    """Whether a guard may learn from this norm."""
    return is_finite(norm) & (norm > 0)


def zclip(norm: Symbol, steps: Symbol, state: Symbols, hyper: Symbols) -> tuple[Symbol, Symbols]:
    """The factor on all gradients, and the next statistics. `steps` is false for a skip."""
    seen, mean, variance = (
        state[x] for x in (Guard.ZCLIP_STEPS, Guard.ZCLIP_MEAN, Guard.ZCLIP_VARIANCE)
    )
    alpha, threshold, largest = hyper["clip_alpha"], hyper["clip_z_thresh"], hyper["clip_norm"]
    is_warming = seen < hyper["clip_warmup_steps"]

    deviation = sqrt(variance)
    z = (norm - mean) / (deviation + hyper["clip_eps"])
    is_spike = ~is_warming & (z > threshold)
    usual = where(is_spike, mean + threshold * threshold * deviation / z, norm)
    limit = clamp(usual, high=largest)
    adapted = where(norm > limit, limit / (norm + _TORCH_EPS), 1)
    factor = where(is_warming, norm_factor(norm, largest, norm.constant(_TORCH_EPS)), adapted)

    # The warm-up takes the plain mean and variance of its norms, by Welford's method.
    weight = where(is_warming, 1 / (seen + 1.0), 1 - alpha)
    next_mean = mean + weight * (usual - mean)
    square = (usual - next_mean) * (usual - where(is_warming, mean, next_mean))
    new = {
        Guard.ZCLIP_STEPS: seen + 1,
        Guard.ZCLIP_MEAN: next_mean,
        Guard.ZCLIP_VARIANCE: variance + weight * (square - variance),
    }
    return factor, _taken_if(steps & is_informative(norm), new, state)


def adagc(norms: Symbol, steps: Symbol, state: Symbols, hyper: Symbols) -> tuple[Symbol, Symbols]:
    """The factor on each gradient, and the next statistics. `steps` says which tensors step."""
    seen, usual, eps = state[Guard.ADAGC_STEPS], state[Guard.ADAGC_NORM], hyper["clip_eps"]
    is_warming = seen < hyper["clip_warmup_steps"]

    limit = hyper["clip_lambda_rel"] * clamp(usual, low=eps)
    adapted = where(norms > limit, limit / norms, 1)
    factors = where(is_warming, norm_factor(norms, hyper["clip_norm"], eps), adapted)

    clipped = factors * norms
    least = where(equal(seen, 0) | (clipped < usual), clipped, usual)
    moved = usual + (1 - hyper["clip_beta"]) * (clipped - usual)
    new = {Guard.ADAGC_STEPS: seen + 1, Guard.ADAGC_NORM: where(is_warming, least, moved)}
    return factors, _taken_if(steps & is_informative(norms), new, state)


class SpikeWindow:
    """The last values of one quantity, in a ring whose `places` are 0, 1, 2 and so on."""

    def __init__(self, names: Window, state: Symbols, places: Symbol, length: int) -> None:
        self._names, self._state, self._places, self._length = names, state, places, length
        self._values, self._entered = state[names.values], state[names.entered]

    def is_spike(self, value: Symbol, sigmas: Symbol) -> Symbol:
        """Whether `value` stands out. Until the ring is about half full, none does."""
        is_held = self._places < self._entered
        count = clamp(self._entered, high=self._length)
        mean = total(where(is_held, self._values, 0)) / count
        offsets = where(is_held, self._values - mean, 0)
        deviation = sqrt(total(offsets * offsets) / (count - 1))
        return (count + 1 >= self._length // 2) & (value - mean > sigmas * deviation)

    def with_value(self, value: Symbol, enters: Symbol) -> Symbols:
        """The next state. A spike enters too, or a lasting rise would be skipped for ever."""
        length = self._entered.constant(self._length)
        oldest = self._entered - quotient(self._entered, length) * length
        new = {
            self._names.values: where(equal(self._places, oldest), value, self._values),
            self._names.entered: self._entered + 1,
        }
        return _taken_if(enters, new, self._state)


def _taken_if(condition: Symbol, new: Symbols, old: Symbols) -> Symbols:
    return {name: where(condition, value, old[name]) for name, value in new.items()}

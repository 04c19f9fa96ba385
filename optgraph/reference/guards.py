"""The clips and the skip of spikes in float64 NumPy. Each updates its statistics in `state`."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.contract import Guard, spike_windows
from optgraph.format.spec import Spec

Arrays: TypeAlias = Mapping[str, Array]
Number: TypeAlias = Array | float


def is_spike(spec: Spec, state: Arrays, hyper: Arrays, norm: float) -> bool:
    """Whether a step with this finite norm stands out from the last ones."""
    found = False
    for window in spike_windows(spec):
        value = norm if window == Guard.NORMS else hyper["loss"]
        entered = int(state[window.entered])
        last = state[window.values][:entered]
        if len(last) + 1 >= spec.spike_window // 2:
            found |= bool(value - last.mean() > hyper["spike_sigmas"] * last.std(ddof=1))
        if norm > 0:
            state[window.values][entered % spec.spike_window] = value
            state[window.entered][...] += 1
    return found


def clipped(
    spec: Spec, state: Arrays, hyper: Arrays, grads: Mapping[int, Array], norm: float
) -> dict[int, Array]:
    """The gradients after the clip, by their parameters' indices. `norm` is the global one."""
    if spec.clip == "value":
        return {n: np.clip(g, -hyper["clip_value"], hyper["clip_value"]) for n, g in grads.items()}
    factor: Number = _zclip(state, hyper, norm) if spec.clip == "zclip" else 1.0
    result = {}
    for index, g in grads.items():
        own_norm = np.sqrt(np.sum(g * g))
        if spec.clip == "adagc":
            factor = _adagc(state, hyper, index, own_norm)
        elif spec.clip in ("global", "tensor"):
            measured = norm if spec.clip == "global" else own_norm
            factor = np.minimum(1, hyper["clip_norm"] / (measured + hyper["clip_eps"]))
        result[index] = g * factor
    return result


def _zclip(state: Arrays, hyper: Arrays, norm: float) -> float:
    seen, mean = int(state[Guard.ZCLIP_STEPS]), state[Guard.ZCLIP_MEAN].copy()
    variance, alpha = state[Guard.ZCLIP_VARIANCE].copy(), hyper["clip_alpha"]
    if seen < hyper["clip_warmup_steps"]:
        factor: Number = np.minimum(1, hyper["clip_norm"] / (norm + 1e-6))
        variance = seen / (seen + 1) * (variance + (norm - mean) ** 2 / (seen + 1))
        mean = (seen * mean + norm) / (seen + 1)
    else:
        deviation, threshold = np.sqrt(variance), hyper["clip_z_thresh"]
        z = (norm - mean) / (deviation + hyper["clip_eps"])
        usual = mean + threshold * deviation / (z / threshold) if z > threshold else norm
        limit = np.minimum(usual, hyper["clip_norm"])
        factor = limit / (norm + 1e-6) if norm > limit else 1
        mean = alpha * mean + (1 - alpha) * usual
        variance = alpha * variance + (1 - alpha) * (usual - mean) ** 2
    if 0 < norm < math.inf:
        state[Guard.ZCLIP_STEPS][...] += 1
        state[Guard.ZCLIP_MEAN][...], state[Guard.ZCLIP_VARIANCE][...] = mean, variance
    return float(factor)


def _adagc(state: Arrays, hyper: Arrays, index: int, norm: float) -> float:
    seen, usual = state[Guard.ADAGC_STEPS][index], state[Guard.ADAGC_NORM][index]
    if seen < hyper["clip_warmup_steps"]:
        factor: Number = np.minimum(1, hyper["clip_norm"] / (norm + hyper["clip_eps"]))
        usual = min(usual, factor * norm) if seen else factor * norm
    else:
        limit = hyper["clip_lambda_rel"] * np.maximum(usual, hyper["clip_eps"])
        factor = limit / norm if norm > limit else 1
        usual = hyper["clip_beta"] * usual + (1 - hyper["clip_beta"]) * factor * norm
    if 0 < norm < math.inf:
        state[Guard.ADAGC_STEPS][index] += 1
        state[Guard.ADAGC_NORM][index] = usual
    return float(factor)

"""Cases of NVIDIA's emerging-optimizers 0.3.0. Run as a script, it stores that package's results.

The package needs Python 3.12 and Triton, so the tests read what it gave. In such an environment:

    python tests/rules/emerging.py
"""

from pathlib import Path

import numpy as np

RESULTS = Path(__file__).parent.parent / "fixtures/emerging-optimizers.npz"
SHAPES = {"wide": (5, 9), "tall": (11, 4), "square": (6, 6), "conv": (4, 2, 3, 3)}
STEPS = 6
DEEPSEEK = [[3.4445, -4.775, 2.0315]] * 8 + [[2, -1.5, 0.5]] * 2
_OURS = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.3}
_THEIRS = _OURS | {"nesterov": True, "scale_mode": "shape_scaling", "fp32_matmul_prec": "highest"}
# By name, our settings and the package's arguments that differ from those above.
_CASES = {
    "polar express": (
        {"kind": "muon", "ns_coefficients": "polar_express"},
        {"coefficient_type": "polar_express"},
    ),
    "beyond its table": (
        {"kind": "muon", "ns_coefficients": "polar_express", "ns_steps": 10},
        {"coefficient_type": "polar_express", "num_ns_steps": 10},
    ),
    "a list": (
        {"kind": "muon", "ns_coefficients": DEEPSEEK},
        {"coefficient_type": "deepseekv4", "num_ns_steps": 10},
    ),
    "normuon": ({"kind": "normuon"}, {"coefficient_type": "simple"}),
    "normuon with other settings": (
        {"kind": "normuon", "ns_coefficients": "polar_express", "nesterov": False}
        | {"adjust_lr_fn": "match_rms_adamw", "beta2": 0.5, "variance_eps": 0.06},
        {"coefficient_type": "polar_express", "nesterov": False, "scale_mode": "spectral"}
        | {"extra_scale_factor": 0.2, "beta2": 0.5, "eps": 0.06},
    ),
}
SETTINGS = {name: _OURS | ours for name, (ours, _) in _CASES.items()}


def tensors(step):
    """The gradients of a step, or for None the parameters. Their rows differ in size."""
    rng = np.random.default_rng(99 if step is None else step)
    drawn = {name: rng.standard_normal(shape) for name, shape in SHAPES.items()}
    return {
        name: np.float32(x.T * np.linspace(0.3, 2, len(x))).T.copy() for name, x in drawn.items()
    }


def _in_the_package(ours, theirs):
    import torch
    from emerging_optimizers.orthogonalized_optimizers import AdaptiveMuon, Muon

    # It takes only matrices.
    params = {name: torch.tensor(x).flatten(1) for name, x in tensors(None).items()}
    if ours["kind"] == "normuon":
        optimizer = AdaptiveMuon(params.values(), moment2_method="normuon", **_THEIRS | theirs)
    else:
        optimizer = Muon(params.values(), **_THEIRS | theirs)
    for step in range(STEPS):
        for name, grad in tensors(step).items():
            params[name].grad = torch.tensor(grad).flatten(1)
        optimizer.step()
    return {name: p.numpy().reshape(SHAPES[name]) for name, p in params.items()}


if __name__ == "__main__":
    results = {}
    for case, pair in _CASES.items():
        results |= {f"{case}: {name}": p for name, p in _in_the_package(*pair).items()}
    np.savez_compressed(RESULTS, **results)

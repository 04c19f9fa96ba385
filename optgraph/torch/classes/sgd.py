"""The class `optgraph.torch.SGD`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.format import values
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import (
    Averages,
    Clip,
    NormGroup,
    ParamGroup,
    Precision,
    SkipNonfinite,
    SkipSpikes,
)
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.hyperparameters import Scalar


class _SGDAlgorithm(Algorithm):
    def shaping_settings(self, group: ParamGroup) -> dict[str, object]:
        has_momentum = bool(group.get("momentum"))
        return {
            "momentum": 0.9 if has_momentum else 0.0,
            "nesterov": has_momentum and bool(group.get("nesterov")),
            "maximize": bool(group.get("maximize")),
        }


class SGD(DropIn):
    """Stochastic gradient descent as one fused step, with the arguments of `torch.optim.SGD`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        momentum: The decay rate of the momentum, which 0 turns off.
        dampening: The share of each gradient that the momentum leaves out.
        weight_decay: The weight decay, which is added to the gradient.
        nesterov: Use Nesterov's momentum.
        maximize: Maximise the loss.
        differentiable: Refused if it is true.
        foreach, fused: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = _SGDAlgorithm(
        optimizers.find("sgd"),
        ranges={"momentum": values.NOT_NEGATIVE, "dampening": values.number},
        marks=("momentum", "dampening"),
        first_step=("momentum_buffer", "dampening"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | None = None,
        skip_nonfinite: SkipNonfinite = None,
        in_backward: bool = False,
        norm_group: NormGroup = None,
        precision: Precision = None,
        norms: bool = False,
        clip: Clip = None,
        skip_spikes: SkipSpikes = False,
        ema: Averages = None,
    ) -> None:
        self._set_up(locals())

"""The classes `optgraph.torch.Adam` and `optgraph.torch.AdamW`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.format import torch_optim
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


class _AdamAlgorithm(Algorithm):
    def shaping_settings(self, group: ParamGroup) -> dict[str, object]:
        return torch_optim.adam_switches(group) | {"cautious": bool(group.get("cautious"))}


class Adam(DropIn):
    """Adam as one fused step, with the arguments of `torch.optim.Adam`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from 0.
        weight_decay: The weight decay, which is added to the gradient.
        amsgrad: Divide by the largest average square so far.
        maximize: Maximise the loss.
        differentiable: Refused if it is true.
        decoupled_weight_decay: Decay the weights themselves instead, as AdamW does.
        capturable: Let a CUDA graph capture a step whose numbers are tensors on the GPU.
        foreach, fused: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = _AdamAlgorithm(optimizers.find("adam"), marks=("betas",))

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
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


class AdamW(Adam):
    """AdamW as one fused step, with the arguments of `torch.optim.AdamW`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from 0.
        weight_decay: The weight decay, which is multiplied by the rate and acts on the weights.
        amsgrad: Divide by the largest average square so far.
        maximize: Maximise the loss.
        differentiable: Refused if it is true.
        capturable: Let a CUDA graph capture a step whose numbers are tensors on the GPU.
        foreach, fused: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = _AdamAlgorithm(
        optimizers.find("adamw"), fixed={"decoupled_weight_decay": True}, marks=("betas",)
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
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

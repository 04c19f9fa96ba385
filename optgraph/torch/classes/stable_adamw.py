"""The class `optgraph.torch.StableAdamW`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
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


class _StableAdamWAlgorithm(Algorithm):
    def settle_group(self, group: ParamGroup) -> None:
        if group.get("decouple_lr") and group.get("max_lr") is None:
            group["max_lr"] = float(group["lr"])

    def decay_divisor(self, group: ParamGroup) -> str | None:
        return "max_lr" if group.get("decouple_lr") else None


class StableAdamW(DropIn):
    """AdamW with update clipping as one fused step, with the arguments of `optimi.StableAdamW`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        weight_decay: The weight decay, which is multiplied by the rate and acts on the weights.
        eps: Added to the denominator, to keep it from 0.
        decouple_lr: Divide the weight decay by `max_lr`.
        max_lr: The highest rate of the schedule. By default it is `lr`.
        gradient_release: Refused if it is true. Use `in_backward` instead.
        kahan_sum, foreach, triton: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = _StableAdamWAlgorithm(
        optimizers.find("stable_adamw"), refused={"gradient_release": "use in_backward=True"}
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: float = 0.01,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        *,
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

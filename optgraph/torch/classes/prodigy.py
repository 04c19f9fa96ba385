"""The class `optgraph.torch.Prodigy`."""

import math

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.base.errors import checked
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


class _ProdigyAlgorithm(Algorithm):
    def sampling(self, group: ParamGroup) -> int:
        every = group.get("slice_p", 1)
        return 1 if every == 1 else int(checked("slice_p", every, values.POSITIVE_COUNT))


class Prodigy(DropIn):
    """Prodigy as one fused step, with the arguments of `prodigyopt.Prodigy`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: A factor of the estimated step size.
        betas: The decay rates of the averages of the gradient and of its square.
        beta3: The decay rate of the estimate. By default it is the root of the second beta.
        eps: Added to the denominator, to keep it from 0.
        weight_decay: The weight decay.
        decouple: Decay the weights themselves, and not through the gradient.
        use_bias_correction: Apply Adam's bias correction.
        safeguard_warmup: Leave the rate out of the estimate's denominator.
        d0: The first estimate of the step size.
        d_coef: A factor of each new estimate.
        growth_rate: The most by which the estimate may be multiplied in one step.
        slice_p: Estimate from only every so many elements of each tensor.
        fsdp_in_use: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = _ProdigyAlgorithm(optimizers.find("prodigy"), shown={"d": "d0"})

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1.0,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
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

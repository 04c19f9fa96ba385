"""The class `optgraph.torch.AdamWScheduleFree`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import Averages, Clip, NormGroup, Precision, SkipNonfinite, SkipSpikes
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.hyperparameters import Scalar


class AdamWScheduleFree(DropIn):
    """Schedule-free AdamW as one fused step. It follows `schedulefree.AdamWScheduleFree`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        betas: The average's share in the training weights, and the average square's decay rate.
        eps: Added to the denominator, to keep it from 0.
        weight_decay: The weight decay, which is multiplied by the rate and acts on the weights.
        warmup_steps: The steps over which the rate rises to `lr`.
        r: The power of a step's number in its weight in the average.
        weight_lr_power: The power of the rate in that weight.
        foreach: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = Algorithm(optimizers.find("schedule_free_adamw"))

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 0.0025,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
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

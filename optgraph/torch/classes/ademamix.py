"""The class `optgraph.torch.AdEMAMix`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import Averages, Clip, NormGroup, Precision, SkipNonfinite, SkipSpikes
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.hyperparameters import Scalar


class AdEMAMix(DropIn):
    """AdEMAMix as one fused step, with the settings of `optax.contrib.ademamix`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        betas: The decay rates of the fast average, the average square and the slow average.
        alpha: The weight of the slow average.
        eps: Added to the denominator, to keep it from 0.
        eps_root: Added under the square root.
        weight_decay: The weight decay, which is multiplied by the rate and acts on the weights.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = Algorithm(optimizers.find("ademamix"))

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar, Scalar] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        eps: float = 1e-8,
        eps_root: float = 0,
        weight_decay: float = 0,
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

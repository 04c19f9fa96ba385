"""The class `optgraph.torch.Lamb`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import Averages, Clip, NormGroup, Precision, SkipNonfinite, SkipSpikes
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.hyperparameters import Scalar


class Lamb(DropIn):
    """LAMB as one fused step, with the settings of `optax.lamb`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator, to keep it from 0.
        eps_root: Added under the square root.
        weight_decay: The weight decay, which joins the update before the trust ratio scales it.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = Algorithm(optimizers.find("lamb"))

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-6,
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

"""The class `optgraph.torch.CAME`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import Averages, Clip, NormGroup, Precision, SkipNonfinite, SkipSpikes
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.hyperparameters import Scalar


class CAME(DropIn):
    """CAME as one fused step, with the arguments of `came_pytorch.CAME`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        eps: Added to the gradient's square, and to the square of the update's residual.
        clip_threshold: The limit of the update's root mean square.
        betas: The decay rates of the averages of the update, of the square and of the residual.
        weight_decay: The weight decay, which is multiplied by the rate and acts on the weights.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = Algorithm(optimizers.find("came"), needs_named_state=True)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 2e-4,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[Scalar, Scalar, Scalar] = (0.9, 0.999, 0.9999),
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

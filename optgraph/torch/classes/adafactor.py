"""The class `optgraph.torch.Adafactor`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import Averages, Clip, NormGroup, Precision, SkipNonfinite, SkipSpikes
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.hyperparameters import Scalar


class Adafactor(DropIn):
    """Adafactor as one fused step, with the arguments of `torch.optim.Adafactor`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The limit of the relative step size.
        beta2_decay: The power of the step's number that gives the newest square's share.
        eps: The least root of a variance, and the least scale of a parameter.
        d: The limit of the update's root mean square.
        weight_decay: The weight decay, which is multiplied by the rate and acts on the weights.
        maximize: Maximise the loss.
        foreach: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = Algorithm(optimizers.find("adafactor"), marks=("beta2_decay",))

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 0.01,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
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

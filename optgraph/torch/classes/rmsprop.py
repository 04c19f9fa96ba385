"""The class `optgraph.torch.RMSprop`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.format import values
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import Averages, Clip, NormGroup, Precision, SkipNonfinite, SkipSpikes
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.hyperparameters import Scalar


class RMSprop(DropIn):
    """RMSprop as one fused step, with the arguments of `torch.optim.RMSprop`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        alpha: The decay rate of the average square.
        eps: Added to the denominator, to keep it from 0.
        weight_decay: The weight decay, which is added to the gradient.
        momentum: The decay rate of the momentum, which 0 turns off.
        centered: Divide by the variance instead of the mean square.
        maximize: Maximise the loss.
        differentiable: Refused if it is true.
        capturable: Let a CUDA graph capture a step whose numbers are tensors on the GPU.
        foreach: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = Algorithm(optimizers.find("rmsprop"), ranges={"momentum": values.NOT_NEGATIVE})

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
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

"""The class `optgraph.torch.Lion`."""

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


class _LionAlgorithm(Algorithm):
    def settle_group(self, group: ParamGroup) -> None:
        if group.get("decoupled_weight_decay") and "init_lr" not in group:
            group["init_lr"] = float(group["lr"])

    def decay_divisor(self, group: ParamGroup) -> str | None:
        return "init_lr" if group.get("decoupled_weight_decay") else None


class Lion(DropIn):
    """Lion as one fused step, with the arguments of `lion_pytorch.Lion`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        betas: The momentum's share in the update, and its decay rate.
        weight_decay: The weight decay, which is multiplied by the rate and acts on the weights.
        decoupled_weight_decay: Divide the weight decay by the first learning rate.
        use_triton: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = _LionAlgorithm(optimizers.find("lion"), needs_step=False)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-4,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: float = 0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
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

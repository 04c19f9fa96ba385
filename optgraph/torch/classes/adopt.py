"""The class `optgraph.torch.Adopt`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.format.spec import Rule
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


class _AdoptAlgorithm(Algorithm):
    """A group turns the clipping off with None, and a manifest with "off"."""

    def shaping_settings(self, group: ParamGroup) -> dict[str, object]:
        settings = super().shaping_settings(group)
        if settings["clip_exp"] is None:
            settings["clip_exp"] = "off"
        return settings

    def group_switches(self, rule: Rule) -> dict[str, object]:
        switches = super().group_switches(rule)
        if switches["clip_exp"] == "off":
            switches["clip_exp"] = None
        return switches

    def settle_group(self, group: ParamGroup) -> None:
        # The constructor's defaults come here first, so as in timm all groups get its rate.
        if "max_lr_snapshot" not in group and group["lr"] > 0:
            group["max_lr_snapshot"] = float(group["lr"])


class Adopt(DropIn):
    """ADOPT as one fused step, with the arguments of `timm.optim.Adopt`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        betas: The decay rates of the averages of the normalised gradient and of the square.
        eps: The least number by which a gradient is divided.
        clip_exp: The power of the step's number that bounds the normalised gradient, or None.
        weight_decay: The weight decay, which is added to the gradient.
        decoupled: Decay the weights themselves instead, as AdamW does.
        corrected_weight_decay: Multiply a decoupled decay by the present rate's share of `lr`.
        caution: Step only where the momentum and the gradient agree in sign.
        maximize: Maximise the loss.
        differentiable: Refused if it is true.
        capturable: Let a CUDA graph capture a step whose numbers are tensors on the GPU.
        foreach: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = _AdoptAlgorithm(optimizers.find("adopt"), needs_named_state=True)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.9999),
        eps: float = 1e-6,
        clip_exp: float | None = 0.333,
        weight_decay: float = 0,
        decoupled: bool = False,
        corrected_weight_decay: bool = False,
        *,
        caution: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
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

"""The class `optgraph.torch.SparseAdam`."""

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

_USE_ADAM = "use Adam or AdamW"


class _SparseAdamAlgorithm(Algorithm):
    def shaping_settings(self, group: ParamGroup) -> dict[str, object]:
        return self.definition.conventions["torch"] | {"maximize": bool(group.get("maximize"))}


class SparseAdam(DropIn):
    """Adam for embedding tables, with the arguments of `torch.optim.SparseAdam`.

    A sparse gradient steps only the rows that it names. Unlike torch's class, this one takes dense
    gradients too, so one optimizer and one clip can serve a whole model.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Added to the denominator before its bias is corrected, to keep it from 0.
        maximize: Maximise the loss.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = _SparseAdamAlgorithm(
        optimizers.find("sparse_adam"),
        refused=dict.fromkeys(("weight_decay", "amsgrad", "cautious"), _USE_ADAM),
        marks=("betas",),
        saves_step_as_int=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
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

"""The class `optgraph.torch.SOAP`."""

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


class _SoapAlgorithm(Algorithm):
    def settle_group(self, group: ParamGroup) -> None:
        self.make_switches_plain(group, ["max_precondition_dim", "split_rows"])


class SOAP(DropIn):
    """SOAP as one fused step, with the arguments of `pytorch_optimizer.SOAP`.

    A tensor of more than two axes is one matrix, [first axis, the rest], where that class gives
    each axis a factor.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`, and
            `split_rows`, `batch_axes` and `cautious`.
        lr: The learning rate.
        betas: The decay rates of the averages of the turned gradient and of its square.
        shampoo_beta: The decay rate of the factors. By default it is the second beta.
        weight_decay: The weight decay, which is multiplied by the rate and acts on the weights.
        precondition_frequency: The number of steps from one basis to the next.
        max_precondition_dim: The longest axis that has a factor.
        merge_dims: Refused if it is true.
        precondition_1d: Give a vector a factor too.
        correct_bias: Correct the bias of Adam's averages.
        normalize_gradient: Divide each matrix's update by its root mean square.
        data_format: Refused unless it is "channels_first".
        eps: Added to the denominator, to keep it from 0.
        maximize: Maximise the loss.
        kl: Whiten each factor's gradients by the other factor, as KL-SOAP does.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = _SoapAlgorithm(
        optimizers.find("soap"),
        refused={
            "merge_dims": "all axes but the first are merged already",
            "data_format": "a weight may have any order in memory",
        },
        needs_named_state=True,
    )

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 3e-3,
        betas: tuple[Scalar, Scalar] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        correct_bias: bool = True,
        normalize_gradient: bool = False,
        data_format: str = "channels_first",
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        kl: bool = False,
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

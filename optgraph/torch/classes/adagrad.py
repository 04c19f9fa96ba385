"""The class `optgraph.torch.Adagrad`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.torch.algorithm import Algorithm
from optgraph.torch.aliases import Averages, Clip, NormGroup, Precision, SkipNonfinite, SkipSpikes
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.hyperparameters import Scalar


class Adagrad(DropIn):
    """Adagrad as one fused step, with the arguments of `torch.optim.Adagrad`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`.
        lr: The learning rate.
        lr_decay: The rate is divided by 1 plus this for each earlier step.
        weight_decay: The weight decay, which is added to the gradient.
        initial_accumulator_value: Where the sum of squares starts.
        eps: Added to the denominator, to keep it from 0.
        maximize: Maximise the loss.
        differentiable: Refused if it is true.
        foreach, fused: Accepted, and without effect.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = Algorithm(optimizers.find("adagrad"), starts={"sum": "initial_accumulator_value"})

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 0.01,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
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

    def share_memory(self) -> None:
        """Move the sums to shared memory, for processes that train one model together."""
        for state in self.state.values():
            if "sum" in state:
                state["sum"].share_memory_()

"""The class `optgraph.torch.NorMuon`."""

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.torch.aliases import Averages, Clip, NormGroup, Precision, SkipNonfinite, SkipSpikes
from optgraph.torch.classes.muon import Coefficients, MuonAlgorithm
from optgraph.torch.drop_in import DropIn
from optgraph.torch.groups.hyperparameters import Scalar


class NorMuon(DropIn):
    """Muon with a second moment for each neuron, as one fused step. It has Muon's arguments.

    Its update is that of `emerging_optimizers.orthogonalized_optimizers.AdaptiveMuon` with
    `moment2_method="normuon"`.

    Args:
        params, lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps: As for `Muon`.
        adjust_lr_fn: As for `Muon`.
        beta2: The decay rate of the average of each row's or column's mean square.
        variance_eps: The least such average by whose root the update is divided.
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = MuonAlgorithm(optimizers.find("normuon"), needs_named_state=True)

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        beta2: float = 0.95,
        variance_eps: float = 1e-8,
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

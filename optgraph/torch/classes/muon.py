"""The class `optgraph.torch.Muon`."""

from collections.abc import Sequence
from typing import TypeAlias

from torch.optim.optimizer import ParamsT

from optgraph import optimizers
from optgraph.base.errors import OptgraphError, checked
from optgraph.format import values
from optgraph.language.steps import is_table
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

Coefficients: TypeAlias = Sequence[float] | Sequence[Sequence[float]] | str
_COEFFICIENTS = "ns_coefficients"


class MuonAlgorithm(Algorithm):
    """Muon or a variant of it. A table of coefficients shapes the graph, and a triple does not."""

    def holds_numbers(self, group: ParamGroup, key: str) -> bool:
        return key in group and not (key == _COEFFICIENTS and is_table(group[key]))

    def shaping_settings(self, group: ParamGroup) -> dict[str, object]:
        if not group.get("use_muon", True):
            raise OptgraphError(
                f'{self.name} does not support use_muon=False; give "kind": "adamw"'
            )
        settings = super().shaping_settings(group)
        if is_table(table := group.get(_COEFFICIENTS)):
            read = self.definition.settings[_COEFFICIENTS].read
            settings[_COEFFICIENTS] = checked(_COEFFICIENTS, table, read)
        return settings

    def settle_group(self, group: ParamGroup) -> None:
        tables = [_COEFFICIENTS] if is_table(group.get(_COEFFICIENTS)) else []
        self.make_switches_plain(group, ["split_rows", *tables])


class Muon(DropIn):
    """Muon as one fused step, with the arguments of `torch.optim.Muon`.

    Args:
        params: The parameters, or groups of them. A group may have its own `kind`, and
            `split_rows`, `batch_axes` and `cautious`.
        lr: The learning rate.
        weight_decay: The weight decay, which is multiplied by the rate and acts on the weights.
        momentum: The decay rate of the momentum.
        nesterov: Use Nesterov's momentum.
        ns_coefficients: The three coefficients of the Newton-Schulz iteration, a list with such a
            triple for each iteration, or "polar_express".
        eps: The least norm by which a matrix is divided.
        ns_steps: The number of Newton-Schulz iterations, unless a list gives it.
        adjust_lr_fn: How a shape scales the rate: "original" (the default) or "match_rms_adamw".
        max_grad_norm, ema_decay, skip_nonfinite, in_backward, norm_group, precision, norms, clip,
            skip_spikes, ema: As for every class. See `help(optgraph.torch)`.
    """

    _ALGORITHM = MuonAlgorithm(
        optimizers.find("muon"),
        ranges={"momentum": values.NOT_NEGATIVE},
        marks=("ns_steps",),
        needs_step=False,
    )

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

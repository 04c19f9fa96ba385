"""Each tensor's norms, as entries for a trainer's log."""

from torch import nn

from optgraph.torch.groups.members import parameter_names, parameters_of
from optgraph.torch.optimizer import FusedOptimizer


def norms_to_log(optimizer: FusedOptimizer, model: nn.Module) -> dict[str, float]:
    """Returns such as `grad_norm/fc.weight` for the last step, or nothing without `norms`."""
    norms = optimizer.report and optimizer.report.norms
    if not norms:
        return {}
    # An optimizer that was given bare parameters knows only their numbers.
    in_model = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = optimizer.param_groups
    held = zip(parameter_names(groups), parameters_of(groups), strict=True)
    names = {own: in_model.get(id(parameter), own) for own, parameter in held}
    return {
        f"{kind}_norm/{names.get(own, own)}": norm
        for own, three in norms.items()
        for kind, norm in three._asdict().items()
    }

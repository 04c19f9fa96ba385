"""Where the first release's pickles of `optgraph.torch.Optimizer` look for these classes."""

from typing import Any

from optgraph.format import spec
from optgraph.format.spec import Group, Parameter, Running, Spec, Tensor

__all__ = ["Group", "Parameter", "Rule", "Running", "Spec", "Tensor"]


class Rule(spec.Rule):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """The switches were fields."""
        switches = {key: x for key, x in state.items() if key not in spec.Rule.__annotations__}
        fields = {key: x for key, x in state.items() if key not in switches}
        vars(self).update({"switches": switches, "scalars": ()} | fields)

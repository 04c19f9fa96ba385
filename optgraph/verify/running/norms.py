"""Judge a step's reported norms by the weights that the same step has made.

The weights are checked on their own. An error that is allowed in them, such as one at a jump of
their rule, would otherwise count again in their norms.
"""

from collections.abc import Mapping

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.format.contract import NO_NORM, Norms, Role, tensor_name
from optgraph.verify.graphs.interface import Interface
from optgraph.verify.running.packed import LossyValues
from optgraph.verify.tolerances import TOLERANCES

OF_WEIGHTS = (Norms.UPDATE, Norms.PARAM)


@np.errstate(all="ignore")
def of_weights(
    interface: Interface,
    before: Mapping[str, Array],
    after: Mapping[str, Array],
    expected: Mapping[str, Array],
) -> dict[str, Array]:
    """The reports `OF_WEIGHTS`, from decoded values. `expected` says which tensors have stepped."""
    norms = {name: expected[name].copy() for name in OF_WEIGHTS}
    for index, owner in enumerate(interface.tensors):
        master = tensor_name("master", owner)
        name = master if master in before else Role.PARAM.of(owner)
        # An empty tensor may have no output.
        if name in after and expected[Norms.PARAM][index] != NO_NORM:
            old, new = (x[name].astype(np.float64) for x in (before, after))
            norms[Norms.UPDATE][index] = np.linalg.norm(np.where(new == old, 0, new - old))
            norms[Norms.PARAM][index] = np.linalg.norm(new)
    return norms


def tolerance_of(interface: Interface, lossy: LossyValues) -> float:
    """Relative to the largest weight's norm. A split weight's are taken before it is rounded."""
    of_codecs = (lossy.tolerance(Role.PARAM.of(owner)) for owner in interface.tensors)
    return max(TOLERANCES["float32"], *of_codecs)

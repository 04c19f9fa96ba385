"""Move weights between the point that a rule trains at and the one that it is evaluated at."""

from collections.abc import Sequence

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.compiler.codecs.definition import Codec
from optgraph.runtime.arrays import recoding

IN_EVAL_MODE = "cannot step in eval() mode, where the weights are the average; call train() first"


def interpolate(codec: Codec, stored: Sequence[Array], towards: Array, share: float) -> None:
    """In place. `stored` are the weight and its codec's parts."""
    shape, parts = stored[0].shape, list(map(recoding.elements_of, stored))
    weights = recoding.decoding(codec.decode_array, codec, parts, shape, ())
    target = recoding.elements_of(towards)

    def moved(start: int, stop: int) -> Array:
        old = weights(start, stop).astype(np.float64)
        goal = target(start, stop)
        # An infinite weight stays as it is.
        distance = np.subtract(goal, old, out=np.zeros_like(old), where=~np.isinf(old))
        new: Array = old + share * distance
        return new

    recoding.encode_into(stored, codec, stored[0].dtype.name, moved, shape, ())

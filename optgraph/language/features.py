"""Products of a constant matrix with each element's features, as a learned rule takes them."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from optgraph.base.errors import OptgraphError
from optgraph.language import symbolic
from optgraph.language.function import as_tensor
from optgraph.language.symbolic import Symbol, Tracing


def matmul(weights: npt.ArrayLike, features: Sequence[Symbol | float]) -> list[Symbol]:
    """A constant matrix [outputs, features] times each element's features, scalars among them."""
    matrix = np.asarray(weights, np.float64)
    like = next((x for x in features if isinstance(x, Symbol) and x.is_tensor), None)
    if getattr(like, "extent", None):
        raise OptgraphError("matmul is for a flat rule's features; multiply matrices with @")
    if like is None or matrix.shape[1:] != (len(features),):
        raise OptgraphError(
            f"matmul needs a feature for each column of {list(matrix.shape)}, and one tensor"
        )
    spread = [as_tensor(x, symbolic.floating(like)) for x in features]
    if Tracing.of(like).purpose == "step":
        return [functools.reduce(operator.add, map(operator.mul, spread, row)) for row in matrix]
    product = symbolic.apply("MatMul", like.constant(matrix, "float64"), symbolic.stack(spread))
    return symbolic.unstack(product, len(matrix))

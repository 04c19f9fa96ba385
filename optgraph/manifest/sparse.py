"""Which tensors can take a gradient that names rows."""

from optgraph import optimizers
from optgraph.base.errors import OptgraphError
from optgraph.format.spec import BLOCK, Parameter, Spec

# A row's position among the named ones is an int32.
_MOST_ROWS = 2**31 - 1


def require_sparse_fits(spec: Spec) -> None:
    """Raise if one of the step's sparse tensors cannot step some of its rows alone."""
    for parameter in spec.parameters:
        if parameter.is_sparse and (obstacle := obstacle_to_rows(spec, parameter)):
            raise OptgraphError(f"{parameter.name!r} cannot take a sparse gradient: {obstacle}")


def obstacle_to_rows(spec: Spec, parameter: Parameter) -> str | None:
    """Why a tensor cannot step some of its rows alone, or None if it can."""
    rule = spec.groups[parameter.group].rule
    if rule is None:
        return "there is no optimizer"
    definition = optimizers.of_rule(rule)
    if parameter.matrices or definition.sums_in(rule) or rule.sums_all:
        reason = "sees it as a matrix" if parameter.matrices else "takes sums over whole tensors"
        return (
            f"the rule {definition.name} {reason}; put it in a group whose rule takes each "
            "element alone, such as adam, adagrad or sgd, or give it a dense gradient"
        )
    if not parameter.shape:
        return "it has no axes, and so no rows"
    if parameter.shape[0] > _MOST_ROWS:
        return f"it has over {_MOST_ROWS:,} rows"
    if parameter.has_blocks and parameter.row_length % BLOCK:
        return (
            f"8-bit state has a scale for each {BLOCK} elements, and its rows of "
            f"{parameter.row_length} would share scales; give its group `moments: bfloat16`"
        )
    return None

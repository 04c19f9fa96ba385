"""Running statistics, such as BatchNorm's: r = r + a (mean over replicas - r).

`a` is the momentum, or 1 / n on the nth update for the cumulative average.
"""

from optgraph.compiler.rules.clip import sum_of_squares
from optgraph.compiler.rules.ema import blend
from optgraph.language.symbolic import Symbol, clamp, is_finite, sum_rows, where

# More than there can be replicas, and a power of two, by which scaling is exact.
_HEADROOM = 2.0**32


def replica_squares(*, stat: Symbol) -> dict[str, Symbol]:
    """A number that is finite exactly if the replicas are, short of overflow in float64."""
    return sum_of_squares(x=sum_rows(stat.astype("float64")))


def running_average(*, r: Symbol, stat: Symbol, replicas: Symbol, a: Symbol) -> dict[str, Symbol]:
    """The next value of the statistic `r`, which takes in the replicas' mean with weight `a`."""
    # Not ReduceMean: runtimes disagree on the mean of no rows.
    stat, n = stat.astype(r.dtype), clamp(replicas.astype("float64"), low=1)
    total = sum_rows(stat)
    # Two masks of the lowest finite number have a mean, though their sum overflows.
    mean = where(is_finite(total), total / n, sum_rows(stat / _HEADROOM) / n * _HEADROOM)
    return {"r": where(a >= 1, mean, blend(r, mean, a))}

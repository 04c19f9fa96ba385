"""Which elements of a table a step writes. `named` is true in the rows that the gradient names."""

from optgraph.language.symbolic import Operand, Symbol, clamp, equal, where


def named_rows(*, active: Symbol, named: Symbol, t: Symbol | None = None) -> dict[str, Symbol]:
    """Where a value is written: in the named rows. With `t`, in all rows at the first step."""
    return {"written": active & (named if t is None else named | equal(t, 1))}


def start_other_rows(
    start: float | str,
    *,
    named: Symbol,
    new: Symbol,
    old: Symbol,
    p: Symbol,
    least: Symbol | None = None,
) -> dict[str, Symbol]:
    """A state after the first step: the rule's result in the named rows, and else its start.

    The rule gives a state its start only when `step` is 1, which a row that is named later misses.
    """
    first: Operand = p if isinstance(start, str) else start
    if least is not None:
        first = clamp(old, low=least)
    return {"moment": where(named, new, first)}

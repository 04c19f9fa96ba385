"""What a graph computes for one element, as expressions in which equal parts are one object."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from optgraph.format import contract

COMMUTATIVE = ("Add", "Mul", "Sum", "And", "Or", "Xor", "Equal", "Max", "Min")


class Leaf(NamedTuple):
    """One number that a graph is given."""

    input: str
    # The tensor, group or running state that an entry of a small vector belongs to.
    entry: str | None = None
    default: float | None = None

    def __str__(self) -> str:
        return self.input if self.entry is None else f"{self.input}[{self.entry}]"


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Expr:
    """An element-wise ONNX operator, or one of these:

    Leaf, Constant  the payload is a `Leaf`, or the number
    Sum             of any number of scalars
    Total           the sum over a tensor's elements; the payload is its grid (see `grids.py`)
    Rows            the sum over a statistic's replicas; the second argument is their count
    Stochastic      a rounding of `rounding.py`, with its arguments; the payload is the dtype
    Across          work that moves values between places; the payload is an `Across`
    Any other function of `primitives.py`, by its name
    """

    op: str
    args: tuple["Expr", ...]
    dtype: str
    payload: Any
    # Higher than that of every argument.
    number: int
    # Whether it has a value for each element of a tensor.
    is_tensor: bool


class Expressions:
    """The table of all expressions. It makes each one once, so equal ones are the same object."""

    def __init__(self) -> None:
        self._known: dict[object, Expr] = {}

    def make(self, op: str, args: Iterable[Expr], dtype: str, payload: Any = None) -> Expr:
        args = tuple(args)
        if op in COMMUTATIVE:
            args = tuple(sorted(args, key=lambda arg: arg.number))
        # A constant goes by its text, so that a NaN equals itself.
        key = (op, args, dtype, repr(payload) if op == "Constant" else payload)
        if key not in self._known:
            is_tensor = op not in ("Sum", "Total") and any(arg.is_tensor for arg in args)
            is_tensor |= op == "Leaf" and contract.is_tensor(payload.input)
            self._known[key] = Expr(op, args, dtype, payload, len(self._known), is_tensor)
        return self._known[key]

    def sums(self) -> list[Expr]:
        """All sums of scalars, such as that over the tensors' squared norms."""
        return [expr for expr in self._known.values() if expr.op == "Sum"]

    def whole_constants(self) -> set[int]:
        """The constants that a step counter might be compared with."""
        numbers = (expr.payload for expr in self._known.values() if expr.op == "Constant")
        return {int(x) for x in numbers if 0 <= x < 2**30 and x == int(x)}

    def constant(self, value: float, dtype: str) -> Expr:
        return self.make("Constant", (), dtype, value if isinstance(value, int) else float(value))


def dependencies(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """`roots` and all that they are computed from, arguments first.

    An expression in `known` is listed, but its arguments are not followed.
    """
    found, waiting = set(), list(roots)
    while waiting:
        expr = waiting.pop()
        if expr not in found:
            found.add(expr)
            if expr not in known:
                waiting += expr.args
    return sorted(found, key=lambda expr: expr.number)

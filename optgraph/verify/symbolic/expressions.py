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
    def __init__(self) -> None:
        self._known: dict[object, Expr] = {}

    def make(self, op: str, args: Iterable[Expr], dtype: str, payload: Any = None) -> Expr:
        args = tuple(args)
        if op in COMMUTATIVE:
            args = tuple(sorted(args, key=lambda arg: arg.number))
        # By its text, so that a NaN equals itself.
        key = (op, args, dtype, repr(payload) if op == "Constant" else payload)
        if key not in self._known:
            is_tensor = op not in ("Sum", "Total") and any(arg.is_tensor for arg in args)
            is_tensor |= op == "Leaf" and contract.is_tensor(payload.input)
            self._known[key] = Expr(op, args, dtype, payload, len(self._known), is_tensor)
        return self._known[key]

    def sums(self) -> list[Expr]:
        return [expr for expr in self._known.values() if expr.op == "Sum"]

    def whole_constants(self) -> set[int]:
        numbers = (expr.payload for expr in self._known.values() if expr.op == "Constant")
        return {int(x) for x in numbers if 0 <= x < 2**30 and x == int(x)}

    def constant(self, value: Any, dtype: str) -> Expr:
        return self.make("Constant", (), dtype, value if isinstance(value, int) else float(value))


def cone(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """What `roots` are computed from, arguments first, down to and including `known` parts."""
    found, waiting = set(), list(roots)
    while waiting:
        if (expr := waiting.pop()) not in found:
            found.add(expr)
            waiting += () if expr in known else expr.args
    return sorted(found, key=lambda expr: expr.number)

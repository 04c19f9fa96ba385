"""Which tensors' outputs are the same expressions but for the tensor's name."""

from collections.abc import Hashable, Iterable, Sequence

from optgraph.format import contract
from optgraph.verify.symbolic.expressions import Expr, cone


class Patterns:
    def __init__(self, sums: Iterable[Expr]) -> None:
        """A sum over tensors is walked once, and each tensor keeps its own terms of it."""
        self._sums = dict.fromkeys(sums)
        self._terms: dict[str | None, list[tuple[Expr, Expr]]] = {}
        for total in self._sums:
            for term in total.args:
                for owner in set(map(_owner, cone([term], self._sums))) - {None}:
                    self._terms.setdefault(owner, []).append((total, term))

    def of(self, owner: str, roots: Sequence[Expr]) -> Hashable:
        """Equal for two tensors only if swapping them swaps their roots, and changes no sum."""
        terms = self._terms.get(owner, [])
        numbers: dict[Expr, int] = {}
        pattern: list[Hashable] = []
        for expr in cone([*roots, *(term for _, term in terms)], self._sums):
            if _owner(expr) == owner and contract.is_tensor(expr.payload.input):
                part: Hashable = contract.key_of(expr.payload.input), expr.payload.entry, expr.dtype
            elif _owner(expr) == owner:
                part = expr.payload.input, expr.payload.default, expr.dtype
            elif expr not in self._sums and any(arg in numbers for arg in expr.args):
                args = [numbers.get(arg, arg) for arg in expr.args]
                part = expr.op, expr.dtype, expr.payload, *args
            else:
                continue
            numbers[expr] = len(pattern)
            pattern.append(part)
        own_terms = ((total, numbers[term]) for total, term in terms)
        return (*pattern, *own_terms, *(numbers.get(root, root) for root in roots))


def _owner(expr: Expr) -> str | None:
    """Of a leaf that belongs to one tensor. A hyperparameter's entry belongs to a group."""
    if expr.op != "Leaf" or contract.role_of(name := expr.payload.input) is contract.Role.HYPER:
        return None
    return contract.owner_of(name) if contract.is_tensor(name) else expr.payload.entry

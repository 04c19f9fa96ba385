"""Find the tensors whose outputs are the same expressions, apart from the tensor's name."""

from collections.abc import Hashable, Iterable, Sequence

from optgraph.format import contract
from optgraph.verify.symbolic.expressions import Expr, Leaf, dependencies


class Patterns:
    """Gives each tensor's expressions a key, so that tensors with equal keys share one proof."""

    def __init__(self, sums: Iterable[Expr]) -> None:
        """`sums` are the sums over all tensors.

        Each tensor's terms in them are found once, here.
        """
        self._sums = dict.fromkeys(sums)
        self._terms: dict[str | None, list[tuple[Expr, Expr]]] = {}
        for total in self._sums:
            for term in total.args:
                for owner in set(map(_owner, dependencies([term], self._sums))) - {None}:
                    self._terms.setdefault(owner, []).append((total, term))

    def of(self, owner: str, roots: Sequence[Expr]) -> Hashable:
        """The key of the tensor `owner`, whose outputs are `roots`.

        Two keys are equal only if swapping the two tensors swaps their roots and changes no sum.
        """
        terms = self._terms.get(owner, [])
        numbers: dict[Expr, int] = {}
        pattern: list[Hashable] = []
        for expr in dependencies([*roots, *(term for _, term in terms)], self._sums):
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
    """The tensor that a leaf belongs to, if any. A hyperparameter's entry is a group's."""
    if expr.op != "Leaf":
        return None
    leaf: Leaf = expr.payload
    if contract.role_of(leaf.input) is contract.Role.HYPER:
        return None
    return contract.owner_of(leaf.input) if contract.is_tensor(leaf.input) else leaf.entry

"""Which tensors' outputs are the same expressions but for the tensor's name."""

from collections.abc import Hashable, Sequence

from optgraph.format import contract
from optgraph.verify.expressions import Expr, cone


class Patterns:
    def __init__(self) -> None:
        # Sums over several tensors, whose terms need not be walked again.
        self._shared = set[Expr]()

    def of(self, owner: str, roots: Sequence[Expr]) -> Hashable:
        """Equal for two tensors just if the one's roots become the other's by renaming it.

        What also depends on another tensor, or on none, must be the very same.
        """
        numbers: dict[Expr, int] = {}
        pattern: list[Hashable] = []
        for expr in self._in_order(roots):
            leaf = expr.payload if expr.op == "Leaf" else None
            if leaf and contract.is_tensor(leaf.input) and contract.owner_of(leaf.input) == owner:
                part: Hashable = contract.key_of(leaf.input), leaf.entry, expr.dtype
            elif (
                leaf
                and leaf.entry == owner
                and not leaf.input.startswith(contract.Role.HYPER.of(""))
            ):
                part = leaf.input, leaf.default, expr.dtype
            elif expr not in self._shared and any(arg in numbers for arg in expr.args):
                args = [numbers.get(arg, arg) for arg in expr.args]
                part = expr.op, expr.dtype, expr.payload, *args
            else:
                continue
            numbers[expr] = len(pattern)
            pattern.append(part)
        return (*pattern, *(numbers.get(root, root) for root in roots))

    def _in_order(self, roots: Sequence[Expr]) -> list[Expr]:
        found = cone(roots, self._shared)
        if sums := [x for x in found if x.op == "Sum" and x not in self._shared]:
            self._shared.update(sums)
            return cone(roots, self._shared)
        return found

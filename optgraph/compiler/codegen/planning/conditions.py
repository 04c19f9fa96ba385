"""Find the steps on which each term of a matrix rule is needed.

To ONNX, `custom.when(due, lambda: qr(a @ b), q)` is a plain Where. The product and the
decomposition are read only through its first branch, so their stages run only while `due` holds.
"""

from collections.abc import Sequence
from typing import NamedTuple

from optgraph.base.linear_algebra import ROUTINES
from optgraph.compiler.codegen.planning.terms import PRODUCT, Term


class Condition(NamedTuple):
    """A scalar flag, and the value that it must have."""

    flag: Term
    value: bool


def conditions_of(
    results: Sequence[Term], live: Sequence[Term]
) -> dict[Term, tuple[Condition, ...]]:
    """For each of the `live` terms, some conditions without which no result depends on it.

    Only those that spare a product or a decomposition are kept. Others are not worth a test.
    """
    needs: dict[Term, frozenset[Condition]] = dict.fromkeys(results, frozenset())
    for term in reversed(live):
        for place, operand in enumerate(term.inputs):
            here = needs[term]
            if term.op == "Where" and place > 0 and term.inputs[0].is_flag:
                here |= {Condition(term.inputs[0], place == 1)}
            needs[operand] = needs.get(operand, here) & here
    useful = {x for term in live if term.op in (PRODUCT, *ROUTINES) for x in needs[term]}
    return {
        term: tuple(sorted(needs[term] & useful, key=lambda x: (x.flag.number, x.value)))
        for term in live
    }

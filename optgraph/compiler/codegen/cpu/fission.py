"""A sweep in two passes over a few elements: up to its divisions, and then the rest.

A core looks only so many operations ahead. Where rounding makes one element's chain long, that is
too few to overlap it with the next one's root and division.
"""

from dataclasses import replace

from optgraph.compiler.codegen.emitter import Emitter, Expr
from optgraph.compiler.codegen.lowering.blocks import StackValues
from optgraph.compiler.codegen.lowering.elements import Case, Operands
from optgraph.compiler.codegen.planning.function import STOCHASTIC

_MOST_BETWEEN = 4


def values_between(case: Case, operands: Operands) -> list[str]:
    """What the first pass would leave for the second. Empty where two passes do not pay."""
    nodes, varying = case.body.nodes, set(operands.tensors)
    for name, node in nodes.items():
        if name not in case.body.sums and varying.intersection(map(case.source, node.inputs)):
            varying.add(name)

    def reached(roots: list[str], ends: set[str]) -> set[str]:
        """The varying values that `roots` come from, without going past `ends`."""
        found = set[str]()
        while roots:
            name = case.source(roots.pop())
            if name in nodes and name in varying and name not in found:
                found.add(name)
                if name not in ends:
                    roots += nodes[name].inputs
        return found

    stored = list(case.stores().values())
    needed = reached(stored.copy(), set())
    early = reached([name for name in needed if nodes[name].op == "Div"], set())
    between = sorted(reached(stored, early) & early)
    is_long = any(nodes[name].op == STOCHASTIC for name in needed)
    is_plain = all(case.types[name].dtype == "float32" for name in between)
    return between if is_long and is_plain and len(between) <= _MOST_BETWEEN else []


def passes(
    emitter: Emitter, case: Case, operands: Operands, first: Expr, length: int
) -> list[tuple[Case, Operands]]:
    """The work of each pass over `length` elements from `first`. There is one where two do not pay.

    The first of two writes only to the stack.
    """
    names = values_between(case, operands)
    if not names:
        return [(case, operands)]
    on_stack = {name: StackValues(emitter, first, "float32", length) for name in names}
    targets = {f"{name} between": values for name, values in on_stack.items()}
    early = replace(case, only=dict(zip(targets, names, strict=True)))
    return [
        (early, replace(operands, tensors=operands.tensors | targets)),
        (case, replace(operands, tensors=operands.tensors | on_stack)),
    ]

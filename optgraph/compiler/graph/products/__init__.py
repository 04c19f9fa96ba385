"""Choose the order of a matrix rule's products from the shape of its tensor.

For a matrix of 30,000 by 400, `(x @ x.T) @ x` takes 75 times the work of `x @ (x.T @ x)`. Lengths
are not compiled in, but tall and wide tensors get graphs of their own, and that is enough to
choose. Each rewrite is exact over the reals. A rule that is already in the best order is unchanged.
"""

from collections.abc import Iterable, Mapping

from optgraph.compiler.graph.products.chains import reorder_chains
from optgraph.compiler.graph.products.large_squares import avoid_large_squares
from optgraph.compiler.graph.products.trace import Trace
from optgraph.language.symbolic import Symbol


def order_products(
    results: Mapping[str, Symbol], arguments: Iterable[Symbol], is_tall: bool
) -> dict[str, Symbol]:
    """A traced rule's results, computed with its products in the cheapest order.

    The nodes that are no longer needed stay in the graph, for the passes to remove.

    Args:
        results: What the rule returned.
        arguments: The symbols that it was given.
        is_tall: Whether its tensor has more rows than columns.
    """
    given, ordered = list(arguments), dict(results)
    for rewrite in (avoid_large_squares, reorder_chains):
        trace = Trace(ordered, given, is_tall)
        rewrite(trace)
        ordered = trace.finish()
    return ordered

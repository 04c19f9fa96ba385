"""Updates that are too small for a normal float32, at full speed and with the same bits.

While a moment decays to 0, its product with the rate is subnormal for some dozens of steps. Intel's
CPUs take over 100 cycles for such a product, but none extra to round a float64 to it, or to add it.
"""

from collections.abc import Callable

from tvm import tirx

from optgraph.compiler.codegen.emitter import Emitter, Value, broadcast_lanes, literal, machine_type
from optgraph.compiler.codegen.planning.function import STOCHASTIC, Body
from optgraph.compiler.ir.primitives import PACKINGS

# Above this, the product with any rate over 1.5e-8 is normal.
_SMALL = 2.0**-100
# Beyond this they are a learned rule's weights, and a branch for each would slow compiling.
_MOST_UPDATES = 4


def find_updates(body: Body, source: Callable[[str], str]) -> frozenset[str]:
    """The names of the products that `body` subtracts, alone or in a sum, such as lr * m.

    It finds none where the body rounds to narrow state. Such a sweep is bound by arithmetic, and
    the check would cost each of its steps 4% to 9%. `source` is `Case.source`.
    """
    nodes, found = body.nodes, set[str]()
    if any(node.op == STOCHASTIC or node.op in PACKINGS for node in nodes.values()):
        return frozenset()
    waiting, seen = [node.inputs[1] for node in nodes.values() if node.op == "Sub"], set()
    while waiting:
        name = source(waiting.pop())
        if name in seen or name not in nodes:
            continue
        seen.add(name)
        node = nodes[name]
        if node.op == "Add":
            waiting += node.inputs
        elif node.op == "Mul" and any(source(x) in nodes for x in node.inputs):
            found.add(name)
    return frozenset(found if len(found) <= _MOST_UPDATES else ())


def emit_update(emitter: Emitter, rate: Value, x: Value) -> Value:
    """`rate * x`, computed in float64 if any lane of `x` is tiny.

    The float64 product of two float32s is exact, so both ways round just once.
    """
    lanes, factors = x.lanes, (broadcast_lanes(rate, x.lanes).expr, x.expr)
    zero, small = (literal(number, "float32", lanes).expr for number in (0, _SMALL))
    size = emitter.let(emitter.math("fabs", x.expr))
    is_small = emitter.any(tirx.And(tirx.GT(size, zero), tirx.LT(size, small)), lanes)

    wide = (tirx.Cast(machine_type("float64", lanes), factor) for factor in factors)
    # Without its fence, LLVM would narrow the wide product again.
    rounded = tirx.Cast(x.expr.ty, emitter.math("fence", tirx.Mul(*wide)))
    plain = emitter.math("fence", tirx.Mul(*factors))
    result = emitter.register(machine_type("float32", lanes), "update")
    either = (tirx.BufferStore(result, product, [0]) for product in (rounded, plain))
    emitter.add(tirx.IfThenElse(is_small, *either))
    return Value(emitter.let(tirx.BufferLoad(result, [0])), "float32", lanes)

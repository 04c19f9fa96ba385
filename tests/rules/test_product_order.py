"""The compiler picks the order of a rule's products, and the result is still the rule's."""

import random
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from optgraph import custom
from optgraph.compiler import jobs
from optgraph.compiler.codegen.planning.planner import make_plan
from optgraph.compiler.graph import rule_call
from optgraph.compiler.graph.builder import Builder
from optgraph.compiler.graph.products import order_products
from optgraph.format.matrices import COLUMNS, ONE, ROWS
from optgraph.language import sums
from optgraph.language.symbolic import Symbol
from optgraph.manifest.resolve import read_manifest
from optgraph_passes import EliminateCommonSubexpressions, EliminateDeadCode
from tests.support import assert_close, bound, random_grads, random_params

EXTENTS = {
    "x": (ROWS, COLUMNS),
    "y": (ROWS, COLUMNS),
    "u": (ROWS, ONE),
    "v": (COLUMNS, ONE),
    "P": (ROWS, ROWS),
    "Q": (COLUMNS, COLUMNS),
}
TALL, WIDE = {ROWS: 40, COLUMNS: 3, ONE: 1}, {ROWS: 3, COLUMNS: 40, ONE: 1}


def norm(x):
    """The Frobenius norm of each matrix, of symbols or of arrays."""
    if isinstance(x, Symbol):
        return sums.norm(x, (0, 1))
    return np.linalg.norm(x, axis=(-2, -1), keepdims=True)


class Outcome(NamedTuple):
    values: list[np.ndarray]
    # The rows, depth and columns of each product, in ascending order.
    products: list[tuple[int, int, int]]
    is_rewritten: bool


def run_ordered(source, arrays, lengths):
    """Order the products of Python's `source`, and run it in ONNX's own evaluator."""
    builder, symbols = Builder(), {}
    for name, array in arrays.items():
        value = builder.input(name, "float64", array.shape).value
        extent = EXTENTS.get(name)
        symbols[name] = Symbol(builder.graph, value, "float64", extent is not None, extent)
    written = dict(enumerate(eval(f"[{source}]", {"norm": norm} | symbols)))
    count = len(builder.graph)
    ordered = order_products(written, symbols.values(), lengths is TALL)
    is_rewritten = len(builder.graph) > count
    for number, symbol in ordered.items():
        builder.output(f"result{number}", symbol, [])
    tidy = ir.passes.Sequential(EliminateDeadCode(), EliminateCommonSubexpressions())
    model = ir.to_proto(tidy(builder.model({})).model)
    found = ReferenceEvaluator(model).run(None, arrays, intermediate=True)
    products = [
        (*found[node.input[0]].shape[-2:], found[node.output[0]].shape[-1])
        for node in model.graph.node
        if node.op_type == "MatMul"
    ]
    return Outcome([found[f"result{n}"] for n in ordered], sorted(products), is_rewritten)


def checked(source, lengths, stack=2):
    """The outcome on a stack of matrices, after comparing each with NumPy's run of `source`."""
    rng = np.random.default_rng(0)
    arrays = {
        name: rng.standard_normal((stack, lengths[rows], lengths[columns]))
        for name, (rows, columns) in EXTENTS.items()
    }
    outcome = run_ordered(source, arrays | {"c": np.array(0.3)}, lengths)
    for index in range(stack):
        matrices = {name: x[index] for name, x in arrays.items()}
        expected = eval(f"[{source}]", {"norm": norm, "c": 0.3} | matrices)
        for ours, theirs in zip(outcome.values, expected, strict=True):
            bound = 1e-11 * np.abs(theirs).max()
            np.testing.assert_allclose(ours[index], theirs, 0, bound, err_msg=source)
    return outcome


GRAM, SMALL, APPLY = (3, 40, 3), (3, 3, 3), (40, 3, 3)


@pytest.mark.parametrize(
    ("source", "products"),
    [
        ("x @ x.T @ x", [GRAM, APPLY]),
        ("1.5 * x - 0.5 * x @ x.T @ x", [GRAM, APPLY]),
        ("-(x @ y.T / c).T @ x", [GRAM, APPLY]),
        ("x @ x.T @ x @ x.T @ x", [SMALL, GRAM, APPLY]),
        ("(2 * (a := x @ x.T) + c * a @ a) @ x", [SMALL, GRAM, APPLY]),
        ("(2 * (x @ x.T) - c * (x @ x.T) @ (x @ x.T)) @ x", [SMALL, GRAM, APPLY]),
        ("(a := x @ x.T) @ x + a @ (a @ x)", None),
        ("((b := (a := x @ x.T) @ a) @ b + a) @ x", None),
        ("(x @ x.T + y @ y.T) @ x", [GRAM, GRAM, APPLY, APPLY]),
        ("((a := x @ x.T) / norm(a)) @ x", [GRAM, APPLY]),
        ("x / norm((a := x @ x.T) @ a + a)", [SMALL, GRAM]),
        ("x @ Q @ Q.T", [SMALL, APPLY]),
        ("x - 2 * (u @ u.T) @ x", [(1, 40, 3), (40, 1, 3)]),
        ("c * (x.T @ y) @ v", [(3, 40, 1), (40, 3, 1)]),
    ],
)
def test_a_tall_matrix_gets_the_cheapest_products(source, products):
    outcome = checked(source, TALL)
    assert all(product.count(40) <= 1 for product in outcome.products)
    assert products is None or outcome.products == products


def test_a_wide_matrix_is_treated_alike():
    outcome = checked("x @ (2 * (a := x.T @ x) + c * a @ a)", WIDE)
    assert outcome.products == [SMALL, (3, 3, 40), GRAM]


@pytest.mark.parametrize(
    ("source", "lengths"),
    [
        ("x @ x.T @ x", WIDE),
        ("(2 * (a := x @ x.T) + c * a @ a) @ x", WIDE),
        ("x @ (x.T @ x)", TALL),
        # Both orders cost the same.
        ("P.T @ x @ Q", TALL),
        ("P @ (x @ Q)", WIDE),
        # The rule needs the large square itself.
        ("(a := x @ x.T), a @ x", TALL),
        ("c * P + (a := x @ x.T), a @ x", TALL),
        ("((a := x @ x.T) * a) @ x", TALL),
        ("(x @ x.T + 1) @ x", TALL),
        ("(x @ x.T / u) @ x", TALL),
        ("x / norm(x @ y.T)", TALL),
    ],
)
def test_what_cannot_be_cheaper_is_left_alone(source, lengths):
    assert not checked(source, lengths).is_rewritten


def random_expression(rng, extent, depth, named):
    """Python's source of a matrix with this extent, which may use an earlier one of `named`."""
    rows, columns = extent
    leaves = [name for name, x in named.items() if x == extent]
    leaves += [f"{name}.T" for name, x in named.items() if x == (columns, rows)]
    if depth <= 0 and leaves:
        return rng.choice(leaves)

    def part(*extent):
        return random_expression(rng, extent, depth - rng.choice([1, 1, 2]), named)

    inner = COLUMNS if rows == ROWS else ROWS
    if depth > 0:
        inner = rng.choice([ROWS, ROWS, COLUMNS, COLUMNS, ONE])
    forms = [
        lambda: f"{part(rows, inner)} @ {part(inner, columns)}",
        lambda: f"{part(rows, columns)} {rng.choice('++--*')} {part(rows, columns)}",
        lambda: f"{rng.choice(['c *', '-', '2 *'])} {part(rows, columns)}",
        lambda: f"{part(rows, columns)} / (norm({part(rows, rows)}) + 1)",
        lambda: f"{part(columns, rows)}.T",
    ]
    source = rng.choices(forms, [6, 3, 2, 1, 1])[0]() if depth > 0 else forms[0]()
    name = f"t{len(named)}"
    named[name] = extent
    return f"({name} := {source})"


@pytest.mark.parametrize("lengths", [TALL, WIDE], ids=["tall", "wide"])
def test_random_expressions_keep_their_values(lengths):
    rewritten = 0
    for seed in range(40):
        # Without the given squares, more of those in an expression are products.
        named = {name: x for name, x in EXTENTS.items() if name not in "PQ" or seed % 4 == 0}
        source = random_expression(random.Random(seed), (ROWS, COLUMNS), 4, named)
        rewritten += checked(source, lengths).is_rewritten
    assert rewritten >= 10


def newton_schulz(param, grad, lr=1.0):
    x = grad / (custom.norm(grad) + 1e-7)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return {"param": param - lr * x}


def on_the_right(param, grad, lr=1.0):
    """A rule that is slow for a wide matrix, with two small squares that do not commute."""
    a, b = grad.T @ grad, grad.T @ param
    return {"param": param @ ((a @ a + a) @ (b @ b)) / custom.norm(a) ** 2}


def cubic(param, grad, lr):
    x = grad / custom.norm(grad)
    return {"param": param - lr * (1.5 * x - 0.5 * x @ x.T @ x)}


FROM_ANOTHER_TOOL = """
    <ir_version: 10, opset_import: ["": 18]>
    rule (float[R, C] param, float[R, C] grad) => (float[R, C] next_param) {
        transposed = Transpose(grad)
        gram = MatMul(grad, transposed)
        size = ReduceL2(gram)
        scaled = Div(gram, size)
        update = MatMul(scaled, grad)
        next_param = Sub(param, update)
    }
"""


def manifest_of(rule, shapes, **settings):
    is_graph = isinstance(rule, onnx.ModelProto)
    optimizer = {"kind": "custom", "graph": rule} if is_graph else {"kind": rule}
    return {"parameters": shapes, "optimizer": optimizer | settings}


def product_stages(manifest):
    """The lengths of each product in a plan, and whether it is "symmetric" or "general"."""
    plan = make_plan(onnx.load_from_string(jobs.graph(read_manifest(manifest))), ())
    (pipeline,) = plan.pipelines.values()
    return [
        ([*stage.shape, stage.depth], argument.layout)
        for phase in pipeline.phases
        for stage in phase
        for argument in plan.kernels[stage.kernel].arguments
        if argument.role == "product"
    ]


@pytest.mark.parametrize(
    ("rule", "symmetric", "general"),
    [
        (custom.rule(newton_schulz, matrix=True), 10, 5),
        (custom.trace(cubic, matrix=True), 1, 1),
        (onnx.parser.parse_model(FROM_ANOTHER_TOOL), 1, 1),
    ],
    ids=["newton_schulz", "cubic", "from_another_tool"],
)
def test_a_matrix_and_its_transpose_get_the_same_products(rule, symmetric, general):
    for shape, long_axis in (([9, 2], ROWS), ([2, 9], COLUMNS)):
        stages = product_stages(manifest_of(rule, {"w": shape}))
        assert all(lengths.count((long_axis,)) <= 1 for lengths, _ in stages)
        assert sorted(x for _, x in stages) == ["general"] * general + ["symmetric"] * symmetric


@pytest.mark.parametrize(
    ("left", "layout"),
    [
        (lambda g: -(g / custom.norm(g)), "symmetric"),
        (lambda g: g * custom.mean(g, axis=(0, 1)), "symmetric"),
        (lambda g: g / custom.norm(g, axis=1), "general"),
        (lambda g: custom.mean(g, axis=(0, 1)) / g, "general"),
        (lambda g: g + 1, "general"),
    ],
)
def test_only_a_multiple_of_a_matrix_makes_a_symmetric_product_with_its_transpose(left, layout):
    def rule(param, grad):
        return {"param": param - custom.mean(left(grad) @ grad.T, axis=1)}

    ((_, found),) = product_stages(manifest_of(custom.trace(rule, matrix=True), {"w": [2, 9]}))
    assert found == layout


@pytest.mark.parametrize("kind", ["muon", "adafactor"])
def test_built_in_rules_keep_their_graphs(kind, monkeypatch):
    spec = read_manifest({"parameters": {"tall": [9, 2], "wide": [2, 3, 4]}, "optimizer": kind})
    ordered = jobs.graph(spec)
    monkeypatch.setattr(rule_call, "order_products", lambda results, *_: results)
    assert jobs.graph(spec) == ordered


STACKS = manifest_of(custom.rule(newton_schulz, matrix=True), {"tall": [2, 70, 5]}, batch_axes=1)


@pytest.mark.slow
def test_newton_schulz_on_a_stack_of_tall_matrices_is_numpys(backend):
    program, state = bound(STACKS, backend)
    start = np.array(state.params["tall"])
    state.step(grads := random_grads(program, 0))
    for before, after, x in zip(
        start, np.asarray(state.params["tall"]), grads["tall"], strict=True
    ):
        x = x.astype("float64") / (np.linalg.norm(x) + 1e-7)
        for _ in range(5):
            a = x @ x.T
            x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
        assert_close(after, before - x)


def test_a_rule_that_sees_tall_matrices_transposed_is_reordered_too():
    manifest = manifest_of(custom.rule(on_the_right, matrix="wide"), {"w": [9, 3]})
    assert all(lengths.count((ROWS,)) <= 1 for lengths, _ in product_stages(manifest))
    program, state = bound(manifest, "onnxruntime")
    state.step(grads := random_grads(program, 0))
    p, g = random_params(program)["w"].astype("float64").T, grads["w"].astype("float64").T
    a, b = g.T @ g, g.T @ p
    assert_close(state.params["w"], (p @ (a @ a + a) @ b @ b / np.sum(a * a)).T)

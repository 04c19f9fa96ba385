"""Run steps on real arrays, and measure how far their results lie apart."""

import functools
import math
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import TypeAlias, TypeVar

import numpy as np
import onnx

from optgraph.base import dtypes
from optgraph.base.dtypes import LIMITS, Array
from optgraph.base.errors import OptgraphError
from optgraph.base.linear_algebra import ROUTINES, reported, watched_by
from optgraph.format import contract
from optgraph.format.contract import NEXT, Norms, Role, owner_of, role_of
from optgraph.format.spec import BLOCK
from optgraph.language.graphs import functions
from optgraph.language.graphs.evaluation import evaluator
from optgraph.language.linear_algebra import FUNCTIONS
from optgraph.runtime.backends.onnxruntime import open_session, run_session
from optgraph.verify.comparison import Comparison, Counterexample, shortest_spelling
from optgraph.verify.graphs.interface import Interface, owner_and_slot
from optgraph.verify.graphs.shrinking import in_proportion, seen_alike, shrink
from optgraph.verify.running import norms
from optgraph.verify.running.decompositions import Decompositions
from optgraph.verify.running.packed import LossyValues
from optgraph.verify.running.scenarios import Run, more_scenarios
from optgraph.verify.tolerances import MOST_ROUNDED_APART, TOLERANCES, tolerance

# A step as a pure function, from the graph's inputs to its outputs.
Runner: TypeAlias = Callable[[Mapping[str, Array]], Mapping[str, Array]]

Result = TypeVar("Result")

# A larger step is first run with smaller tensors, which still hold several blocks of packed state.
_MOST_REAL_ELEMENTS = 1 << 21
_SMALLER_ELEMENTS = 32 * BLOCK
# A graph decomposes at every step, due or not, so such a step is run only with small tensors.
_DECOMPOSED_ELEMENTS = 2 * BLOCK
_RAN_SMALL = "both graphs were run with smaller tensors, since they decompose matrices"


def graph_runner(
    model: onnx.ModelProto, label: str, in_numpy: Container[str] = FUNCTIONS
) -> Runner:
    """A runner of the graph in ONNX's own evaluator. `label` names the graph in errors.

    NumPy computes the functions of linear algebra that are named in `in_numpy`.
    """

    def attempt(action: Callable[[], Result]) -> Result:
        try:
            with np.errstate(all="ignore"):
                return action()
        except Exception as error:  # each operator fails in its own way
            cause = str(error.__cause__ or error).partition("\n")[0][:300]
            raise OptgraphError(
                f"{label}: could not be checked, as it does not run: {cause}"
            ) from None

    session = attempt(lambda: evaluator(model, in_numpy))

    def run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        results = attempt(lambda: session.run(None, dict(feeds)))
        return dict(zip(session.output_names, map(np.asarray, results), strict=True))

    return run


def onnxruntime_runner(model: onnx.ModelProto, threads: int) -> Runner:
    """A runner in onnxruntime. It runs the bodies of the routines, and reports their calls."""
    probed, calls = _with_calls_as_outputs(model)
    session = open_session(probed.SerializeToString(), threads)
    likes = {
        value.name: np.empty(
            [dim.dim_value for dim in value.type.tensor_type.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
        )
        for value in model.graph.output
    }

    def run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        if len(likes) < len(probed.graph.output):
            # The graph does not declare the shapes of the further outputs.
            with watched_by(None):
                likes.update({**graph_runner(probed, "step.onnx")(feeds), **likes})
        outputs = {name: np.empty(x.shape, x.dtype) for name, x in likes.items()}
        run_session(session, feeds, outputs)
        for routine, names in calls:
            operands, count = tuple(map(outputs.pop, names)), len(ROUTINES[routine].inputs)
            reported(routine, operands[:count], operands[count:])
        return outputs

    return run


def _with_calls_as_outputs(
    model: onnx.ModelProto,
) -> tuple[onnx.ModelProto, list[tuple[str, list[str]]]]:
    """The model with each routine's inputs and results as outputs, and their names by call."""
    routines = {name: x for name, x in functions.defined_in(model).items() if x in ROUTINES}
    if not routines:
        return model, []
    probed, calls = functions.inlined(model), list[tuple[str, list[str]]]()
    for number, node in enumerate([x for x in probed.graph.node if x.op_type in routines]):
        routine, dtype = FUNCTIONS[node.op_type]
        element = onnx.helper.np_dtype_to_tensor_dtype(dtypes.NUMPY[dtype])
        names = []
        for place, operand in enumerate([*node.input, *node.output]):
            names.append(f"call {number} operand {place}")
            probed.graph.node.append(onnx.helper.make_node("Identity", [operand], names[-1:]))
            probed.graph.output.append(onnx.helper.make_tensor_value_info(names[-1], element, None))
        calls.append((routine, names))
    return probed, calls


def errors(actual: Array, expected: Array, before: Array | None) -> Array:
    """Each element's error, relative to the largest value that the tensor has or had."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return np.full(expected.shape, np.inf)
    dtype = expected.dtype.name
    if dtype not in dtypes.FLOATS:
        return np.where(actual == expected, 0, np.inf)
    found, wanted = actual.astype(np.float64), expected.astype(np.float64)
    # Underflow has an absolute error, so the scale has a floor.
    scale = float(LIMITS[dtype].smallest_normal)
    if not dtypes.is_narrow(dtype):
        scale /= TOLERANCES[dtype]
    for values in (wanted, before):
        if values is not None:
            sizes = np.abs(values, dtype=np.float64)
            scale = sizes.max(initial=scale, where=np.isfinite(sizes))
    with np.errstate(all="ignore"):
        both_finite = np.isfinite(found) & np.isfinite(wanted)
        one_finite = np.isfinite(found) != np.isfinite(wanted)
        result = np.where(
            both_finite, np.abs(found - wanted) / scale, np.where(one_finite, np.inf, 0)
        )
    # Another way of rounding stays within the last place. It shows in how often that differs.
    differing = np.count_nonzero(result > TOLERANCES["float32"])
    if dtypes.is_narrow(dtype) and differing > 2 + result.size * MOST_ROUNDED_APART:
        return np.where(result > TOLERANCES["float32"], np.inf, result)
    return result


def _model_shapes(interface: Interface) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter and running state, by its name in the model."""
    inputs = interface.inputs
    parameters = {name: inputs[Role.PARAM.of(name)].shape for name in interface.tensors}
    return parameters | {name: inputs[Role.RUNNING.of(name)].shape for name in interface.running}


def compare_by_running(a: Interface, b: Interface, seed: int) -> Comparison:
    """Compare two graphs with the same inputs by running both on a series of steps.

    That can find a difference but rule none out, so the verdict is `differs` or `undecided`.
    """
    real, decomposes = _model_shapes(a), bool(a.routines or b.routines)
    elements = _DECOMPOSED_ELEMENTS if decomposes else _SMALLER_ELEMENTS
    shapes = {
        name: seen_alike(shape, in_proportion(shape, elements), a.matrices.get(name))
        for name, shape in real.items()
    }
    is_large = decomposes or sum(map(math.prod, real.values())) > _MOST_REAL_ELEMENTS
    if is_large and shapes != real:
        try:
            small = [Interface(shrink(x.model, real, shapes), x.label) for x in (a, b)]
            small[1].groups = b.groups
            result = _run_both(small[0], small[1], seed)
        except OptgraphError:
            return _run_both(a, b, seed)  # The graphs work only at their real shapes.
        if result.verdict != "differs":
            return result
        if decomposes:
            return replace(result, reasons=(_RAN_SMALL,))
    return _run_both(a, b, seed)


def _run_both(a: Interface, b: Interface, seed: int) -> Comparison:
    # If one graph has a routine's body in another form, only the same body can choose alike.
    shared = functions.defined_in(a.model).keys() & functions.defined_in(b.model).keys()
    in_numpy = shared if any(map(_has_other_loops, (a, b))) else FUNCTIONS.keys()
    first, second = (graph_runner(x.model, x.label, in_numpy) for x in (a, b))
    run, cases, lossy = Run(a, seed, {}), 0, LossyValues(a.inputs)
    for scenario in more_scenarios(a, b):
        feeds, calls = run.feeds(scenario), Decompositions()
        actual = calls.record(functools.partial(second, _reordered(feeds, a, b)))
        expected, actual = calls.follow(functools.partial(first, feeds)), _reordered(actual, b, a)
        before, actual = lossy.decoded(feeds), lossy.decoded(actual)
        decoded = lossy.decoded(expected)
        for name, array in decoded.items():
            error = errors(actual[name], array, before.get(name))
            error = lossy.flag_other_rounding(name, error, actual[name], array)
            is_magnified = a.has_products(owner_and_slot(name)[0])
            bound = max(
                lossy.tolerance(name, is_magnified), tolerance(array.dtype.name, is_magnified)
            )
            if name in norms.OF_WEIGHTS:
                # Each graph's are held to its own weights, and so may differ as much as those do.
                mine, theirs = (norms.of_weights(a, before, x, expected) for x in (decoded, actual))
                error = errors(actual[name] - theirs[name], array - mine[name], mine[Norms.PARAM])
                bound = 2 * norms.tolerance_of(a, lossy)
            if error.max(initial=0) > bound:
                output = NEXT + name if name in feeds else name
                example = _example(
                    output, int(error.argmax()), before, array, actual[name], scenario.name
                )
                return Comparison("differs", cases + 1, *owner_and_slot(name), (), example)
        run.advance(expected)
        cases += 1
    return Comparison("undecided", cases)


def _has_other_loops(interface: Interface) -> bool:
    return any(node.op_type == "Loop" for node in interface.nodes)


def _reordered(
    arrays: Mapping[str, Array], source: Interface, target: Interface
) -> dict[str, Array]:
    """The arrays, with each small vector in the order of `target`'s tensors and groups."""
    result = dict(arrays)
    for name, array in arrays.items():
        had, wanted = source.entries(name), target.entries(name)
        if had and wanted and had != wanted:
            places = {entry: place for place, entry in enumerate(had)}
            if places.keys() != set(wanted):
                raise OptgraphError(f"{target.label}: could not be checked: its groups are others")
            result[name] = array[[places[entry] for entry in wanted]]
    return result


def _example(
    output: str, index: int, feeds: Mapping[str, Array], a: Array, b: Array, step: str
) -> Counterexample:
    """The counterexample at one element of an output, whose values are `a` and `b`."""

    def at(array: Array, position: int) -> float:
        return (
            shortest_spelling(array.flat[position], array.dtype)
            if position < array.size
            else np.nan
        )

    owner = owner_of(output.removeprefix(NEXT))
    inputs: dict[str, float | list[float]] = {}
    for name, array in feeds.items():
        if contract.is_tensor(name) and owner_of(name) == owner and array.shape == a.shape:
            inputs[name] = at(array, index)
        elif (
            role_of(name) in (Role.HYPER, Role.COUNT, Role.SCALAR, Role.OVERALL) and array.size <= 8
        ):
            inputs[name] = array.tolist()
    rest = f"element {index} of random tensors, on {step}"
    return Counterexample(output, inputs, at(a, index), at(b, index), rest)

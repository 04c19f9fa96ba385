"""Run steps on real arrays, and measure how far their results lie apart."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from optgraph.base import dtypes
from optgraph.base.dtypes import LIMITS, Array
from optgraph.base.errors import OptgraphError
from optgraph.format import contract
from optgraph.format.contract import NEXT, Role, owner_of, role_of
from optgraph.format.spec import BLOCK
from optgraph.runtime.backends.onnxruntime import open_session, run_session
from optgraph.verify.comparison import Comparison, Counterexample, shortest_spelling
from optgraph.verify.graphs.interface import Interface, owner_and_slot
from optgraph.verify.graphs.shrinking import in_proportion, shrink
from optgraph.verify.running.packed import LossyValues
from optgraph.verify.running.scenarios import Run, more_scenarios
from optgraph.verify.tolerances import MOST_ROUNDED_APART, TOLERANCES, tolerance

# A step as a pure function, from the graph's inputs to its outputs.
Runner: TypeAlias = Callable[[Mapping[str, Array]], Mapping[str, Array]]

Result = TypeVar("Result")

# A larger step is first run with smaller tensors, which still hold several blocks of packed state.
_MOST_REAL_ELEMENTS = 1 << 21
_SMALLER_ELEMENTS = 32 * BLOCK


def graph_runner(model: onnx.ModelProto, label: str) -> Runner:
    """A runner of the graph in ONNX's own evaluator. `label` names the graph in errors."""

    def attempt(action: Callable[[], Result]) -> Result:
        try:
            with np.errstate(all="ignore"):
                return action()
        except Exception as error:  # each operator fails in its own way
            cause = str(error.__cause__ or error).partition("\n")[0][:300]
            raise OptgraphError(
                f"{label}: could not be checked, as it does not run: {cause}"
            ) from None

    evaluator = attempt(lambda: ReferenceEvaluator(model))

    def run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        results = attempt(lambda: evaluator.run(None, dict(feeds)))
        return dict(zip(evaluator.output_names, map(np.asarray, results), strict=True))

    return run


def onnxruntime_runner(model: onnx.ModelProto, threads: int) -> Runner:
    session = open_session(model.SerializeToString(), threads)

    def run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        outputs = {
            value.name: np.empty(
                [dim.dim_value for dim in value.type.tensor_type.shape.dim],
                onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
            )
            for value in model.graph.output
        }
        run_session(session, feeds, outputs)
        return outputs

    return run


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
    real = _model_shapes(a)
    if sum(map(math.prod, real.values())) > _MOST_REAL_ELEMENTS:
        shapes = {name: in_proportion(shape, _SMALLER_ELEMENTS) for name, shape in real.items()}
        try:
            small = [Interface(shrink(x.model, real, shapes), x.label) for x in (a, b)]
            small[1].groups = b.groups
            result = _run_both(small[0], small[1], seed)
        except OptgraphError:
            return _run_both(a, b, seed)  # The graphs work only at their real shapes.
        if result.verdict != "differs":
            return result
    return _run_both(a, b, seed)


def _run_both(a: Interface, b: Interface, seed: int) -> Comparison:
    first, second = graph_runner(a.model, a.label), graph_runner(b.model, b.label)
    run, cases, lossy = Run(a, seed, {}), 0, LossyValues(a.inputs)
    for scenario in more_scenarios(a):
        feeds = run.feeds(scenario)
        expected, actual = first(feeds), _reordered(second(_reordered(feeds, a, b)), b, a)
        before, actual = lossy.decoded(feeds), lossy.decoded(actual)
        for name, array in lossy.decoded(expected).items():
            error = errors(actual[name], array, before.get(name))
            error = lossy.flag_other_rounding(name, error, actual[name], array)
            is_magnified = a.has_products(owner_and_slot(name)[0])
            bound = max(lossy.tolerance(name), tolerance(array.dtype.name, is_magnified))
            if error.max(initial=0) > bound:
                output = NEXT + name if name in feeds else name
                example = _example(
                    output, int(error.argmax()), before, array, actual[name], scenario.name
                )
                return Comparison("differs", cases + 1, *owner_and_slot(name), (), example)
        run.advance(expected)
        cases += 1
    return Comparison("undecided", cases)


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

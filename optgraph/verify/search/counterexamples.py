"""From a case in which two outputs differ to an example that a reader can follow."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.format import contract
from optgraph.format.contract import GIVEN, HAS_GRAD, Role, owner_of, role_of
from optgraph.verify.comparison import Counterexample, shortest_spelling
from optgraph.verify.search.cases import CASES_WITH_DEFAULTS, IS_MASK_CASE, Draw
from optgraph.verify.symbolic.expressions import Expr, Leaf, dependencies
from optgraph.verify.symbolic.grids import PLACES
from optgraph.verify.symbolic.intervals import CASE_COUNT, Evaluation, Interval, apart, is_packing

_MOST_SIMPLIFIED = 64
# A relative difference that shows in the first digits.
_CLEAR_GAP = 1e-3

# A place and a column of a grid.
_Element: TypeAlias = tuple[int, int]
_ELEMENTS = [(place, column) for place in range(PLACES) for column in (0, -1)]


def differ(a: Interval, b: Interval) -> Array:
    """Where two results certainly differ.

    NaN and the two infinities count as one value, except in the cases of masks.
    """
    infinite = [np.isinf(x.low) & (x.low == x.high) for x in (a, b)]
    is_spoiled = (np.isnan(a.low) & infinite[1]) | (np.isnan(b.low) & infinite[0])
    is_spoiled |= infinite[0] & infinite[1] & (a.low != b.low)
    result: Array = apart(a, b) | (IS_MASK_CASE & is_spoiled)
    return result


def find_example(
    output: Leaf,
    pair: tuple[Expr, Expr],
    cases: Draw,
    precision: str,
    only_tensor: str | None,
    second_label: str,
) -> Counterexample | None:
    """A simple input on which the two expressions of an output differ, if the cases have one.

    With `only_tensor`, it looks only for an input in which one element of that tensor has a
    gradient and all other gradients are 0.
    """

    def is_silenced(leaf: Leaf) -> bool:
        is_given = role_of(leaf.input) in GIVEN
        return only_tensor is not None and is_given and owner_of(leaf.input) != only_tensor

    def draw_silenced(expr: Expr) -> Array:
        values, leaf = cases(expr), expr.payload
        if only_tensor is None or role_of(leaf.input) not in GIVEN:
            return values
        places, columns = np.indices(values.shape[1:])
        is_other = columns > 0
        if role_of(leaf.input) is Role.GRAD:  # A statistic's places are replicas, which all stay.
            is_other |= places > 0
        return np.where(is_other | is_silenced(leaf), 0, values)

    results = Evaluation(draw_silenced, precision)(pair)
    candidates = _ELEMENTS if only_tensor is None else _ELEMENTS[:1]
    found = _first_difference(results, candidates)
    if found is None:
        return None
    case, element = found

    parts = dependencies(pair)
    leaves = [x for x in parts if x.op == "Leaf" and not is_silenced(x.payload)]
    if only_tensor is not None:
        leaves = [
            x for x in leaves if x.payload.input != HAS_GRAD or x.payload.entry == only_tensor
        ]
    draw = _simplified_case(pair, precision, draw_silenced, leaves, case, element)
    results = Evaluation(draw, precision)(pair)
    is_packed = any(map(is_packing, parts))

    def value_at(
        values: Array, dtype: str, place: int = element[0], column: int = element[1]
    ) -> float:
        if dtype in dtypes.PACKED or (is_packed and dtypes.is_narrow(dtype)):
            dtype = "float32"
        with np.errstate(all="ignore"):
            value = values[case % len(values), place % values.shape[1], column]
            return shortest_spelling(value, dtypes.NUMPY[dtype])

    suffix = f" in {second_label}"
    inputs = _list_inputs(
        leaves, draw, value_at, set(dependencies(pair[1:])) - set(dependencies(pair[:1])), suffix
    )
    if only_tensor is None:
        for expr in leaves:
            if role_of(expr.payload.input) is Role.GRAD and (values := draw(expr)).shape[-1] > 1:
                inputs[f"{expr.payload}..."] = value_at(values, expr.dtype, column=-1 - element[1])
    rest = "all other gradients are 0" if only_tensor else "'...' is the rest of a tensor"
    if any(x.op == "Across" for x in parts):
        rest += "; the rest of each matrix is not shown"
    if is_packed:
        rest += "; packed state is shown as its value before rounding"
    usual = {str(x.payload): _usual_value(x.payload) for x in leaves}
    plain = (n for n, x in inputs.items() if x == usual.get(n, 0) and n + suffix not in inputs)
    names = tuple(name for name in plain if not name.endswith(suffix))
    first, second = (value_at(x.middle, expr.dtype) for x, expr in zip(results, pair, strict=True))
    return Counterexample(str(output), inputs, first, second, rest, names)


def _first_difference(
    results: Sequence[Interval], elements: Sequence[_Element]
) -> tuple[int, _Element] | None:
    """The first of these elements in which the results differ, after its clearest case."""
    for element in elements:
        case = _clearest_case(results, element)
        if case is not None:
            return case, element
    return None


def _usual_value(leaf: Leaf) -> float:
    """What a reader assumes of an input that is not listed: its default, or else 0."""
    return float(leaf.input == HAS_GRAD) if leaf.default is None else leaf.default


def _simplified_case(
    pair: tuple[Expr, Expr],
    precision: str,
    draw: Draw,
    leaves: list[Expr],
    case: int,
    element: _Element,
) -> Draw:
    """One case, with each input at 0 or its default if the difference stays as clear."""
    every = {x: draw(x) for x in dependencies(pair) if x.op == "Leaf"}
    values = {x: drawn[[case % len(drawn)]] for x, drawn in every.items()}

    def gap(given: Mapping[Expr, Array]) -> float:
        return float(_relative_gaps(Evaluation(given.__getitem__, precision)(pair), element)[case])

    # Both graphs get the same, unless their defaults differ.
    by_name: dict[str, list[Expr]] = {}
    for expr in leaves:
        by_name.setdefault(str(expr.payload), []).append(expr)
    least = min(gap(values) / 2, _CLEAR_GAP)
    if not least:
        return values.__getitem__
    for same in list(by_name.values())[::-1][:_MOST_SIMPLIFIED]:
        usual = {x: np.full_like(values[x], _usual_value(x.payload)) for x in same}
        is_new = any(not np.array_equal(values[x], usual[x]) for x in same)
        if is_new and len(same) == 1 and gap(values | usual) >= least:
            values |= usual
    return values.__getitem__


def _list_inputs(
    leaves: list[Expr],
    draw: Draw,
    value_at: Callable[..., float],
    only_in_second: set[Expr],
    suffix: str,
) -> dict[str, float | list[float]]:
    """The example's value of each input, by name, with the tensors first.

    Where the second graph has another value under the same name, that name gets `suffix`.
    """
    inputs: dict[str, float | list[float]] = {}
    counts = {
        x.payload.entry: value_at(draw(x), x.dtype) for x in leaves if x.payload.input == "replicas"
    }
    for expr in sorted(
        leaves, key=lambda x: (not contract.is_tensor(x.payload.input), x in only_in_second)
    ):
        name, values = str(expr.payload), draw(expr)
        value: float | list[float] = value_at(values, expr.dtype)
        if role_of(name) is Role.STAT:
            rows = range(int(counts.get(owner_of(name), 1)))
            value = [value_at(values, expr.dtype, row) for row in rows]
        if str(inputs.setdefault(name, value)) != str(value):
            inputs[name + suffix] = value
    return inputs


def _relative_gaps(results: Sequence[Interval], element: _Element) -> Array:
    """For each case, the relative difference, or 0 if rounding may explain it."""
    a, b = results
    is_apart, x, y = (
        np.broadcast_to(array[:, element[0] % array.shape[1], element[1]], CASE_COUNT)
        for array in (differ(a, b), a.middle, b.middle)
    )
    with np.errstate(all="ignore"):
        gaps: Array = np.nan_to_num(np.abs(x - y) / (np.abs(x) + np.abs(y)), nan=1) * is_apart
    return gaps


def _clearest_case(results: Sequence[Interval], element: _Element) -> int | None:
    """An early case in which the difference is easy to see."""
    gaps = _relative_gaps(results, element)
    for tier in (gaps[:CASES_WITH_DEFAULTS], gaps):
        if tier.any():
            return int(np.argmax(tier >= min(tier.max() / 2, _CLEAR_GAP)))
    return None

"""A matrix rule's linear algebra, as ONNX functions of standard operators.

Any runtime can run them, though slowly. Our own back ends know them by their bodies, and call
`base/linear_algebra.py` instead. Saved rules and compiled folders hold the bodies, so none may ever
change. Each works in float64, on the last two axes.
"""

import functools
from collections.abc import Iterable

import onnx
import onnx.inliner
import onnx.parser
from onnx import helper, numpy_helper

from optgraph.format.contract import DOMAIN, OPSET
from optgraph.language.linear_algebra import FUNCTIONS

# The numbers of the rows as a column, those of the columns as a row, and some constants.
_COMMON = """
    first = Constant <value = int64 {0}> ()
    next = Constant <value = int64 {1}> ()
    down = Constant <value = int64[1] {-2}> ()
    across = Constant <value = int64[1] {-1}> ()
    zero = Constant <value = double {0}> ()
    one = Constant <value = double {1}> ()
    shape = Shape (x)
    height_list = Gather (shape, down)
    width_list = Gather (shape, across)
    height = Squeeze (height_list)
    width = Squeeze (width_list)
    row_list = Range (first, height, next)
    column = Range (first, width, next)
    row = Unsqueeze (row_list, across)
    on_diagonal = Equal (row, column)
    plain_identity = Cast <to = 11> (on_diagonal)
    identity = Expand (plain_identity, shape)
"""
_IDENTITY = "y = Cast <to = TYPE> (identity)"

# As `_scaled` in `base/linear_algebra.py`. A finite number less itself is 0.
_SCALED = """
    two = Constant <value = double {2}> ()
    yes = Constant <value = bool {1}> ()
    both = Constant <value = int64[2] {-2, -1}> ()
    wide = Cast <to = 11> (x)
    nothing = Sub (wide, wide)
    nothing_in_all = ReduceSum (nothing, both)
    is_finite = Equal (nothing_in_all, zero)
    finite = Where (is_finite, wide, zero)
    sizes = Abs (finite)
    largest = ReduceMax (sizes, both)
    is_usable = Greater (largest, zero)
    scale = Where (is_usable, largest, one)
    scaled = Div (finite, scale)
"""

# Householder's method. The first loop finds a unit vector for each column, whose reflection clears
# that column below the diagonal. The second applies the reflections to the identity, last first.
_QR = """
    count = Min (height, width)
    empty = Mul (identity, zero)
    r, units = Loop (count, yes, scaled, empty) <body = find (int64 k, bool go, a, found)
        => (bool go_on, next_a, next_found) {
        go_on = Identity (go)
        is_column = Equal (column, k)
        is_row = Equal (row, k)
        is_below = Greater (row, k)
        alone = Where (is_column, a, zero)
        whole = ReduceSum (alone, across)
        head = Where (is_row, whole, zero)
        tail = Where (is_below, whole, zero)
        pivot = ReduceSum (head, down)
        part = Add (head, tail)
        squares = ReduceSumSquare (part, down)
        length = Sqrt (squares)
        negated = Neg (length)
        is_negative = Less (pivot, zero)
        signed = Where (is_negative, negated, length)
        shift = Where (is_row, signed, zero)
        normal = Add (part, shift)
        normal_squares = ReduceSumSquare (normal, down)
        normal_length = Sqrt (normal_squares)
        has_length = Greater (normal_length, zero)
        divisor = Where (has_length, normal_length, one)
        unit = Div (normal, divisor)
        terms = Mul (unit, a)
        along = ReduceSum (terms, down)
        twice = Mul (along, two)
        change = Mul (unit, twice)
        next_a = Sub (a, change)
        next_found = Where (is_column, unit, found)
    }>
    last = Sub (count, next)
    unsigned = Loop (count, yes, identity) <body = apply (int64 j, bool goes, q)
        => (bool goes_on, next_q) {
        goes_on = Identity (goes)
        place = Sub (last, j)
        is_place = Equal (column, place)
        chosen = Where (is_place, units, zero)
        mirror = ReduceSum (chosen, across)
        q_terms = Mul (mirror, q)
        q_along = ReduceSum (q_terms, down)
        q_twice = Mul (q_along, two)
        q_change = Mul (mirror, q_twice)
        next_q = Sub (q, q_change)
    }>
    only_diagonal = Mul (r, identity)
    diagonal = ReduceSum (only_diagonal, down)
    flips = Less (diagonal, zero)
    flipped = Neg (unsigned)
    result = Where (flips, flipped, unsigned)
    y = Cast <to = TYPE> (result)
"""

# Jacobi's method. In the round k, the index i is paired with k - i, and one rotation of each pair
# clears the entry between them. The loop ends once little is left off the diagonal.
_EIGH = """
    is_lower = GreaterOrEqual (row, column)
    upper = Einsum <equation = "...ij->...ji"> (scaled)
    symmetric = Where (is_lower, scaled, upper)
    sweeps = Constant <value = int64 {50}> ()
    tolerance = Constant <value = double {1e-34}> ()
    rounds = Mul (width, sweeps)
    rotated, basis = Loop (rounds, yes, symmetric, identity) <body = turn (int64 k, bool go, a, v)
        => (bool go_on, next_a, next_v) {
        ahead = Add (k, width)
        apart = Sub (ahead, column)
        partner = Mod (apart, width)
        is_pair = Equal (row, partner)
        own_terms = Mul (a, identity)
        own = ReduceSum (own_terms, down)
        other = Gather <axis = -1> (own, partner)
        between_terms = Where (is_pair, a, zero)
        one_way = ReduceSum (between_terms, down)
        other_way = Gather <axis = -1> (one_way, partner)
        both_ways = Add (one_way, other_way)
        is_alone = Equal (column, partner)
        between = Where (is_alone, zero, both_ways)
        gap = Sub (other, own)
        is_rising = Greater (gap, zero)
        is_level = Equal (gap, zero)
        is_earlier = Less (column, partner)
        breaks_tie = And (is_level, is_earlier)
        is_forward = Or (is_rising, breaks_tie)
        backward = Neg (between)
        numerator = Where (is_forward, between, backward)
        gap_square = Mul (gap, gap)
        between_square = Mul (between, between)
        sum_of_squares = Add (gap_square, between_square)
        radius = Sqrt (sum_of_squares)
        gap_size = Abs (gap)
        denominator = Add (gap_size, radius)
        has_radius = Greater (radius, zero)
        divisor = Where (has_radius, denominator, one)
        tangent = Div (numerator, divisor)
        tangent_square = Mul (tangent, tangent)
        secant_square = Add (tangent_square, one)
        secant = Sqrt (secant_square)
        cosine = Div (one, secant)
        sine = Mul (tangent, cosine)
        a_partners = Gather <axis = -1> (a, partner)
        a_kept = Mul (a, cosine)
        a_taken = Mul (a_partners, sine)
        half_turned = Sub (a_kept, a_taken)
        b = Einsum <equation = "...ij->...ji"> (half_turned)
        b_partners = Gather <axis = -1> (b, partner)
        b_kept = Mul (b, cosine)
        b_taken = Mul (b_partners, sine)
        turned = Sub (b_kept, b_taken)
        is_apart = Not (is_alone)
        is_cleared = And (is_pair, is_apart)
        next_a = Where (is_cleared, zero, turned)
        v_partners = Gather <axis = -1> (v, partner)
        v_kept = Mul (v, cosine)
        v_taken = Mul (v_partners, sine)
        next_v = Sub (v_kept, v_taken)
        off_diagonal = Where (on_diagonal, zero, next_a)
        left = ReduceSumSquare <keepdims = 0> (off_diagonal)
        go_on = Greater (left, tolerance)
    }>
    only_diagonal = Mul (rotated, identity)
    diagonal = ReduceSum (only_diagonal, down)
    rising, order = TopK <largest = 0> (diagonal, width_list)
    places = Expand (order, shape)
    sorted = GatherElements <axis = -1> (basis, places)
    flipped = Neg (sorted)
    highest = ReduceMax (sorted, down)
    lowest = ReduceMax (flipped, down)
    flips = Less (highest, lowest)
    result = Where (flips, flipped, sorted)
    unscaled = Mul (rising, scale)
    y = Cast <to = TYPE> (result)
    values = Cast <to = TYPE> (unscaled)
"""

_SORT_COLUMNS = """
    across = Constant <value = int64[1] {-1}> ()
    zero = Constant <value = double {0}> ()
    lowest = Log (zero)
    shape = Shape (x)
    width = Gather (shape, across)
    wide = Cast <to = 11> (keys)
    is_number = Equal (wide, wide)
    numbers = Where (is_number, wide, lowest)
    falling, order = TopK (numbers, width)
    places = Expand (order, shape)
    y = GatherElements <axis = -1> (x, places)
"""

_SOURCES = {
    "identity_like": ("(x) => (y)", _COMMON + _IDENTITY),
    "qr": ("(x) => (y)", _COMMON + _SCALED + _QR),
    "eigh": ("(x) => (y, values)", _COMMON + _SCALED + _EIGH),
    "sort_columns": ("(x, keys) => (y)", _SORT_COLUMNS),
}
_TYPES = {"float32": onnx.TensorProto.FLOAT, "float64": onnx.TensorProto.DOUBLE}


@functools.cache
def definition(name: str) -> onnx.FunctionProto:
    """The function with one of the names in `FUNCTIONS`. It is shared, so do not change it."""
    routine, dtype = FUNCTIONS[name]
    signature, body = _SOURCES[routine]
    header = f'<domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>'
    typed = body.replace("TYPE", str(_TYPES[dtype]))
    return onnx.parser.parse_function(f"{header} {name} {signature} {{ {typed} }}")


def called_by(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """The names in `FUNCTIONS` that these nodes call."""
    return sorted({x.op_type for x in nodes if x.domain == DOMAIN} & FUNCTIONS.keys())


def defined_in(model: onnx.ModelProto) -> dict[str, str]:
    """The routine of each of a model's functions that is one of these. An edited one is none."""
    return {
        function.name: FUNCTIONS[function.name][0]
        for function in model.functions
        if function.name in FUNCTIONS and _is_unedited(function)
    }


def _is_unedited(function: onnx.FunctionProto) -> bool:
    own = definition(function.name)
    return function == own or (function.domain == DOMAIN and outline(function) == outline(own))


def outline(value: object) -> object:
    """A function or a part of one as plain data, without what tools change as they rewrite it."""
    if isinstance(value, onnx.FunctionProto | onnx.GraphProto):
        ends = [[getattr(x, "name", x) for x in side] for side in (value.input, value.output)]
        return [*ends, *map(outline, value.node)]
    if isinstance(value, onnx.NodeProto):
        attributes = {x.name: outline(helper.get_attribute_value(x)) for x in value.attribute}
        return [value.domain, value.op_type, [*value.input], [*value.output], attributes]
    if isinstance(value, onnx.TensorProto):
        array = numpy_helper.to_array(value)
        return [array.dtype.name, array.tolist()]
    return value


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with all of its functions inlined but these."""
    kept = [(DOMAIN, name) for name in defined_in(model)]
    return onnx.inliner.inline_selected_functions(model, kept, exclude=True)

"""Expressions over the reals as SMT-LIB text.

Each has a value and a flag that says whether it is defined, which a division by zero and the root
of a negative number are not. Whatever is not spelled out is an unknown, so a proof stays sound.
"""

import math
from collections.abc import Container
from fractions import Fraction

from optgraph import optimizers
from optgraph.format import values
from optgraph.format.averages import plain_key
from optgraph.format.contract import CUSTOM_SLOT, split_name
from optgraph.verify.symbolic.expressions import Expr, Leaf, dependencies

_FORMS = {
    "Add": "(+ {} {})",
    "Sub": "(- {} {})",
    "Mul": "(* {} {})",
    "Neg": "(- {})",
    "Abs": "(ite (< {0} 0.0) (- {0}) {0})",
    "Max": "(ite (< {0} {1}) {1} {0})",
    "Min": "(ite (< {0} {1}) {0} {1})",
    "Sign": "(ite (< {0} 0.0) (- 1.0) (ite (> {0} 0.0) 1.0 0.0))",
    "Less": "(< {} {})",
    "LessOrEqual": "(<= {} {})",
    "Equal": "(= {} {})",
    "And": "(and {} {})",
    "Or": "(or {} {})",
    "Xor": "(xor {} {})",
    "Not": "(not {})",
    "Where": "(ite {} {} {})",
    "Indicator": "(ite {} 1.0 0.0)",
}
# The operators whose meaning a formula can state.
SPELLED_OUT = {*_FORMS, "Sum", "Div", "Sqrt", "Pow"}
_RANGES = values.RANGES | {"grad_scale": values.POSITIVE}
# Of each two hyperparameters, the first is less than the second by at least the gap.
RELATED = (("warmup_steps", 1, "total_steps"), ("ema_min_decay", 0, "ema_decay"))


def allowed_range(leaf: Leaf) -> values.Range | None:
    """The range that an input is known to lie in, if any."""
    kind, key = split_name(leaf.input)
    if kind in ("count", "replicas"):
        return values.COUNT
    if optimizers.is_square(kind) and not leaf.input.startswith(CUSTOM_SLOT):
        return values.NOT_NEGATIVE
    if kind != "hyper":
        return None
    allowed = _RANGES.get(plain_key(key)) or optimizers.common_range(key)
    if allowed and leaf.default is not None and leaf.default not in allowed:
        return None  # a user's rule means something else by the name
    return allowed


class Formula:
    """The SMT-LIB declarations of some expressions, with a name for each value and flag.

    Only the expressions in `opened` are defined by their arguments. Names are numbered as they
    come, so that the same question about another tensor has the same text.
    """

    def __init__(self, roots: list[Expr], opened: Container[Expr]) -> None:
        self.lines: list[str] = []
        self.value: dict[Expr, str] = {}
        self.defined: dict[Expr, str] = {}
        self.unknowns: list[Expr] = []
        self._hyper: dict[str, str] = {}
        self._opened = opened
        for number, expr in enumerate(dependencies(roots, self)):
            self.value[expr], self.defined[expr] = f"x{number}", f"d{number}"
            self._add(expr)
        self._relate_hyperparameters()

    def __contains__(self, expr: object) -> bool:
        """Whether `expr` stands for itself, without its arguments."""
        return expr not in self._opened

    def assume(self, fact: str) -> None:
        self.lines.append(f"(assert {fact})")

    def _add(self, expr: Expr) -> None:
        """Declare the value of an expression, and the flag that says whether it is defined."""
        x, sort = self.value[expr], "Bool" if expr.dtype == "bool" else "Real"
        args = [self.value[arg] for arg in expr.args] if expr in self._opened else []
        flags = [self.defined[arg] for arg in expr.args] if args else []
        term, defined = None, f"(and true {' '.join(flags)})"
        if expr.op == "Constant" and math.isfinite(expr.payload):
            term = str(bool(expr.payload)).lower() if sort == "Bool" else _number(expr.payload)
        elif args and expr.op in _FORMS:
            term = _FORMS[expr.op].format(*args)
        elif args and expr.op == "Sum":
            term = f"(+ {' '.join(args)})"
        self.lines.append(
            f"(define-fun {x} () {sort} {term})" if term else f"(declare-const {x} {sort})"
        )

        if expr.op == "Leaf" and sort == "Real":
            self._restrict(x, expr.payload)
        elif args and expr.op == "Where":
            defined = f"(and {flags[0]} (ite {args[0]} {flags[1]} {flags[2]}))"
        elif args and expr.op == "Div":
            defined = f"(and {defined} (distinct {args[1]} 0.0))"
            self.assume(f"(or (= {args[1]} 0.0) (= (* {x} {args[1]}) {args[0]}))")
        elif args and expr.op == "Sqrt":
            defined = f"(and {defined} (>= {args[0]} 0.0))"
            self.assume(f"(and (>= {x} 0.0) (or (< {args[0]} 0.0) (= (* {x} {x}) {args[0]})))")
        elif expr.args and not term:
            self.lines.append(f"(declare-const {self.defined[expr]} Bool)")
            if args:
                self._bound_power(expr, args[0], args[1], defined)
            else:
                self.unknowns.append(expr)
            return
        self.lines.append(f"(define-fun {self.defined[expr]} () Bool {defined})")

    def _bound_power(self, expr: Expr, base: str, exponent: str, given: str) -> None:
        """State all that is known of a power: it is not negative, and under 1 if its base is."""
        x, usual = self.value[expr], f"(and {given} (>= {base} 0.0) (> {exponent} 0.0))"
        bounds = f"(>= {x} 0.0) (= (< {base} 1.0) (< {x} 1.0))"
        self.assume(f"(=> {usual} (and {self.defined[expr]} {bounds}))")

    def _restrict(self, x: str, leaf: Leaf) -> None:
        """State the range of the input whose value has the name `x`."""
        kind, key = split_name(leaf.input)
        if (allowed := allowed_range(leaf)) is None:
            return
        self._hyper[key if kind == "hyper" else ""] = x
        if allowed.low > -math.inf:
            self.assume(f"({'>' if allowed.open_low else '>='} {x} {_number(allowed.low)})")
        if allowed.whole:
            self.assume(f"(or (= {x} 0.0) (>= {x} 1.0))")
        elif allowed.high < math.inf:
            self.assume(f"({'<' if allowed.open_high else '<='} {x} {_number(allowed.high)})")

    def _relate_hyperparameters(self) -> None:
        for low, gap, high in RELATED:
            if low in self._hyper and high in self._hyper:
                self.assume(f"(<= (+ {self._hyper[low]} {gap}.0) {self._hyper[high]})")


def _number(value: float) -> str:
    """A float as an exact fraction."""
    exact = Fraction(abs(value))
    text = f"(/ {exact.numerator}.0 {exact.denominator}.0)"
    return f"(- {text})" if value < 0 else text

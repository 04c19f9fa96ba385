"""The result of comparing two steps."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

_MOST_LINES = 40


@dataclass(frozen=True)
class Counterexample:
    """An input on which one output differs, with the value `a` and `b` that each step gives."""

    output: str
    # For one element. A statistic has a value for each replica.
    inputs: dict[str, float | list[float]]
    a: float
    b: float
    # What the inputs that are not listed hold.
    rest: str
    # The inputs that are 0 or at their defaults, which the text leaves out.
    usual: tuple[str, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """The verdict on two steps. If they differ, `tensor` and `slot` say where they first do."""

    verdict: str  # proved | agrees | undecided | differs
    # How many inputs were tried. None need to be where both graphs do the very same operations.
    cases: int = 0
    tensor: str | None = None
    slot: str | None = None
    # Why they differ, why there is no proof, or what was not covered.
    reasons: tuple[str, ...] = ()
    counterexample: Counterexample | None = None
    # What the two steps are called.
    labels: tuple[str, str] = ("A", "B")
    # Whether the first reason is a setting that differs, and not a symptom.
    names_a_setting: bool = False

    @property
    def passed(self) -> bool:
        return self.verdict in ("proved", "agrees")

    @property
    def headline(self) -> str:
        if self.verdict == "proved":
            return "proved: every output is equal over the reals"
        if self.verdict == "agrees":
            return f"agrees: no proof, and no difference on {self.cases:,} cases"
        if self.verdict == "undecided":
            return f"undecided: no proof, and the {self.cases:,} cases do not cover both steps"
        return f"differs: {self.reasons[0] if self.names_a_setting else self._place}"

    @property
    def _place(self) -> str:
        if self.tensor is None:
            return f"first in {self.slot!r}"
        return f"first in {self.slot!r} of {self.tensor!r}"

    def __str__(self) -> str:
        details = [*self.reasons[1:], self._place] if self.names_a_setting else self.reasons
        lines = [self.headline, *(f"  {detail}" for detail in details)]
        if self.counterexample:
            lines += self._example_lines(self.counterexample)
        return "\n".join(lines)

    def _example_lines(self, example: Counterexample) -> list[str]:
        usual = set(example.usual)
        given = [
            f"    {name!r} = {value}" for name, value in example.inputs.items() if name not in usual
        ]
        lines = ["  Given, for one element:", *given[:_MOST_LINES]]
        if len(given) > _MOST_LINES:
            lines.append(f"    and {len(given) - _MOST_LINES} more")
        others = "; other inputs are 0 or at their defaults" if usual else ""
        lines.append(f"    ({example.rest}{others})")
        a, b = self.labels
        lines.append(f"  {example.output!r} is {example.a} in {a}, and {example.b} in {b}")
        return lines

    def as_json(self) -> dict[str, object]:
        return {key: json_safe(value) for key, value in asdict(self).items()}


def json_safe(content: object) -> object:
    """The same content with infinities and NaNs as text, since JSON has no such numbers."""
    if isinstance(content, dict):
        return {key: json_safe(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(json_safe, content))
    return str(content) if isinstance(content, float) and not math.isfinite(content) else content


def shortest_spelling(value: float, dtype: np.dtype[Any]) -> float:
    """The number with the fewest digits that is `value` in this NumPy type."""
    stored = dtype.type(value)
    if dtype.kind in "ib":
        return int(stored)
    spellings = (float(f"{float(stored):.{digits}g}") for digits in range(1, 18))
    return next((x for x in spellings if dtype.type(x) == stored), float(stored))

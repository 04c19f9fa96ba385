"""A definition's declarations as JSON text. Specs, saved rules and pickles hold this format."""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from optgraph.base.errors import OptgraphError
from optgraph.format.traits import Modes
from optgraph.format.values import ANY, Range
from optgraph.language.declarations import LAYOUT_SETTINGS, LR, Number, Scalar, Slot, Switch
from optgraph.language.definition import Definition

_VERSION = 1
# The fields of a definition that are plain JSON.
_PLAIN = (
    *("name", "is_bare", "matrix", "flat_vectors", "conventions", "only_in", "guard_names"),
    *("products_fit_16_bits", "sums_tensors", "longest_square"),
)


def as_text(definition: Definition) -> str:
    """All that a definition declares, without its equations."""
    settings = {}
    for key, setting in definition.settings.items():
        if isinstance(setting, Number):
            settings[key] = {"number": asdict(setting)}
        else:
            settings[key] = {"switch": asdict(replace(setting, reader=None))}
    content = {key: getattr(definition, key) for key in _PLAIN} | {
        "version": _VERSION,
        "settings": settings,
        "slots": {word: asdict(slot) for word, slot in definition.slots.items()},
        "scalars": {word: asdict(scalar) for word, scalar in definition.scalars.items()},
        "modes": definition.modes and asdict(definition.modes),
    }
    return json.dumps(content)


def from_text(text: str) -> Definition:
    """A definition with these declarations, and as yet no graphs."""
    try:
        content = with_tuples(json.loads(text))
        if content["version"] != _VERSION:
            raise ValueError("another version")
        return Definition(
            settings={
                key: LAYOUT_SETTINGS.get(key) or _setting(x)
                for key, x in content["settings"].items()
            },
            slots={word: Slot(**x) for word, x in content["slots"].items()},
            scalars={word: Scalar(**x) for word, x in content["scalars"].items()},
            modes=content["modes"] and Modes(**content["modes"]),
            **{key: content[key] for key in _PLAIN},
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise OptgraphError(
            "the rule's signature is damaged, or that of a newer optgraph"
        ) from None


@functools.lru_cache(maxsize=256)
def of_formula(formula: str, text: str) -> Definition:
    """The definition of the rules in specs that have this formula and this signature."""
    return replace(from_text(text), given_formula=formula)


def of_bare_graph(
    slots: dict[str, Slot],
    scalars: dict[str, Scalar],
    numbers: Mapping[str, float],
    is_matrix: bool,
) -> Definition:
    """The declarations of a graph that has no signature, from what is listed beside it."""
    settings: dict[str, Number | Switch] = {"lr": LR}
    settings |= {key: Number(x, (ANY,)) for key, x in numbers.items() if key != "lr"}
    if is_matrix:
        settings |= LAYOUT_SETTINGS
    # Another tool's graph may measure a tensor in many ways, so it is taken to do so.
    return Definition(
        "custom", settings, slots, scalars, matrix=is_matrix, sums_tensors=True, is_bare=True
    )


def _setting(content: dict[str, Any]) -> Number | Switch:
    if "number" in content:
        ranges = tuple(Range(**x) for x in content["number"]["ranges"])
        return Number(**content["number"] | {"ranges": ranges})
    allowed = content["switch"]["allowed"]
    return Switch(**content["switch"] | {"allowed": allowed and Range(**allowed), "reader": None})


def with_tuples(value: Any) -> Any:
    """JSON with a tuple for each list."""
    if isinstance(value, list):
        return tuple(map(with_tuples, value))
    if isinstance(value, dict):
        return {key: with_tuples(x) for key, x in value.items()}
    return value

"""The one exception and the one warning that optgraph raises, and how names appear in them."""

import difflib
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")
_WRAPPERS = ("optgraph", "torch", "contextlib")


class OptgraphError(Exception):
    """A mistake in what was given to optgraph. Nothing was changed."""


class OptgraphWarning(UserWarning):
    """Something that is allowed but probably not what was meant."""


def warn(message: str) -> None:
    """At the line that called optgraph, even if that was through torch's wrappers."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _WRAPPERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OptgraphWarning, stacklevel=level)


def checked(what: str, value: Any, read: Callable[[Any], Value]) -> Value:
    """An argument, through one of the readers in `format.values`, which raise `ValueError`."""
    try:
        return read(value)
    except ValueError as error:
        raise OptgraphError(f"{what}: {error}") from None


def suggestion(word: object, valid: Iterable[str]) -> str:
    """`; did you mean 'x'?` if one of `valid` is close to `word`, else nothing."""
    # Comparing is slow, and an error should not be.
    candidates = list(itertools.islice(valid, 2000))
    close = difflib.get_close_matches(str(word)[:200], candidates, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def listing(names: Sequence[object], most: int = 8) -> str:
    """Names, quoted so that control characters stay text, and cut short if there are many."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def brief(value: object) -> str:
    """A value as it should appear after "got" in a message."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    if value is None:
        return "nothing"
    if isinstance(value, int) and value.bit_length() > 200:
        return "a huge integer"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."

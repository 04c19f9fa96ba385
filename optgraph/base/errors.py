"""The exceptions and the warning that optgraph raises, and how names appear in them."""

import difflib
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, TypeVar

Value = TypeVar("Value")
# A warning points past the code of these packages, at the user's own.
_SKIPPED_PACKAGES = ("optgraph", "torch", "contextlib")


class OptgraphError(Exception):
    """A mistake in what was given to optgraph. Nothing was changed."""


class StepFailedError(OptgraphError):
    """A step had to stop part-way. Unlike after other errors, the state must be loaded again."""


class OptgraphWarning(UserWarning):
    """Something that is allowed but probably not what was meant."""


def warn(message: str) -> None:
    """Gives an `OptgraphWarning` at the line that called optgraph, even through torch's code."""
    # The depth varies, and `warnings.warn` can skip packages by itself only from Python 3.12 on.
    frame, level = sys._getframe(), 1  # noqa: SLF001
    while frame.f_back and _package_of(frame) in _SKIPPED_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OptgraphWarning, stacklevel=level)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def checked(what: str, value: object, read: Callable[[Any], Value]) -> Value:
    """Returns `read(value)`, and turns its `ValueError` into an error that names the argument."""
    try:
        return read(value)
    except ValueError as error:
        raise OptgraphError(f"{what}: {error}") from None


def suggestion(word: object, valid: Iterable[str]) -> str:
    """Returns `; did you mean 'x'?` if one of `valid` is close to `word`, and otherwise nothing."""
    # Comparing is slow, and an error should not be.
    candidates = list(itertools.islice(valid, 2000))
    close = difflib.get_close_matches(str(word)[:200], candidates, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def listing(names: Sequence[object], most: int = 8) -> str:
    """Lists at most `most` names for a message, quoted so that control characters stay text."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def brief(value: object) -> str:
    """Describes a value in a few words, to follow "got" in a message."""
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

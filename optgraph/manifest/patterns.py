"""Shell-style names: braces that expand, and patterns that match."""

import bisect
import fnmatch
import re
from collections.abc import Iterable

import bracex

from optgraph.format import limits


def expand(text: str, most: int) -> list[str]:
    """The names that `text` stands for. Raises `ValueError`, without making them, past `most`."""
    try:
        names = bracex.expand(text, limit=max(most, 1)) if "{" in text else [text]
    except bracex.ExpansionLimitException:
        raise ValueError(limits.TOO_MANY_TENSORS) from None
    except RecursionError:
        raise ValueError("the braces are nested too deeply") from None
    if len(names) > most:
        raise ValueError(limits.TOO_MANY_TENSORS)
    if not names:
        raise ValueError("the braces expand to no name")
    return names


class Names:
    """Sorted, so that a pattern is tried only on the names that start as it does."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)

    def matching(self, pattern: str) -> set[str]:
        """What a case-sensitive `fnmatch` pattern selects. A name always selects itself."""
        start = re.split(r"[*?\[]", pattern, maxsplit=1)[0]
        first = bisect.bisect_left(self._names, start)
        if start == pattern:
            return {pattern}.intersection(self._names[first : first + 1])
        end = bisect.bisect_right(self._names, start, key=lambda name: name[: len(start)])
        fits = re.compile(fnmatch.translate(pattern)).match
        return {name for name in self._names[first:end] if name == pattern or fits(name)}

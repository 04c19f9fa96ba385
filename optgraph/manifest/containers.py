"""Mappings and lists that remember on which line of a manifest each entry is.

A pickled optimizer holds these, so their names and this module's must stay.
"""

from typing import Any

from optgraph.format import limits


class TextError(Exception):
    """A mistake in a manifest's text. Lines count from 1."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(line, problem)
        self.line, self.problem = line, problem


class Map(dict[str, Any]):
    """A dict with the line of each key. `add` refuses a key that is there already."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}

    def add(self, key: str, value: Any, line: int) -> None:
        if key in self:
            first = self.lines[key]
            raise TextError(line, f"{key!r} is given twice, first on line {first}; remove one")
        if len(self) >= limits.MAX_TENSORS:
            raise TextError(line, limits.TOO_MANY_TENSORS)
        self[key], self.lines[key] = value, line


class List(list[Any]):
    """A list with the line of each entry."""

    def __init__(self) -> None:
        self.lines: dict[int, int] = {}

    def add(self, value: Any, line: int) -> None:
        self.lines[len(self)] = line
        self.append(value)

"""Read a manifest's JSON into containers, with every scalar left as text."""

import json
import json.scanner
from collections.abc import Callable
from typing import Any, TypeAlias

from optgraph.format import limits
from optgraph.manifest.containers import List, Map, TextError

# Reads the value that starts at an index of the text, and says where it ends.
_Scan: TypeAlias = Callable[[str, int], tuple[Any, int]]


def read(data: bytes) -> object:
    """The content of a JSON file. Raises `TextError` with the line of a mistake."""
    try:
        return json.loads(data, cls=_Decoder)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TextError(line, f"not UTF-8 text: {error.reason}; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise TextError(
            error.lineno,
            f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}; "
            "for YAML, which allows comments, end the file's name in .yaml",
        ) from None


class _Decoder(json.JSONDecoder):
    """The standard decoder, which also notes each entry's line and applies the limits."""

    parse_object: Callable[..., Any]
    parse_array: Callable[..., Any]

    def __init__(self) -> None:
        super().__init__(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=list)
        self._line, self._counted, self._depth, self._size = 1, 0, 0, 0
        self._pairs, self.parse_object = self.parse_object, self._object
        self._items, self.parse_array = self.parse_array, self._array
        # The scanner in C would not call those two.
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _object(
        self, start: tuple[str, int], strict: bool, scan: _Scan, *hooks: Any
    ) -> tuple[Map, int]:
        def entry(text: str, index: int) -> tuple[Any, int]:
            return self._entry(scan, text, index, text.rfind('"', 0, index))

        self._enter(*start)
        result, (pairs, end) = Map(), self._pairs(start, strict, entry, *hooks)
        self._depth -= 1
        for key, (value, line) in pairs:
            result.add(key, value, line)
        return result, end

    def _array(self, start: tuple[str, int], scan: _Scan, *hooks: Any) -> tuple[List, int]:
        def entry(text: str, index: int) -> tuple[Any, int]:
            return self._entry(scan, text, index, index)

        self._enter(*start)
        result, (items, end) = List(), self._items(start, entry, *hooks)
        self._depth -= 1
        for value, line in items:
            result.add(value, line)
        return result, end

    def _enter(self, text: str, index: int) -> None:
        """Count one more level of nesting, which starts at `index`."""
        self._depth += 1
        if self._depth > limits.MAX_DEPTH:
            raise TextError(self._line_at(text, index), limits.TOO_DEEP)

    def _entry(self, scan: _Scan, text: str, index: int, place: int) -> tuple[tuple[Any, int], int]:
        """The value at `index` with its line, and where the value ends.

        The line is that of `place`, which is the position of the value's key if it has one.
        """
        line = self._line_at(text, place)
        self._size += 1
        if self._size > limits.MAX_VALUES:
            raise TextError(line, limits.TOO_MANY_VALUES)
        value, end = scan(text, index)
        return (text[index:end] if isinstance(value, bool) else value, line), end

    def _line_at(self, text: str, index: int) -> int:
        """The line of a position. Positions must be asked for in rising order."""
        self._line += text.count("\n", self._counted, index)
        self._counted = index
        return self._line

"""Read a manifest's YAML into containers, with every scalar left as text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import yaml  # type: ignore[import-untyped]

from optgraph.format import limits
from optgraph.manifest.containers import List, Map, TextError

_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}


def read(data: bytes) -> object:
    """The content of a YAML file. Raises `TextError` with the line of a mistake."""
    try:
        return _Builder(yaml.parse(data, yaml.CBaseLoader)).document()
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise TextError(line, f"not UTF-8 text: {error.reason}; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        index = (error.problem_mark or error.context_mark).line
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        if "nesting depth" in cause:  # the parser looks ahead, and may meet its own limit first
            raise TextError(index + 1, limits.TOO_DEEP) from None
        lines = dict(enumerate(data.split(b"\n")))
        before, source = lines.get(index - 1, b""), lines.get(index, b"")
        remedy = _remedy(cause, before, source)
        raise TextError(index + 1, f"not valid YAML: {cause}{remedy}") from None


def _remedy(cause: str, before: bytes, source: bytes) -> str:
    """Advice for a parser's error, from the line `source` and the one `before` it."""
    if "Unicode" in cause:
        return "; write the character itself, or end the file's name in .json if it is JSON"
    if b"\t" in source:
        return "; indent with spaces, not tabs"
    if "\N{NO-BREAK SPACE}".encode() in before + source:
        return "; this line or the one before has a no-break space, where YAML needs a plain one"
    if b"*" in source or b"{" in source:
        return "; put patterns and names that hold * or { in quotes"
    return ""


@dataclass(frozen=True)
class _Anchored:
    """The value of an anchor, with the values and the levels of nesting that an alias adds."""

    value: object
    size: int
    height: int


class _Builder:
    """Builds containers from parser events, so that limits apply before anything expands."""

    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str, _Anchored] = {}
        self._size = 0
        self._deepest = 0

    def document(self) -> object:
        contents = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                content = self._node(next(self._events), 1)
                if content is not None:
                    contents.append(content)
                if len(contents) > 1:
                    _fail(event, "a second YAML document; a manifest is one document")
        return contents[0] if contents else None

    def _count(self, event: yaml.Event, size: int, depth: int) -> None:
        """Count `size` more values that reach this depth, and apply the limits."""
        self._size += size
        self._deepest = max(self._deepest, depth)
        if depth > limits.MAX_DEPTH:
            _fail(event, limits.TOO_DEEP)
        if self._size > limits.MAX_VALUES:
            _fail(event, limits.TOO_MANY_VALUES)

    def _node(self, event: yaml.Event, depth: int) -> object:
        """The value that starts with this event."""
        if isinstance(event, yaml.AliasEvent):
            anchored = self._anchors.get(event.anchor)
            if anchored is None:
                _fail(
                    event,
                    f"no finished anchor is named {event.anchor!r}; "
                    "a pattern that starts with * needs quotes",
                )
            self._count(event, anchored.size, depth - 1 + anchored.height)
            return anchored.value
        if event.tag is not None and event.tag not in _PLAIN_TAGS:
            _fail(event, f"the tag {event.tag!r} is not allowed; a manifest is plain data")

        size_before, deepest_before, self._deepest = self._size, self._deepest, 0
        value: object
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, depth - 1)
            value = None if event.implicit[0] and event.value in _NULLS else event.value
        else:
            self._count(event, 1, depth)
            is_map = isinstance(event, yaml.MappingStartEvent)
            value = self._map(depth) if is_map else self._list(depth)
        if event.anchor:
            height = self._deepest - depth + 1
            self._anchors[event.anchor] = _Anchored(value, self._size - size_before, height)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _list(self, depth: int) -> List:
        result = List()
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            result.add(self._node(event, depth + 1), _line(event))
        return result

    def _map(self, depth: int) -> Map:
        """The mapping that has just started, with the keys that `<<` merges into it."""
        result = Map()
        merged: list[Any] = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, depth + 1)
            is_scalar = isinstance(event, yaml.ScalarEvent)
            if is_scalar:
                key = event.value
            if not isinstance(key, str):
                _fail(event, "a key must be text; put a name that starts with { in quotes")
            value = self._node(next(self._events), depth + 1)
            if key == "<<" and is_scalar and not event.style:
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, Map) for other in merged):
                    _fail(event, "<< takes a mapping or a list of mappings")
                continue
            result.add(key, value, _line(event))
        for other in merged:
            for key in [key for key in other if key not in result]:
                result.add(key, other[key], other.lines[key])
        return result


def _line(event: yaml.Event) -> int:
    return int(event.start_mark.line) + 1


def _fail(event: yaml.Event, problem: str) -> NoReturn:
    raise TextError(_line(event), problem)

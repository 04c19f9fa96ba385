"""Mappings by name, whose missing keys raise errors that suggest the right name."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from optgraph.base.errors import OptgraphError, brief, suggestion

Item = TypeVar("Item")


class UnknownName(OptgraphError, KeyError):
    """A name that is not in a mapping. It is a `KeyError` too, so that `get` works."""

    def __str__(self) -> str:
        # KeyError would put quotes around the message.
        return str(self.args[0])


def unknown(kind: str, name: object, valid: Iterable[str]) -> UnknownName:
    """The error for a `kind` of thing, such as "group", that has no such name."""
    return UnknownName(f"there is no {kind} {name!r}{suggestion(name, valid)}")


def require_mapping(value: Any, what: str) -> Mapping[Any, Any]:
    """A user's dict of arrays as a `Mapping`. `what` names it in the error."""
    if not hasattr(value, "items"):
        raise OptgraphError(f"{what} must be a dict from names to arrays, got {brief(value)}")
    # torch's ParameterDict is no Mapping.
    return value if isinstance(value, Mapping) else dict(value.items())


class Named(Mapping[str, Item], Generic[Item]):
    """A read-only dict of one kind of thing."""

    def __init__(self, kind: str, items: Mapping[str, Item]) -> None:
        self._kind, self._items = kind, items

    def __getitem__(self, name: str) -> Item:
        if name not in self:
            raise unknown(self._kind, name, self._items)
        return self._items[name]

    def __setitem__(self, name: str, value: object) -> None:
        raise OptgraphError(
            f"cannot replace the {self._kind} {name!r}; change it in place, as with x[...] = value"
        )

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(dict(self._items))

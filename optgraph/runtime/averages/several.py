"""`.emas`, the sequence of a run's averages."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from optgraph.base.errors import OptgraphError
from optgraph.base.names import unknown
from optgraph.format.averages import Ema

Handle = TypeVar("Handle")


class _NoSuchPlace(OptgraphError, IndexError):
    pass


class Emas(Generic[Handle]):
    """The averages in the manifest's order. Each goes by its place, and by any name it has."""

    def __init__(self, emas: Sequence[Ema], handles: Sequence[Handle]) -> None:
        self._emas, self._handles = emas, handles

    def __getitem__(self, key: int | str) -> Handle:
        if isinstance(key, int):
            if not -len(self) <= key < len(self):
                raise _NoSuchPlace(f"there is no average {key}; the last is {len(self) - 1}")
            return self._handles[key]
        named = {ema.name: x for ema, x in zip(self._emas, self._handles, strict=True) if ema.name}
        if not isinstance(key, str) or key not in named:
            raise unknown("average named", key, named)
        return named[key]

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            return any(ema.name == item for ema in self._emas)
        return item in self._handles

    def __iter__(self) -> Iterator[Handle]:
        return iter(self._handles)

    def __len__(self) -> int:
        return len(self._handles)

    def __repr__(self) -> str:
        listed = (f"{ema.name or place}: {ema.schedule}" for place, ema in enumerate(self._emas))
        return f"Emas({', '.join(listed)})"

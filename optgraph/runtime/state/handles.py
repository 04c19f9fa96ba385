"""The small objects through which a `TrainState` is read and adjusted."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief, suggestion
from optgraph.base.names import unknown
from optgraph.format.contract import Role
from optgraph.format.values import IN_WORDS
from optgraph.runtime.state.bound import BoundState


class UnknownSetting(OptgraphError, AttributeError):
    pass


def _set(state: BoundState, settings: Mapping[str, Any], group: int | None = None) -> None:
    with state.lock:
        state.hyper.set(settings, group)


class GroupSettings:
    """A group's numeric settings as attributes: `lr`, `betas`, `eps`, `weight_decay` and so on."""

    _state: BoundState
    _index: int

    def __init__(self, state: BoundState, index: int) -> None:
        vars(self).update(_state=state, _index=index)

    @property
    def name(self) -> str:
        return self._state.spec.groups[self._index].name

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(p.name for p in self._state.spec.parameters if p.group == self._index)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        self._require(key)
        if parts := self._tuples().get(key):
            return tuple(getattr(self, x) if x in self._keys() else None for x in parts)
        return self._state.hyper.get(key, self._index)

    def __setattr__(self, key: str, value: Any) -> None:
        self._require(key)
        settings = {key: value}
        if parts := self._tuples().get(key):
            if not isinstance(value, list | tuple) or len(value) != len(parts):
                count = IN_WORDS[len(parts)]
                raise OptgraphError(f"{key} of the group {self.name!r}: expected {count} numbers")
            pairs = zip(parts, value, strict=True)
            settings = {part: x for part, x in pairs if x is not None or part in self._keys()}
            for part in settings:
                self._require(part)
        _set(self._state, settings, self._index)

    def __getitem__(self, key: str) -> Any:
        self._require(key)
        return getattr(self, key)

    # As torch's param_groups are set.
    __setitem__ = __setattr__

    def __dir__(self) -> list[str]:
        return ["name", "tensors", *self._keys()]

    def __repr__(self) -> str:
        keys = self._state.spec.groups[self._index].hyper
        return f"Group({self.name!r}{''.join(f', {key}={getattr(self, key)}' for key in keys)})"

    def _keys(self) -> list[str]:
        return [*self._state.spec.groups[self._index].hyper, *self._tuples()]

    def _tuples(self) -> dict[str, tuple[str, ...]]:
        return self._state.spec.groups[self._index].traits.tuples

    def _require(self, key: str) -> None:
        if key not in (keys := self._keys()):
            hint = suggestion(key, keys) or f"; it has {', '.join(keys) or 'none'}"
            raise UnknownSetting(f"the group {self.name!r} has no numeric setting {key!r}{hint}")


class SharedSettings(Mapping[str, float]):
    """The numbers of the schedule, the clip and the EMA, by their names in the graph."""

    def __init__(self, state: BoundState) -> None:
        self._state = state

    def __getitem__(self, key: str) -> float:
        return self._state.hyper.get(self._known(key))

    def __setitem__(self, key: str, value: float) -> None:
        _set(self._state, {self._known(key): value})

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.spec.hyper)

    def __len__(self) -> int:
        return len(self._state.spec.hyper)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _known(self, key: str) -> str:
        if not isinstance(key, str) or key not in self._state.spec.hyper:
            raise unknown("hyperparameter", key, self)
        return key


class RunningHandle:
    """One running state of a `TrainState`."""

    def __init__(self, state: BoundState, name: str) -> None:
        self._state, self._name = state, name

    @property
    def name(self) -> str:
        return self._name

    def value(self) -> Array:
        """A copy of the present value."""
        with self._state.lock:
            self._state.check_readable()
            return self._state.arrays[Role.RUNNING.of(self._name)].copy()

    def report(self, stat: Any) -> None:
        """Queue a copy of one replica's statistic for the next step. Any thread may call this."""
        with self._state.lock:
            self._state.statistics.put(self._name, stat)


class Metadata(MutableMapping[str, str]):
    """Your own strings, saved with the state. Checked now, so that a later save cannot fail."""

    def __init__(self, state: BoundState) -> None:
        self._state = state

    def __getitem__(self, key: str) -> str:
        if key not in self._state.metadata:
            raise unknown("metadata", key, self)
        return self._state.metadata[key]

    def __setitem__(self, key: str, value: str) -> None:
        for text in (key, value):
            if not isinstance(text, str) or text != text.encode(errors="replace").decode():
                raise OptgraphError(f"metadata[{key!r}]: expected text, got {brief(text)}")
        with self._state.lock:
            self._state.metadata[key] = value

    def __delitem__(self, key: str) -> None:
        with self._state.lock:
            self[key]
            del self._state.metadata[key]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._state.metadata))

    def __len__(self) -> int:
        return len(self._state.metadata)

    def __repr__(self) -> str:
        return repr(self._state.metadata)

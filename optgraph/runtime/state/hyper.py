"""Hyperparameters that can be changed while training, with no recompiling."""

import functools
import struct
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, checked
from optgraph.base.signals import uninterrupted
from optgraph.format import contract, values
from optgraph.format.contract import Role
from optgraph.format.spec import Spec
from optgraph.native import runtime
from optgraph.runtime.state import settings
from optgraph.runtime.state.protocol import StepProtocol

# A setting's key, and its group's index or None.
_Name: TypeAlias = tuple[str, int | None]
# The structs of these names in native/protocol.h.
_SETTING, _ORDER, _CHANGE = map(struct.Struct, ("qdddq", "qqqd", "qd"))


class _Rules(NamedTuple):
    """The protocol's two tables, and what is needed to name their rows."""

    setting_table: bytes
    order_table: bytes
    rows: dict[_Name, int]
    orders: list[settings.Order]


class Hyperparameters:
    """The `hyper/` inputs of a state, and which entries of them the user has set."""

    def __init__(self, spec: Spec, arrays: Mapping[str, Array], protocol: StepProtocol) -> None:
        self.spec, self._arrays, self._protocol = spec, arrays, protocol.native
        #: In the order in which they were first set.
        self.changed: dict[_Name, float] = {}

    def get(self, key: str, group: int | None = None) -> float:
        return float(self._arrays[Role.HYPER.of(key)][() if group is None else group])

    def set(self, given: Mapping[str, object], group: int | None = None) -> None:
        """Change these settings of one group, or these shared ones: all of them, or none."""
        new = {
            (key, group): checked(self._label(key, group), value, values.number)
            for key, value in given.items()
        }
        rules = self._rules
        changes = b"".join(_CHANGE.pack(rules.rows[name], value) for name, value in new.items())
        with uninterrupted():
            refusal = self._protocol.change_settings(
                rules.setting_table, rules.order_table, changes
            )
            if refusal:
                raise OptgraphError(self._explain(refusal, new))
            self.changed |= new

    def reset(self, changes: Mapping[_Name, float]) -> None:
        """Go back to the manifest's values, but for `changes`, which must have been checked."""
        for name, default in contract.options(self.spec).items():
            self._arrays[name][...] = default
        self.changed = dict(changes)
        for (key, group), value in changes.items():
            self._arrays[Role.HYPER.of(key)][() if group is None else group] = value

    def checked(self, key: str, value: object, group: int | None) -> float:
        """Read a value as the manifest would read it for this setting."""
        allowed = settings.allowed_range(self.spec, key, group)
        return checked(self._label(key, group), value, allowed)

    @functools.cached_property
    def _rules(self) -> _Rules:
        place_of = settings.places_in(self._arrays)
        listed, orders = settings.of_manifest(self.spec), settings.orders(self.spec, place_of)
        return _Rules(
            b"".join(_SETTING.pack(*setting.row(place_of)) for setting in listed),
            b"".join(_ORDER.pack(x.first, x.second, x.limit, x.gap) for x in orders),
            {(setting.key, setting.group): row for row, setting in enumerate(listed)},
            orders,
        )

    def _label(self, key: str, group: int | None) -> str:
        return key if group is None else f"{key} of the group {self.spec.groups[group].name!r}"

    def _explain(self, refusal: int, changes: Mapping[_Name, float]) -> str:
        if refusal == runtime.REFUSED_OUT_OF_ORDER:
            return self._rules.orders[self._protocol.culprit].problem
        if refusal == runtime.REFUSED_OUT_OF_RANGE:
            (key, group), value = list(changes.items())[self._protocol.culprit]
            allowed = settings.allowed_range(self.spec, key, group)
            return f"{self._label(key, group)}: must be {allowed}, got {value:.15g}"
        return "a step is part-way, so its settings cannot change until it ends"

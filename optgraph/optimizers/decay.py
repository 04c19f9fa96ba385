"""The decoupled weight decay of the built-in rules, which their switch `cautious` masks."""

from collections.abc import Callable, Mapping

from optgraph import custom
from optgraph.language.declarations import SettingError
from optgraph.language.definition import Settings
from optgraph.language.symbolic import Operand, Symbol


def decay_term(param: Symbol, weight_decay: Operand, direction: Symbol, cautious: bool) -> Symbol:
    """The term weight_decay param, to add to an update that has the signs of `direction`."""
    decay = custom.decoupled_decay(param, weight_decay)
    return custom.cautious_decay(decay, param, direction) if cautious else decay


def cautious_needs(switch: str) -> Callable[[Settings, Mapping[str, object]], Settings]:
    """The `settle` of a rule whose decay is decoupled only while this switch is on."""

    def settle(settings: Settings, given: Mapping[str, object]) -> Settings:
        if settings["cautious"] and not settings[switch]:
            raise SettingError("cautious", f"needs a decoupled decay; turn on `{switch}`")
        return settings

    return settle

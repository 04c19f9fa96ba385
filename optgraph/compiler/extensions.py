"""The modules outside optgraph that have registered an optimizer or a codec.

Importing such a module registers it, so another process needs only these names.
"""

from typing import Any

from optgraph.base.errors import OptgraphError

_modules: dict[str, None] = {}


def add(registry: dict[str, Any], name: str, record: object) -> None:
    """Register a record, and remember the module that defines its class."""
    module = type(record).__module__
    if name in registry or module == "__main__":
        raise OptgraphError(f"{name!r} needs a name of its own, and a module that can be imported")
    registry[name] = record
    if module.partition(".")[0] != "optgraph":
        _modules[module] = None


def modules() -> tuple[str, ...]:
    return tuple(_modules)

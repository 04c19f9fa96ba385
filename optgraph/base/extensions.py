"""The modules outside optgraph that have registered an optimizer or a codec.

Importing such a module registers it, so another process needs only these names.
"""

from optgraph.base.errors import OptgraphError

_modules: dict[str, None] = {}


def note(extension: object) -> None:
    """Remember the module that defines an optimizer, or the class of a codec."""
    module = extension.__module__
    if module == "__main__":
        raise OptgraphError("register an optimizer or a codec in a module that can be imported")
    if module.partition(".")[0] != "optgraph":
        _modules[module] = None


def modules() -> tuple[str, ...]:
    return tuple(_modules)

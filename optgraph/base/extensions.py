"""The modules outside optgraph that have registered an optimizer or a codec.

Importing such a module registers it, so another process needs only these names.
"""

from optgraph.base.errors import OptgraphError

_modules: dict[str, None] = {}


def note(extension: object) -> None:
    """Remember the module that defines the class of an optimizer or a codec."""
    module = type(extension).__module__
    if module == "__main__":
        raise OptgraphError(f"define {type(extension).__name__} in a module that can be imported")
    if module.partition(".")[0] != "optgraph":
        _modules[module] = None


def modules() -> tuple[str, ...]:
    return tuple(_modules)

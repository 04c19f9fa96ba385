"""A manifest that optgraph has put together from the arguments of one of its classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from optgraph.manifest.document import Document, Location


@dataclass(frozen=True)
class Arguments(Document):
    """Its errors name the argument that the user gave, since the user has seen no manifest."""

    # The arguments whose names are not their keys' paths, such as "max_grad_norm" for "clip.norm".
    names: Mapping[str, str] = field(default_factory=dict)

    def describe(self, location: Location, problem: str) -> str:
        path = ".".join(map(str, location))
        return f"{self.names.get(path, path)}: {problem}" if path else problem

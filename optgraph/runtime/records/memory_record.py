"""A record as a dict: what `state_dict` makes and `load_state_dict` takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, brief
from optgraph.runtime.arrays import recoding
from optgraph.runtime.arrays.layout import tensor_of
from optgraph.runtime.arrays.views import as_array
from optgraph.runtime.records import library_buffers
from optgraph.runtime.records.info import Info
from optgraph.runtime.records.record import FORMAT

_INFO = "info"


def as_dict(arrays: Mapping[str, Array], info: Info) -> dict[str, Any]:
    """Copies of the arrays and the metadata, in one dict."""
    copies = {name: np.array(array, order="C") for name, array in arrays.items()}
    copies |= library_buffers.buffers_of(info)
    return copies | {_INFO: info.as_json() | {"format": FORMAT}}


class MemoryRecord:
    """A `StoredRecord` whose tensors are arrays in memory."""

    label = "the state dict"

    def __init__(self, arrays: Mapping[str, Array], info: Info) -> None:
        self._arrays, self.info = arrays, info
        self.tensors = {name: tensor_of(name, array) for name, array in arrays.items()}

    @staticmethod
    def from_dict(content: Any) -> "MemoryRecord":
        """Check what `as_dict` made, and view it without copying."""
        try:
            version, info = content[_INFO]["format"], Info.from_json(content[_INFO])
            is_newer = version > FORMAT
        except (ValueError, TypeError, LookupError):
            raise OptgraphError(f"expected what state_dict() gives, got {brief(content)}") from None
        if is_newer:
            raise OptgraphError(f"the state dict has format {version}; upgrade optgraph")
        names = [name for name in content if name not in (_INFO, *library_buffers.NAMES)]
        return MemoryRecord({str(n): as_array(content[n], repr(n)) for n in names}, info)

    def verify(self) -> None:
        """Memory has no checksums to compare."""

    def elements_of(self, name: str) -> recoding.Elements:
        return recoding.elements_of(self._arrays[name])

    def read_into(self, targets: Mapping[str, Array]) -> None:
        for name, target in targets.items():
            target[...] = self._arrays[name]

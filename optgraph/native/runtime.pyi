from collections.abc import Callable
from typing import Any

from optgraph.base.dtypes import Array

def run(tasks: int, count: int, threads: int, parallel: int = 0, team: int = 0, /) -> None:
    """Run the tasks at this address, without the GIL. `parallel` is a host's GOMP_parallel."""

def cpu_feature(index: int, /) -> str | None: ...
def cpu_name() -> str: ...

class Locator:
    def __init__(
        self,
        # A key, a dtype, its DLPack code and size, the DLPack device, the bytes spanned, and int64
        # (size, stride)s.
        expected: tuple[tuple[Any, Any, int, int, tuple[int, int], int, bytes], ...],
        numpy_type: type,
        forbidden: Array,
        addresses: Array,
        /,
    ) -> None: ...
    def locate(
        self,
        arrays: dict[Any, Any] | list[Any],
        tensor_type: type = ...,
        parameter_type: type = ...,
        ask_python: Callable[[int, Any], int] = ...,
        *torch_functions: Any,
    ) -> tuple[int, int]:
        """Fills in `addresses`. Counts torch's tensors that it found, and all found or None."""

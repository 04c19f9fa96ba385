"""`optgraph.EMA`."""

from collections.abc import Mapping
from typing import Any

from optgraph.api.loading import compile_spec
from optgraph.api.program import thread_count
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError
from optgraph.format.spec import Spec
from optgraph.manifest.resolve import read_manifest
from optgraph.runtime.arrays.devices import Device
from optgraph.runtime.averages.standalone_ema import StandaloneEma
from optgraph.runtime.backends.backend import Backend


class EMA(StandaloneEma):
    """An exponential moving average of a dict or a list of arrays, on compiled kernels.

    Args:
        decay: By default 0.9999, or no limit for the schedules `swa` and `power`.
        threads: At most this many; by default all the cores that the process may use.
        settings: The other keys of a manifest's `ema`, such as `schedule` and `update_every`.
    """

    def __init__(
        self, decay: float | None = None, *, threads: int | None = None, **settings: Any
    ) -> None:
        count = thread_count(threads)
        if decay is None and str(settings.get("schedule")).lower() not in ("swa", "power"):
            decay = 0.9999
        ema = settings if decay is None else {"decay": decay, **settings}
        try:
            checked = read_manifest({"parameters": {"any": []}, "ema": ema})
        except OptgraphError as error:
            raise OptgraphError(str(error).replace("manifest: ", "")) from None

        def make_backend(spec: Spec, device: Device, arrays: Mapping[str, Array]) -> Backend:
            return compile_spec(spec)._factory("tvm", device)(arrays, count)

        super().__init__(checked, make_backend)

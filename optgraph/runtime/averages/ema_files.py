"""Records of an average, and its export as a model file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optgraph.base import dtypes
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, checked, listing
from optgraph.base.files import as_path, writing
from optgraph.format import values
from optgraph.format.contract import Count, tensor_name
from optgraph.format.spec import Spec, Tensor
from optgraph.runtime.arrays.layout import tensor_of
from optgraph.runtime.records import matching, tensor_file
from optgraph.runtime.records.info import Info
from optgraph.runtime.records.matching import LoadReport, kind_of
from optgraph.runtime.records.record import Record, require_kind, write_record


def _settings(schedule: str | None, hyper: Mapping[str, float]) -> dict[str, Any]:
    return {"the schedule": schedule} | {k: v for k, v in hyper.items() if k.startswith("ema_")}


def save_average(
    path: Any, average: Mapping[str, Array], count: Array, spec: Spec, is_list: bool = False
) -> None:
    arrays = {tensor_name("ema", name): array for name, array in average.items()}
    hyper = {key: value for key, value in spec.hyper.items() if key.startswith("ema_")}
    tensors = dict.fromkeys(average, 0)
    info = Info("ema", tensors=tensors, ema=spec.ema, hyper=hyper, is_list=is_list)
    write_record(path, arrays | {Count.EMA: count}, info)


def stored_average(record: Record) -> dict[str, Tensor]:
    """The averages in the record of an EMA or of a whole state, by their tensors' names."""
    require_kind(record, "ema", "state")
    if Count.EMA not in record.tensors:
        raise OptgraphError(f"{record.label}: holds no EMA")
    names = {name: tensor_name("ema", name) for name in record.info.tensors}
    return {name: record.tensors[key] for name, key in names.items() if key in record.tensors}


def check_average(record: Record, arrays: Mapping[str, Array], spec: Spec) -> dict[str, Array]:
    """Refuse a record that does not fit a state's `arrays`. Returns those to read it into."""
    stored_average(record)
    keys = [*(tensor_name("ema", p.name) for p in spec.parameters), Count.EMA]
    targets = {key: arrays[key] for key in keys}
    wanted = {key: tensor_of(key, x) for key, x in targets.items()}
    report = LoadReport(
        [key for key in wanted if key not in record.tensors],
        [key for key in record.tensors if kind_of(key) == "ema" and key not in wanted],
    )
    problems = [f"the record lacks {key!r}" for key in report.missing]
    problems += [f"there is no place for {key!r}" for key in report.extra]
    problems += matching.mismatches(record, wanted)
    matching.refuse_unless_fitting(record, problems, report, strict=False)
    record.verify()
    info = record.info
    then = info.hyper | {c.key: c.value for c in info.changes if c.group is None}
    differences = matching.differing(_settings(info.ema, then), _settings(spec.ema, spec.hyper))
    matching.warn_of_differences(record, differences)
    return targets


def export_weights(path: Any, weights: Mapping[str, Array], dtype: Any) -> None:
    """A model file as transformers writes them, streamed."""
    wanted = None if dtype is None else checked("dtype", dtype, values.dtype)
    if "__metadata__" in weights:
        raise OptgraphError("safetensors does not allow a tensor named '__metadata__'")
    if odd := [name for name, x in weights.items() if x.dtype.name not in tensor_file.CODES]:
        raise OptgraphError(f"safetensors has no dtype for {listing(odd)}")
    tensors = [
        Tensor(name, x.shape, (x.dtype.name in dtypes.FLOATS and wanted) or x.dtype.name)
        for name, x in weights.items()
    ]
    tensors = tensor_file.in_file_order(tensors)
    with writing(as_path(path)) as file, np.errstate(over="ignore"):
        file.write(tensor_file.encode_header(tensors, {"format": "pt"}))
        for tensor in tensors:
            for piece in tensor_file.pieces(np.asarray(weights[tensor.name])):
                rounded = piece.astype(tensor.dtype, copy=False)
                if rounded is not piece and _overflows(piece, rounded):
                    raise OptgraphError(f"{tensor.name!r} has values too large for {tensor.dtype}")
                file.write(tensor_file.raw(rounded).data)


def _overflows(values: Array, rounded: Array) -> bool:
    """A mask of the lowest number may become one of -inf, as it does in torch."""
    lost = values[np.isinf(rounded) & np.isfinite(values)]
    return bool((lost != dtypes.LIMITS[values.dtype.name].min).any())

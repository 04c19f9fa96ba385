"""Records of an average, and its export as a model file."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, checked, listing
from optgraph.base.files import as_path, writing
from optgraph.format import values
from optgraph.format.averages import Ema
from optgraph.format.contract import Count, tensor_name, updates_of
from optgraph.format.spec import Spec, Tensor
from optgraph.runtime.arrays.layout import tensor_of
from optgraph.runtime.records import matching, tensor_file
from optgraph.runtime.records.info import Info
from optgraph.runtime.records.matching import LoadReport, kind_of
from optgraph.runtime.records.precision import converted
from optgraph.runtime.records.record import Record, StoredRecord, require_kind


def as_record(
    average: Mapping[str, Array], count: Array, spec: Spec, ema: Ema, is_list: bool = False
) -> tuple[dict[str, Array], Info]:
    """The record of one average alone. It has the plain names, so that any other can load it."""
    arrays = {tensor_name("ema", name): array for name, array in average.items()}
    tensors, hyper = dict.fromkeys(average, 0), ema.numbers(spec.hyper)
    info = Info("ema", tensors=tensors, ema=ema.schedule, hyper=hyper, is_list=is_list)
    return arrays | {Count.EMA: count}, info


def _as_stored(record: Record, ema: Ema) -> Ema:
    """The record's average that `ema` takes: its only one, that of its name, or of its slot."""
    require_kind(record, "ema", "state")
    slot = ema.slot if record.info.kind == "state" else "ema"
    named = {x.name: x.slot for x in record.info.emas if x.name}
    if ema.name in named:
        slot = named[ema.name]
    elif ema.name and slot in named.values():
        raise OptgraphError(f"{record.label}: holds no EMA {ema.name}, only {listing([*named])}")
    if updates_of(slot) not in record.tensors:
        raise OptgraphError(f"{record.label}: holds no {ema.label.removeprefix('the ')}")
    return next((x for x in record.info.emas if x.slot == slot), ema)


def stored_average(record: Record, ema: Ema) -> dict[str, Tensor]:
    """The averages in the record of an EMA or of a whole state, by their tensors' names."""
    slot = _as_stored(record, ema).slot
    names = {name: tensor_name(slot, name) for name in record.info.tensors}
    return {name: record.tensors[key] for name, key in names.items() if key in record.tensors}


def in_precision_of(record: StoredRecord, spec: Spec, ema: Ema) -> Record:
    """The record, with the average that `ema` takes in the dtypes that it has in `spec`."""
    slot = _as_stored(record, ema).slot
    parameters = (replace(p, slots=p.slots | {slot: p.slots[ema.slot]}) for p in spec.parameters)
    return converted(record, replace(spec, parameters=tuple(parameters)))


def check_average(
    record: Record, arrays: Mapping[str, Array], spec: Spec, ema: Ema
) -> dict[str, Array]:
    """Refuse a record that does not fit a state's `arrays`. Returns those to read it into."""
    stored = _as_stored(record, ema)
    targets = {
        tensor_name(stored.slot, p.name): arrays[tensor_name(ema.slot, p.name)]
        for p in spec.parameters
    }
    targets[updates_of(stored.slot)] = arrays[updates_of(ema.slot)]
    wanted = {key: tensor_of(key, x) for key, x in targets.items()}
    report = LoadReport(
        [key for key in wanted if key not in record.tensors],
        [key for key in record.tensors if kind_of(key) == stored.slot and key not in wanted],
    )
    problems = [f"the record lacks {key!r}" for key in report.missing]
    problems += [f"there is no place for {key!r}" for key in report.extra]
    problems += matching.mismatches(record, wanted)
    matching.refuse_unless_fitting(record, problems, report, strict=False)
    record.verify()
    info = record.info
    then = info.hyper | {c.key: c.value for c in info.changes if c.group is None}
    differences = matching.differing(_settings(stored, then), _settings(ema, spec.hyper))
    matching.warn_of_differences(record, differences)
    return targets


def _settings(ema: Ema, hyper: Mapping[str, float]) -> dict[str, Any]:
    return {"the schedule": ema.schedule} | ema.numbers(hyper)


def checked_dtype(dtype: object) -> str | None:
    """The `dtype` that a user wants a file's floating-point tensors in, if any."""
    return None if dtype is None else checked("dtype", dtype, values.dtype)


def export_weights(path: Any, weights: Mapping[str, Array], dtype: object) -> None:
    """A model file as transformers writes them, streamed."""
    tensors = [Tensor(name, x.shape, x.dtype.name) for name, x in weights.items()]
    write_model(path, tensors, lambda name: tensor_file.pieces(np.asarray(weights[name])), dtype)


def write_model(
    path: Any, tensors: list[Tensor], pieces_of: Callable[[str], Iterable[Array]], dtype: object
) -> None:
    """As `export_weights`. `pieces_of` gives a tensor's values in row-major order, by its name."""
    wanted = checked_dtype(dtype)
    if any(tensor.name == "__metadata__" for tensor in tensors):
        raise OptgraphError("safetensors does not allow a tensor named '__metadata__'")
    if odd := [tensor.name for tensor in tensors if tensor.dtype not in tensor_file.CODES]:
        raise OptgraphError(f"safetensors has no dtype for {listing(odd)}")
    tensors = tensor_file.in_file_order(tensor_file.with_floats_as(tensors, wanted))
    with writing(as_path(path)) as file:
        file.write(tensor_file.encode_header(tensors, {"format": "pt"}))
        for tensor in tensors:
            for piece in pieces_of(tensor.name):
                file.write(tensor_file.raw(tensor_file.rounded(piece, tensor)).data)

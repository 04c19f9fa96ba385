"""Recognise a file of optimizer state, and write it in another form."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from optgraph.base.errors import OptgraphError, listing
from optgraph.convert import burn, onnxruntime, torch_export, torch_state
from optgraph.convert.adam_state import AdamState, as_record, fit_to_manifest, widened
from optgraph.embed.checkpoint import IDENTIFIER, read_checkpoint, write_checkpoint
from optgraph.embed.state import embedded_info
from optgraph.format import codecs, contract
from optgraph.format.contract import GIVEN, role_of
from optgraph.format.spec import Spec
from optgraph.manifest import patterns
from optgraph.runtime.records import matching
from optgraph.runtime.records.memory_record import MemoryRecord
from optgraph.runtime.records.precision import converted, unpacked
from optgraph.runtime.records.record import (
    StoredRecord,
    open_record,
    read_arrays,
    require_kind,
    write_record,
)
from optgraph.runtime.records.summary import looks_like_record


def to_record(
    source: Path, output: Path, spec: Spec | None, model: Path | None, transpose: Sequence[str]
) -> None:
    """Convert a file of any known kind to a record, with the arguments of `optgraph convert`."""
    if source.is_dir():
        raise OptgraphError(
            f"{source}: is a folder; give the optimizer's file in it, such as Trainer's "
            "optimizer.pt"
        )
    if spec and looks_like_record(source) and not (model or transpose):
        _to_precision(source, output, spec)
        return
    try:
        with source.open("rb") as file:
            start = file.read(8)
        checkpoint = read_checkpoint(source) if start[4:] == IDENTIFIER else None
        if checkpoint and (info := embedded_info(checkpoint)):
            if spec or model or transpose:
                raise OptgraphError(
                    f"{source}: has an embedded step, which names its own tensors; convert it "
                    "without --manifest, --model and --transpose"
                )
            onnxruntime.write_embedded_as_record(checkpoint, info, output)
            return
        if checkpoint:
            state = onnxruntime.stock_state(checkpoint, source)
        else:
            state = _read(source, start, spec, model)
    except OSError as error:
        raise OptgraphError(f"{error.filename}: cannot read: {error.strerror}") from None
    state = _transposed(state, transpose)
    state = fit_to_manifest(state, codecs.unpacked(spec), source) if spec else widened(state)
    arrays, info = as_record(state)
    if spec and spec.is_packed:
        record = converted(MemoryRecord(arrays, info), spec)
        arrays, info = read_arrays(record, record.tensors), record.info
    write_record(output, arrays, info)


def _to_precision(source: Path, output: Path, spec: Spec) -> None:
    """Write a record again, in the precision of a manifest."""
    with open_record(source) as stored:
        require_kind(stored, "state")
        record = converted(stored, spec)
        wanted = {tensor.name: tensor for tensor in contract.state_tensors(spec)}
        problems = list(matching.mismatches(record, wanted))
        held = (name for name in record.tensors if contract.is_tensor(name))
        if extra := [x for x in held if x not in wanted and role_of(x) not in GIVEN]:
            problems.append(f"there is no place for {listing(extra)}")
        if problems:
            raise OptgraphError("\n  ".join([f"{source}: does not fit the manifest", *problems]))
        stored.verify()
        write_record(output, read_arrays(record, record.tensors), record.info)


def to_torch(source: Path, output: Path, spec: Spec | None) -> None:
    """Write a record as a file with the `state_dict` of torch's Adam or AdamW."""
    with _record(source) as record:
        _torch_files().save(torch_export.to_state_dict(unpacked(record), spec), output)


def to_onnxruntime(source: Path, output: Path, template: Path | None) -> None:
    """Write a record as a checkpoint of onnxruntime-training, by filling in `template`."""
    with _record(source) as record:
        old = read_checkpoint(template) if template else None
        write_checkpoint(output, onnxruntime.to_checkpoint(unpacked(record), old))


def _record(source: Path) -> AbstractContextManager[StoredRecord]:
    if source.exists() and not looks_like_record(source):
        raise OptgraphError(f"{source}: not an optgraph record; convert it --to optgraph first")
    return open_record(source)


def _read(source: Path, start: bytes, spec: Spec | None, model: Path | None) -> AdamState:
    """The state in a file of torch or burn, which is told by its first bytes, `start`."""
    if looks_like_record(source):
        with open_record(source):
            raise OptgraphError(
                f"{source}: is an optgraph record already; --manifest alone converts its precision"
            )
    if start.startswith(burn.BURNPACK_MAGIC):
        return burn.read_burnpack(source)
    # A zip archive, or the pickle that torch wrote before 1.6.
    if start.startswith((b"PK", b"\x80")):
        return torch_state.from_state_dict(_torch_files().load(source), spec, source)
    # gzip, or a small MessagePack map.
    if start.startswith((b"\x1f\x8b", b"\x82", b"\x83")):
        return burn.read_named_mpk(source, model)
    raise OptgraphError(
        f"{source}: not a file of torch.save or of onnxruntime-training, nor burn's NamedMpk or "
        "burnpack, which alone of burn's formats are read"
    )


def _transposed(state: AdamState, wanted: Sequence[str]) -> AdamState:
    """The state with the matrices transposed whose names match one of these patterns."""
    matrices = {name: x for name, x in state.tensors.items() if len(x.shape or ()) == 2}
    turned = {}
    for pattern in wanted:
        names = patterns.Names(matrices).matching(pattern)
        if not names:
            raise OptgraphError(f"--transpose: {pattern!r} matches no matrix of the file")
        for name in names:
            slots = {slot: array.T for slot, array in matrices[name].slots.items()}
            copies = {slot: array.T for slot, array in matrices[name].copies.items()}
            turned[name] = replace(matrices[name], slots=slots, copies=copies)
    return replace(state, tensors=state.tensors | turned)


def _torch_files() -> ModuleType:
    """The module for torch's files, which is imported only now because it needs torch."""
    try:
        from optgraph.convert import torch_files
    except ImportError:
        raise OptgraphError("reading and writing torch's files needs: pip install torch") from None
    return torch_files

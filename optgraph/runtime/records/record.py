"""Write a record, and open one so that it can be checked whole before any of it is used."""

import contextlib
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

import numpy as np
from xxhash import xxh3_64

from optgraph.base import dtypes
from optgraph.base.cores import available_cores
from optgraph.base.dtypes import Array
from optgraph.base.errors import OptgraphError, listing
from optgraph.base.files import as_path, writing
from optgraph.base.system import system
from optgraph.format.contract import Count
from optgraph.format.spec import Tensor
from optgraph.runtime.arrays.layout import tensor_of
from optgraph.runtime.arrays.recoding import Elements
from optgraph.runtime.records import library_buffers, tensor_file
from optgraph.runtime.records.info import Info
from optgraph.runtime.records.tensor_file import PIECE_BYTES, StoredTensor, pieces, raw

# The format that is written. Format 1 had no packed state, and is read in the same way.
FORMAT = 2
_FORMAT, _INFO = "optgraph.format", "optgraph.info"
_TENSOR_CHECKSUMS, _HEADER_CHECKSUM = "optgraph.checksums", "optgraph.checksum"
_KINDS = {
    "state": "a TrainState",
    "ema": "an EMA",
    "running": "a RunningState",
    "snapshot": "emas.snapshot()",
}
_MOST_READERS = 8
_READ_BYTES = 1 << 23
_SYNC_BYTES = 1 << 26

Result = TypeVar("Result")


class Record(Protocol):
    """A record in a file or in memory."""

    @property
    def label(self) -> str:
        """What errors call it, such as its path."""

    @property
    def info(self) -> Info: ...
    @property
    def tensors(self) -> Mapping[str, Tensor]: ...
    def verify(self) -> None:
        """Raise `OptgraphError` if it is damaged. Call this before changing any state."""

    def read_into(self, targets: Mapping[str, Array]) -> None:
        """Copy the tensors with these names into the arrays."""


class StoredRecord(Record, Protocol):
    """A record as it is stored, without conversion, which can therefore be read in pieces."""

    def elements_of(self, name: str) -> Elements:
        """A function that reads a range of a tensor's elements, in row-major order."""


def read_arrays(record: Record, names: Iterable[str]) -> dict[str, Array]:
    """These tensors of a record, as new arrays."""
    tensors = (record.tensors[name] for name in names)
    arrays = {t.name: np.empty(t.shape, dtypes.NUMPY[t.dtype]) for t in tensors}
    record.read_into(arrays)
    return arrays


def require_kind(record: Record, *kinds: str) -> None:
    """Refuse a record whose `Info.kind` is none of `kinds`."""
    if record.info.kind not in kinds:
        found = _KINDS.get(record.info.kind, repr(record.info.kind))
        raise OptgraphError(f"{record.label}: is the record of {found}, not of {_KINDS[kinds[0]]}")


def write_record(
    path: object, arrays: Mapping[str, Array], info: Info, dtype: str | None = None
) -> None:
    """Write a record to a file, whole or not at all, without copying whole tensors.

    With `dtype`, all that is floating-point is stored in that.
    """
    arrays = {**arrays, **library_buffers.buffers_of(info)}
    described = (tensor_of(name, x) for name, x in arrays.items())
    tensors = tensor_file.in_file_order(tensor_file.with_floats_as(described, dtype))
    text = json.dumps(info.as_json(), ensure_ascii=False)

    def header(checksums: dict[str, str]) -> bytes:
        metadata = {
            _FORMAT: str(FORMAT),
            _INFO: text,
            _TENSOR_CHECKSUMS: json.dumps(checksums, ensure_ascii=False),
        }
        metadata[_HEADER_CHECKSUM] = _header_checksum(tensors, metadata)
        return tensor_file.encode_header(tensors, metadata)

    checksums = {tensor.name: xxh3_64().hexdigest() for tensor in tensors}
    with writing(as_path(path)) as file, _syncing(file) as written:
        # Checksums have a fixed length, so the header can be written once they are known.
        file.seek(len(header(checksums)))
        for tensor in tensors:
            checksum = xxh3_64()
            for view in pieces(np.asarray(arrays[tensor.name])):
                # A copy, since a forward pass may write to a bound buffer meanwhile.
                piece = raw(tensor_file.rounded(view.copy(), tensor))
                checksum.update(piece.data)
                written(file.write(piece.data))
            checksums[tensor.name] = checksum.hexdigest()
        file.seek(0)
        file.write(header(checksums))


@contextlib.contextmanager
def _syncing(file: BinaryIO) -> Iterator[Callable[[int], None]]:
    """Flush a file to the disk on another thread while it is being written.

    It gives a function to call with the number of bytes after each write.
    """
    syncs: list[Future[None]] = []
    waiting = 0

    def written(count: int) -> None:
        nonlocal waiting
        waiting += count
        if waiting > _SYNC_BYTES and all(sync.done() for sync in syncs[-1:]):
            waiting = 0
            with contextlib.suppress(RuntimeError):  # no threads start while Python exits
                syncs.append(pool.submit(os.fsync, file.fileno()))

    with ThreadPoolExecutor(1) as pool:
        yield written
    for sync in syncs:
        sync.result()  # a disk reports each error only once


def _header_checksum(tensors: Iterable[Tensor], metadata: Mapping[str, str]) -> str:
    described = sorted([tensor.name, tensor.dtype, list(tensor.shape)] for tensor in tensors)
    entries = sorted(item for item in metadata.items() if item[0] != _HEADER_CHECKSUM)
    return xxh3_64(json.dumps([described, entries]).encode()).hexdigest()


@contextlib.contextmanager
def open_record(path: object, assumed: Info | None = None) -> Iterator["FileRecord"]:
    """Open a record's file and check its header. Its tensors are not read yet.

    `assumed` describes a file that has a state's tensors and no metadata, as a C host writes.
    """
    path = as_path(path)
    try:
        descriptor = system.open_to_read(path)
        try:
            yield FileRecord(path, descriptor, assumed)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise OptgraphError(f"{path}: cannot read the record: {error.strerror}") from None


class FileRecord:
    """A record in an open file.

    It reads through one descriptor, so a save that replaces the file meanwhile does no harm.
    """

    # None for a C host's file, which has none.
    _checksums: dict[str, str] | None

    def __init__(self, path: Path, descriptor: int, assumed: Info | None = None) -> None:
        self.label, self._descriptor = str(path), descriptor
        self._status = os.fstat(descriptor)
        try:
            if not stat.S_ISREG(self._status.st_mode):
                raise ValueError("not a file")
            entries, metadata, start = tensor_file.read_header(descriptor)
            is_bare = Count.APPLIED in entries and not any("optgraph" in key for key in metadata)
            self.format = FORMAT if is_bare and assumed else _format_of(metadata)
            self.tensors = self._stored = tensor_file.locate(entries, start, self._status.st_size)
            if is_bare and assumed:
                buffers = read_arrays(self, self.tensors.keys() & library_buffers.NAMES)
                self.info = library_buffers.described(assumed, buffers, self.label)
                self._checksums = None
                self._hide_library_buffers()
                return
            if metadata.get(_HEADER_CHECKSUM) != _header_checksum(self.tensors.values(), metadata):
                raise ValueError("damaged: its header does not match its checksum")
        except ValueError as error:
            raise OptgraphError(f"{path}: {error}") from None
        self._hide_library_buffers()
        try:
            self.info = Info.from_json(json.loads(metadata[_INFO]))
            self._checksums = dict(json.loads(metadata[_TENSOR_CHECKSUMS]))
        except (ValueError, TypeError, KeyError):
            raise OptgraphError(f"{path}: damaged: its metadata is incomplete") from None

    def _hide_library_buffers(self) -> None:
        """Leave the C library's buffers out of `tensors`, since they only repeat `info`."""
        self.tensors = {n: x for n, x in self.tensors.items() if n not in library_buffers.NAMES}

    def verify(self) -> None:
        if self._checksums is not None:
            found = self._for_each(self._stored, self._checksum)
            bad = [name for name in found if found[name] != self._checksums.get(name)]
            if bad:
                raise OptgraphError(f"{self.label}: damaged: wrong checksum for {listing(bad)}")
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
            raise OptgraphError(f"{self.label}: something is writing to it")

    def read_into(self, targets: Mapping[str, Array]) -> None:
        def read(tensor: StoredTensor) -> None:
            target = final = targets[tensor.name]
            if not isinstance(final, np.ndarray):  # it is on another device
                target = np.empty(final.shape, final.dtype)
            offset = tensor.offset
            is_direct = target.flags.c_contiguous
            for piece in pieces(target, _READ_BYTES if is_direct else PIECE_BYTES):
                landing = piece if is_direct else np.empty(piece.shape, piece.dtype)
                self._read(raw(landing), offset)
                if not is_direct:
                    piece[...] = landing
                offset += piece.nbytes
            if target is not final:
                final[...] = target

        self._for_each(targets, read)

    def elements_of(self, name: str) -> Elements:
        def read(start: int, stop: int) -> Array:
            piece = np.empty(stop - start, dtypes.NUMPY[self.tensors[name].dtype])
            self._read(raw(piece), self.tensors[name].offset + start * piece.itemsize)
            return piece

        return read

    def _checksum(self, tensor: StoredTensor) -> str:
        checksum, buffer = xxh3_64(), np.empty(min(PIECE_BYTES, tensor.length), np.uint8)
        for done in range(0, tensor.length, PIECE_BYTES):
            piece = buffer[: tensor.length - done]
            self._read(piece, tensor.offset + done)
            checksum.update(piece.data)
        return checksum.hexdigest()

    def _read(self, buffer: Array, offset: int) -> None:
        while len(buffer):
            count = system.read_at(self._descriptor, buffer.data, offset)
            if not count:
                raise OptgraphError(f"{self.label}: was truncated while it was being read")
            buffer, offset = buffer[count:], offset + count

    def _for_each(
        self, names: Iterable[str], work: Callable[[StoredTensor], Result]
    ) -> dict[str, Result]:
        """The result of `work` for each of these tensors. Large ones are spread over threads.

        That makes up for reading the file twice, once to check it and once to load it.
        """
        tensors = sorted((self._stored[name] for name in names), key=lambda t: -t.length)
        large = [tensor for tensor in tensors if tensor.length >= PIECE_BYTES]
        with ThreadPoolExecutor(min(available_cores(), _MOST_READERS)) as pool:
            try:
                started = pool.map(work, large)
            except RuntimeError:  # no threads start while Python exits
                started = map(work, large)
            small = [work(tensor) for tensor in tensors[len(large) :]]
            results = [*started, *small]
        return {tensor.name: result for tensor, result in zip(tensors, results, strict=True)}


def _format_of(metadata: Mapping[str, str]) -> int:
    """The format version in a file's metadata. `ValueError` says why it cannot be read."""
    if _FORMAT not in metadata:
        raise ValueError("a safetensors file, but not an optgraph record")
    if not metadata[_FORMAT].isdecimal():
        raise ValueError("damaged: its format version is not a number")
    if (version := int(metadata[_FORMAT])) > FORMAT:
        raise ValueError(
            f"has format {version}, and this optgraph reads up to {FORMAT}; upgrade optgraph"
        )
    return version

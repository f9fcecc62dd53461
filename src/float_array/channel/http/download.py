"""Downloads the versions of a served channel for one follower, using deltas where they save work.

A download runs on its own thread. It reads the headers, and then completes the tensors in the order
of the weight map, while a few more threads fetch the byte ranges that it will need next.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from float_array._runtime import process_hooks
from float_array._runtime.cell import Cell, Failure
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.channel.backend import IsLate
from float_array.channel.http.client import Client, Session, threads
from float_array.channel.http.files import DownloadedFile
from float_array.channel.http.store import DownloadStore
from float_array.channel.store.delta_reader import Cached, by_deltas
from float_array.checkpoints.filenames import ADAPTER_CONFIG, CONFIG
from float_array.checkpoints.load import load_from
from float_array.checkpoints.runs import Manifest, Run, read_manifest
from float_array.errors import DTypeError, FormatError, PendingError
from float_array.formats.delta import (
    BaseTensor,
    BaseTensors,
    Patched,
    TensorInfo,
    base_tensors_of,
    missing_file_error,
    weights_of,
)
from float_array.formats.packed import PackedArray, is_packed, stored_source
from float_array.kernels.memory import allocate
from float_array.sources.base import Source, owned
from float_array.sources.file import FileTensor
from float_array.sources.pending import Pending
from float_array.sources.scan import scan_into
from float_array.sources.views import unwrap_views
from float_array.storage.remote.errors import Transient
from float_array.system import CORES
from float_array.weights.weight_map import WeightMap

_CONNECTIONS = min(4, max(2, CORES))
_BATCH_BYTES = 16 << 20  # deltas are applied to this many bytes at a time, to use all cores
# After a larger download the connections are closed, which tells our server that it may release the
# version. It would otherwise wait for each connection's next request.
_MIN_CLOSING_BYTES = 1 << 20
_STALL_SECONDS = 1.0  # past its timeout, a follower abandons a download that stalls for this long

_ByteRange = tuple[DownloadedFile, int, int]


class Downloader:
    """Downloads one version at a time, and caches the last one if the channel uses deltas."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._last: _Download | None = None

    def read(
        self, number: int, ids: dict[int, str], pending: bool, is_late: IsLate
    ) -> WeightMap | None:
        """Return the weights of a version, or None if the server no longer has that version.

        `ids` has the IDs that the follower's version list gives, by version number.
        """
        last, cached = self._last, None
        if last is not None and last.process is process_hooks.process:
            last.stop_if_cancelled()
            last.wait(last.finished, is_late)  # its pending arrays may be the base of this version
        if last is not None and last.finished.done:
            cached = last.finished.value
        download = _Download(Session(self._client), number, ids, pending)
        try:
            self._last = download
            threads.post(partial(download.run, cached))
            download.wait(download.outcome, is_late)
        except BaseException:
            download.session.cancel()
            raise
        if isinstance(outcome := download.outcome.value.pop(), BaseException):
            try:
                raise outcome
            finally:
                del outcome
        return outcome


class _Download:
    """The download of one version.

    Attributes:
        outcome: Resolves to a list with the weights, an error, or None if the version is gone.
        finished: Resolves at the end, to the version that the next download can apply deltas to.
    """

    def __init__(self, session: Session, number: int, ids: dict[int, str], pending: bool) -> None:
        self.session, self.process = session, process_hooks.process
        self.outcome: Cell[list[WeightMap | BaseException | None]] = Cell()
        self.finished: Cell[Cached | None] = Cell()
        self._number, self._is_pending = number, pending
        self._store = DownloadStore(session, ids)
        self._cells: dict[str, tuple[Cell[Source], TensorInfo]] = {}  # of the pending arrays
        self._is_busy = False  # True while deltas are applied, which is not a stall of the server

    def wait(self, cell: Cell[Any], is_late: IsLate) -> None:
        """Block until `cell` is done. Raise Transient if the server stalls when time is up."""
        while not cell.done:
            with suppress(TimeoutError):
                cell.block(0.05)
            is_stalled = time.monotonic() - self.session.last_received > _STALL_SECONDS
            if is_stalled and not self._is_busy and not cell.done and is_late():
                root = self.session.client.root
                raise Transient(f"{root} stopped sending version {self._number}.")

    def stop_if_cancelled(self) -> None:
        """Interrupt the requests if the user has cancelled all the arrays that are not ready."""
        if (cells := self._cells) and all(cell.done for cell, _ in reversed(cells.values())):
            self.session.cancel()

    def run(self, cached: Cached | None) -> None:
        outcome: WeightMap | BaseException | None = None
        try:
            if (manifest := read_manifest(self._store.root.child(str(self._number)))) is not None:
                outcome, cached = self._read(manifest, cached)
        except BaseException as error:
            outcome = error
        self.session.cancel()  # stops the threads that fetch ahead
        self._store.forget_files()
        if unfinished := [cell for cell, _ in self._cells.values() if not cell.done]:
            failure = Failure(outcome if isinstance(outcome, BaseException) else self._gone_error())
            for cell in unfinished:
                cell.fail(failure)
        self._cells = {}
        self.finished.resolve(cached)
        if not self.outcome.done:
            self.outcome.resolve([outcome])
        del outcome

    def _gone_error(self) -> PendingError:
        return PendingError(
            f"Version {self._number} was removed from {self.session.client.root} before all of it "
            "was downloaded. Take the next version, and publish with a larger keep=."
        )

    def _read(
        self, manifest: Manifest, cached: Cached | None
    ) -> tuple[WeightMap | None, Cached | None]:
        """Return the version's weights or None if it is gone, and the version to cache."""
        folder = self._store.root.child(str(self._number))
        try:
            # `load` would only warn if it could not read a config.
            for name in manifest.files.keys() & {CONFIG, ADAPTER_CONFIG}:
                folder.child(name).read()
            # If a delta fails, a full read either avoids it or names the file that is at fault.
            with suppress(FormatError, FileNotFoundError, PermissionError):
                if found := by_deltas(Run(self._store.root), cached, self._number, manifest):
                    return self._complete(manifest, *found)
            self._store.forget_files()
            weights = load_from(folder, mmap=False)
            return self._complete(manifest, base_tensors_of(weights), weights)
        except (FormatError, FileNotFoundError, DTypeError) as error:
            if not self._store.is_current(self._number):
                return None, cached
            if isinstance(error, FileNotFoundError):
                raise missing_file_error(error.filename) from None
            raise

    def _complete(
        self, manifest: Manifest, tensors: BaseTensors, lazy: WeightMap
    ) -> tuple[WeightMap, Cached | None]:
        """Download the values of `lazy`, whose flattened arrays are `tensors`."""
        first_names: dict[int, str] = {}
        for name in lazy:
            first_names.setdefault(id(tensors[name]), name)
        distinct = {name: tensors[name] for name in first_names.values()}
        ranges = {name: _byte_ranges(tensor.source) for name, tensor in distinct.items()}
        if self._is_pending and not self.outcome.done:
            self.outcome.resolve([self._pending_map(lazy, tensors, distinct)])
        everything = [each for some in ranges.values() for each in some]
        done, uses = {}, Counter(each[:2] for each in everything)
        for step, batch in enumerate(_batches(distinct)):
            self.stop_if_cancelled()
            needed = [each for name in batch for each in ranges[name]]
            if self._cells and step == 0:  # the first pending array gets all the bandwidth
                self._fetch_ahead(needed)
            elif step == (1 if self._cells else 0):
                self._fetch_ahead(everything)
            for file, index in _indices(needed):
                file.fetch(index)
            for name, source in self._in_memory(batch).items():
                done[name] = distinct[name]._replace(source=source)
            for file, start, stop in needed:
                uses[file, start] -= 1
                if not uses[file, start] and file.part(start, stop) is not None:
                    file.release(start)
            for name in batch:
                self._resolve(name, done[name])
        ready = {name: done[first_names[id(tensor)]] for name, tensor in tensors.items()}
        for name in self._cells.keys() - done.keys():  # tied in these files, but not in the delta
            self._resolve(name, ready[name])
        if not manifest.deltas and manifest.nbytes > _MIN_CLOSING_BYTES:
            self.session.client.close_idle()
        weights = _described(weights_of(ready, lazy.metadata), lazy)
        return weights, Cached(self._number, ready) if manifest.deltas else None

    def _fetch_ahead(self, ranges: list[_ByteRange]) -> None:
        queue = deque(_indices(ranges))

        def fetch_all() -> None:
            with suppress(Exception):  # the download's own thread raises the same error
                while True:
                    file, index = queue.popleft()
                    file.fetch(index)

        for _ in range(min(_CONNECTIONS, len(queue) - 1)):
            threads.post(fetch_all)

    def _in_memory(self, batch: BaseTensors) -> dict[str, Source]:
        """Return the values of tensors whose bytes have been fetched, with no copy if possible."""
        sources: dict[str, Source] = {}
        jobs = []
        for name, (_, source, _) in batch.items():
            values, ranges = source.peek(), _byte_ranges(source)
            if values is None and ranges and not isinstance(source, Patched):
                file, start, stop = ranges[0]
                values = (
                    None if (part := file.part(start, stop)) is None else part.view(source.dtype)
                )
            if values is None:
                jobs.append((name, source, values := allocate(source.shape, source.dtype)))
            sources[name] = owned(values)
        if jobs:
            self._is_busy = True
            try:
                scan_into(jobs)
            finally:
                self.session.note_progress()
                self._is_busy = False
        return sources

    def _pending_map(
        self, lazy: WeightMap, tensors: BaseTensors, distinct: BaseTensors
    ) -> WeightMap:
        arrays: dict[int, BaseFloatArray] = {}
        self._cells = {name: (Cell(), tensor.info) for name, tensor in distinct.items()}
        for name, tensor in distinct.items():
            like, (cell, _) = lazy[name], self._cells[name]
            if is_packed(like):
                stored = wrap(Pending(cell, tensor.source.shape, tensor.source.dtype))
                arrays[id(tensor)] = PackedArray(stored, like.shape, like.dtype, name)
            else:
                arrays[id(tensor)] = wrap(Pending(cell, like.shape, like.dtype))
        weights = WeightMap({name: arrays[id(tensors[name])] for name in lazy}, lazy.metadata)
        return _described(weights, lazy)

    def _resolve(self, name: str, tensor: BaseTensor) -> None:
        cell, info = self._cells.get(name, (None, None))
        if cell is not None and info == tensor.info:
            cell.resolve(stored_source(tensor.info.array(name, tensor.source)))


def _described(weights: WeightMap, like: WeightMap) -> WeightMap:
    """Give `weights` the configs of `like`, but no reference to its files. Return `weights`."""
    weights.description = like.description
    weights._provenance = like._provenance._replace(replaced=None, folder=None)
    return weights


def _byte_ranges(source: Source) -> list[_ByteRange]:
    """Return the byte ranges that a flattened tensor is read from: its base, and its changes."""
    parts = [source]
    if isinstance(source, Patched):
        parts = [x.frames(0, len(x.rows) - 1) for x in source.patches if len(x.rows)]
        parts += [] if source.root is None else [source.root]
    stored = [x for x, _ in map(unwrap_views, parts) if isinstance(x, FileTensor) and x.nbytes]
    return [
        (x.file, x.offset, x.offset + x.nbytes)
        for x in stored
        if isinstance(x.file, DownloadedFile)
    ]


def _indices(ranges: list[_ByteRange]) -> list[tuple[DownloadedFile, int]]:
    """Return the file and the index of each request that byte ranges need, in order."""
    requests = ((file, i) for file, start, stop in ranges for i in file.ranges_in(start, stop))
    return list(dict.fromkeys(requests))


def _batches(tensors: BaseTensors) -> Iterator[BaseTensors]:
    """Yield the tensors in order. Those that need deltas applied are grouped, and others alone."""
    batch, size = {}, 0
    for name, tensor in tensors.items():
        batch[name], size = tensor, size + tensor.source.nbytes
        if size >= _BATCH_BYTES or not isinstance(tensor.source, Patched):
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch

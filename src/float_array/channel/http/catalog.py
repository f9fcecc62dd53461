"""What a server offers of a channel: its version list, and the files of each version.

A version in a store is served from its own files. A version that has no files with checksums, as
in shared memory, is presented as one safetensors file with a manifest. Every function may block.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash

from float_array._runtime.parallel import parallel_for
from float_array.channel.backend import ChannelBackend
from float_array.channel.shm.backend import ShmBackend
from float_array.checkpoints.filenames import MODEL_FILE
from float_array.checkpoints.runs import (
    CheckedStore,
    Manifest,
    Run,
    VersionId,
    checksums_of,
    read_manifest,
)
from float_array.checkpoints.version_list import VersionList
from float_array.errors import FormatError
from float_array.formats import safetensors
from float_array.kernels.memory import bytes_of
from float_array.sources.base import Source
from float_array.sources.materialize import values_of
from float_array.storage.checksums import BLOCK_BYTES, Checksums
from float_array.storage.remote.file import RANGE_BYTES
from float_array.storage.shm.segment import Segment
from float_array.storage.store import MANIFEST, Location
from float_array.weights.weight_map import WeightMap
from float_array.workers.shm_placement import find_segment

# The number of old versions whose manifests are looked for again after each change. The folder of a
# pruned version remains if a user has added a file to it.
_RECHECKED_VERSIONS = 64


class OfferedFile(NamedTuple):
    """A file that a server can send.

    Attributes:
        read: Returns the first part of the bytes from a start to a stop offset, of at least a byte.
        blocks: Whether `read` may wait for a disk or a network.
        locate: Returns the segment of shared memory that holds the bytes that `read` returns for a
            start offset, and their offset there. It returns None if they are elsewhere.
    """

    size: int
    read: Callable[[int, int], memoryview]
    blocks: bool = False
    locate: Callable[[int], tuple[Segment, int] | None] = lambda _: None


class Offer(NamedTuple):
    """An open version, which stays readable after it is pruned, unless it is in a bucket."""

    files: Mapping[str, OfferedFile | Exception]  # including the manifest
    entry: str | None  # the file that a follower reads last, if that is known


def _in_memory(head: bytes, tensors: Sequence[Source] = ()) -> OfferedFile:
    """Return a file that consists of the bytes `head`, and then the values of `tensors`."""
    buffers = [memoryview(head), *[bytes_of(values_of(x)).data for x in tensors]]
    segments = [None, *map(find_segment, tensors)]
    starts = [*accumulate(map(len, buffers), initial=0)]

    def locate(start: int) -> tuple[Segment, int] | None:
        found = segments[index := bisect_right(starts, start) - 1]
        return found and (found[0], found[1].offset + start - starts[index])

    def read(start: int, stop: int) -> memoryview:
        index = bisect_right(starts, start) - 1
        return buffers[index][start - starts[index] : stop - starts[index]]

    return OfferedFile(starts[-1], read, locate=locate)


def _offer_weights(weights: WeightMap, fields: Manifest) -> Offer:
    """Present weights as a version with one safetensors file, without copying their values."""
    plan = safetensors.plan(weights, {"format": "pt"} | weights.metadata)
    file = _in_memory(plan.header, [array._fa_source for _, array, _ in plan.tensors])
    checksums = Checksums(plan.parts())

    def compute(block: int) -> None:
        content = file.read(*checksums.edges[block : block + 2])
        checksums.set(block, xxhash.xxh3_64_digest(content))

    parallel_for(compute, range(checksums.count))
    manifest = fields._replace(
        files={MODEL_FILE: file.size},
        nbytes=weights.nbytes,
        base=None,
        deltas=False,
        entry=MODEL_FILE,
        delta=None,
        checksums={MODEL_FILE: checksums.to_json()},
    )
    files = {MODEL_FILE: file, MANIFEST: _in_memory(manifest.encoded())}
    return Offer(files, MODEL_FILE)


def _offer_files(folder: Location, manifest: Manifest) -> Offer:
    """Open the files of a stored version. They are verified, so only published bytes are sent."""
    store = CheckedStore(folder.store, folder.path, manifest)

    def open_file(name: str) -> OfferedFile | Exception:
        try:
            if (checksums := checksums_of(folder, manifest, name)) is None:
                raise FormatError(f"{folder.child(MANIFEST).path} lacks the checksums of a file.")
            file = store.open(folder.child(name).path, False)
        except (FormatError, PermissionError) as error:  # the version may not need this file
            return error.with_traceback(None)
        edges, limit = checksums.edges, RANGE_BYTES if file.is_remote else BLOCK_BYTES

        def read(start: int, stop: int) -> memoryview:
            stop = min(stop, edges[bisect_right(edges, start + limit) - 1])  # ends with a block
            file.read_into(start, out := np.empty(stop - start, np.uint8).data)
            return out

        return OfferedFile(file.size, read, blocks=True)

    files = dict(zip(manifest.files, store.map_concurrent(open_file, manifest.files), strict=True))
    return Offer(files | {MANIFEST: _in_memory(manifest.encoded())}, manifest.entry)


class Catalog:
    """Lists and opens the versions of a channel for a server."""

    def __init__(self, backend: ChannelBackend) -> None:
        self.backend = backend
        self._run = backend if isinstance(backend, Run) else None
        self._state: object = None  # what `_list` was made from
        self._list = VersionList([], None, {})
        self._prepared: tuple[VersionId, Future[Offer | None]] | None = None

    def version_list(self) -> VersionList:
        """Return the channel's current version list. Only one thread at a time may call this."""
        backend = self.backend
        while True:
            closed, newest = backend.has_ended(), backend.newest()
            numbers = backend.numbers() if self._run is None else self._run.numbered()
            if (state := (closed, newest, numbers)) == self._state:
                return self._list
            pins = backend.pins(skip_damaged=True)
            # A publish between these reads can prune `newest`, or move a pin past it.
            is_listed = newest is None or newest.number in numbers
            is_ahead = newest is not None and max(pins.values(), default=-1) > newest.number
            if (is_listed and not is_ahead) or backend.newest() == newest:
                break
        versions = self._published([n for n in numbers if newest and n <= newest.number])
        if newest and newest.number not in versions:
            versions.append(newest.number)
        newest_id = str(newest.token) if newest and newest.token else None
        pins = {pin: number for pin, number in pins.items() if number in versions}
        self._state, self._list = state, VersionList(versions, newest_id, pins, closed)
        return self._list

    def _published(self, numbers: list[int]) -> list[int]:
        """Return the numbers whose folders are versions, without reading every manifest."""
        if (run := self._run) is None:
            return numbers

        def has_manifest(number: int) -> bool:
            try:
                return run.folder(number).child(MANIFEST).exists()
            except PermissionError:
                return True

        known = set(self._list.versions[_RECHECKED_VERSIONS:])
        unknown = [number for number in numbers if number not in known]
        found = run.location.store.map_concurrent(has_manifest, unknown)
        known.update(number for number, exists in zip(unknown, found, strict=True) if exists)
        return [number for number in numbers if number in known]

    def prepare_newest(self) -> None:
        """Compute the checksums of a new version in memory, so that no follower waits for them."""
        if self._run is None and (newest := self.backend.newest()) is not None:
            self._prepared = _, future = newest, Future[Offer | None]()
            try:
                future.set_result(self._open(newest))
            except BaseException:  # `open` tries again, and its error reaches the follower
                future.set_result(None)
                raise

    def forget(self) -> None:
        self._prepared = None

    def open(self, version: VersionId) -> Offer | None:
        """Open a version, or return None if it has been removed or replaced."""
        prepared = self._prepared
        found = prepared[1].result() if prepared and prepared[0] == version else None
        return found or self._open(version)

    def _open(self, version: VersionId) -> Offer | None:
        number, version_id = version.number, str(version.token)
        if self._run is None:
            pins = {pin: n for pin, n in self.backend.pins().items() if n <= number}
            pin = next((pin for pin, n in pins.items() if n == number), None)
            keep = self.backend.keep if isinstance(self.backend, ShmBackend) else None
            fields = Manifest({}, 0, pin, None, False, version_id, keep, None, None, {}, pins)
        elif (found := read_manifest(folder := self._run.folder(number))) is None:
            return None
        elif (fields := found).checksums:
            return _offer_files(folder, fields) if fields.id == version_id else None
        is_current = self.backend.identify(number) == version
        weights = self.backend.opener()(number) if is_current else None
        if weights is None or self.backend.identify(number) not in (version, None):
            return None
        return _offer_weights(weights, fields)

"""The publisher's side of an in-memory channel, which stores each version in one segment.

A version's segment holds the length of an index, the pickled index, and then the tensors. When a
version has been pruned and no follower uses it any more, its segment is refilled with a new one.
"""

import mmap
import os
import pickle
import threading
from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np

from float_array.arrays.base import BaseFloatArray, wrap_owned
from float_array.base.dtypes import NDArray, as_dtype
from float_array.channel.backend import Commit, missing_version_error, next_number, retained
from float_array.channel.shm.manifest import Manifest, Notifier, VersionEntry
from float_array.checkpoints.runs import VersionId
from float_array.formats.packed import PackedArray, is_packed, stored_source
from float_array.sources.write import Placement
from float_array.storage.mmap import ProcFd
from float_array.storage.shm.segment import Segment, explain_out_of_memory
from float_array.system import write_at
from float_array.system.shm.channels import copy_contents
from float_array.weights.ties import map_distinct
from float_array.weights.weight_map import WeightMap
from float_array.workers.shm_placement import aligned_offsets, round_up, write_into

# How many segments of pruned versions are held for refilling: those that are free now, and those
# that followers still read. The others are closed, and the kernel frees each with its last reader.
_MAX_FREE = 1
_MAX_IN_USE = 16

# Extra room in a new segment, so that the index can grow. Unwritten pages take no memory.
_SLACK_BYTES = 64 << 10
_LENGTH_BYTES = 8

_Versions = dict[int, tuple[VersionEntry, Segment]]


class _VersionLayout:
    """The position of each tensor of a weight map in a segment. Tied weights are stored once."""

    def __init__(self, weights: WeightMap) -> None:
        first_names = map_distinct(lambda name, _: name, weights)
        arrays = {name: weights[name] for name in first_names.values()}
        *offsets, nbytes = aligned_offsets(array.nbytes for array in arrays.values())
        self._tensors = list(zip(arrays, arrays.values(), offsets, strict=True))
        entries = [
            (name, x.dtype.name, x.shape, offset, x.nbytes if is_packed(x) else None)
            for name, x, offset in self._tensors
        ]
        # Pickle is safe here: only this user's processes can write to the segment.
        index = pickle.dumps((entries, first_names, dict(weights.metadata)))
        self.header = len(index).to_bytes(_LENGTH_BYTES, "little") + index
        self.size = round_up(len(self.header)) + nbytes

    def placements(self, frozen: bool) -> list[Placement]:
        """Return where in the segment to write each tensor whose `frozen` flag equals `frozen`."""
        start = round_up(len(self.header))
        return [
            Placement(stored_source(array), start + offset, name)
            for name, array, offset in self._tensors
            if array.frozen == frozen
        ]


def read_version(segment: NDArray) -> WeightMap:
    """Return the weights that a channel's publisher wrote to a segment, as zero-copy views."""
    end = _LENGTH_BYTES + int.from_bytes(segment[:_LENGTH_BYTES].tobytes(), "little")
    entries, first_names, metadata = pickle.loads(segment[_LENGTH_BYTES:end].tobytes())
    arrays: dict[str, BaseFloatArray] = {}
    for name, dtype, shape, offset, packed_bytes in entries:
        start = round_up(end) + offset
        if packed_bytes is None:
            arrays[name] = wrap_owned(np.ndarray(shape, as_dtype(dtype), segment, start))
        else:
            stored = wrap_owned(segment[start : start + packed_bytes])
            arrays[name] = PackedArray(stored, shape, as_dtype(dtype), name)
    return WeightMap({name: arrays[first] for name, first in first_names.items()}, metadata)


class Endpoints(NamedTuple):
    """The publisher's file descriptors that a follower in another process opens to connect."""

    manifest: ProcFd
    pipe: ProcFd
    final_version: ProcFd


class Publisher:
    """Writes the versions of an in-memory channel, and owns all of its file descriptors."""

    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self.manifest, self.notifier = Segment.create(), Notifier()
        # Empty until `close` copies the last version into it. Followers hold it open from the
        # start, so they can read that version even after this process has exited.
        self._final_version = Segment.create()
        self._versions: _Versions = {}
        self._pruned: list[Segment] = []
        self._refilling: deque[int] = deque(maxlen=2)  # the inodes of the latest refilled segments
        # Guards `_pruned` and `_refilling`, because one version is staged while another commits.
        self._lock = threading.Lock()
        self._closed = False
        Manifest([], [], keep).write(self.manifest.fd)
        pipe = ProcFd.of(self.notifier.read_end)
        self.endpoints = Endpoints(self.manifest.export(), pipe, self._final_version.export())

    def stage(self, weights: WeightMap) -> Commit:
        """Start a new version of the weights, and return a function that finishes and commits it.

        Tensors that the caller may still change are copied to shared memory now. Frozen tensors are
        copied by the returned function.
        """
        layout, segment = _VersionLayout(weights), None
        if borrowed := layout.placements(frozen=False):
            segment = self._take_segment(layout.size)
            write_into(segment, borrowed)
        return partial(self._commit, layout, segment)

    def _take_segment(self, size: int) -> Segment:
        """Return a segment for `size` bytes, reusing a pruned version's if no follower reads it."""
        # A follower may lock a segment just after it was found free. That follower then sees that
        # the manifest no longer lists the version, and does not read the segment.
        with self._lock:
            in_use = [segment for segment in self._pruned if segment.has_readers()]
            largest = 2 * (size + _SLACK_BYTES)
            free = [x for x in self._pruned if x not in in_use and size <= x.size <= largest]
            self._pruned = in_use[-_MAX_IN_USE:] + free[1 : 1 + _MAX_FREE]
            if not free:
                new = Segment.create()
                new.allocate(round_up(size + _SLACK_BYTES, mmap.PAGESIZE))
                return new
            self._refilling.append(free[0].status.st_ino)
        free[0].prepare_refill()
        return free[0]

    def _commit(
        self,
        layout: _VersionLayout,
        segment: Segment | None,
        requested: int | None,
        pin: str | None,
    ) -> int:
        newest = max(self._versions, default=None)
        number = next_number(requested, None if newest is None else VersionId(newest, None))
        segment = segment or self._take_segment(layout.size)
        with explain_out_of_memory(segment.size):
            write_at(segment.fd, memoryview(layout.header), 0)
        write_into(segment, layout.placements(frozen=True))
        entry = VersionEntry(number, pin, segment.export(), os.urandom(8).hex())
        versions = self._versions | {number: (entry, segment)}
        self._announce(versions, retained({n: x.pin for n, (x, _) in versions.items()}, self._keep))
        return number

    def rollback(self, number: int) -> None:
        if number not in self._versions:
            raise missing_version_error(number, list(self._versions))
        self._announce(dict(self._versions), {n for n in self._versions if n <= number})

    def _announce(self, versions: _Versions, numbers: set[int]) -> None:
        """Keep only the versions in `numbers`, write the new version list, and wake followers."""
        with self._lock:
            pruned = [versions.pop(n)[1] for n in list(versions) if n not in numbers]
            inodes = [segment.status.st_ino for segment in self._pruned + pruned]
            entries = [entry for entry, _ in versions.values()]
            Manifest(entries, [*inodes, *self._refilling], self._keep).write(self.manifest.fd)
            self._versions = versions
            self._pruned += pruned
        self.notifier.notify()

    def close(self) -> None:
        """Mark the channel as closed. Its versions stay readable, for followers that are behind."""
        if self._closed:
            return
        self._closed, self._pruned = True, []
        try:
            if self._versions and self._final_version.has_readers():
                self._copy_final_version()
        finally:
            entries = [entry for entry, _ in self._versions.values()]
            Manifest(entries, [], self._keep, closed=True).write(self.manifest.fd)
            self.notifier.notify()

    def _copy_final_version(self) -> None:
        _, segment = self._versions[max(self._versions)]
        try:
            with explain_out_of_memory(size := segment.size):
                copy_contents(segment.fd, self._final_version.fd, size)
        except BaseException:
            os.ftruncate(self._final_version.fd, 0)  # so that no follower reads a partial copy
            raise

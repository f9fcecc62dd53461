"""The backend of an in-memory channel, which reads versions from the publisher's shared memory."""

import os
import weakref
from contextlib import suppress
from typing import Any, NamedTuple, Self

from float_array._runtime.process_hooks import after_fork
from float_array.channel.backend import Commit, IsLate, Opener, pinned_versions
from float_array.channel.shm.manifest import Manifest, NotifierWatch, VersionEntry
from float_array.channel.shm.publisher import Endpoints, Publisher, read_version
from float_array.checkpoints.runs import VersionId, unknown_pin_error
from float_array.errors import PendingError
from float_array.storage.mmap import Descriptor
from float_array.storage.shm.segment import RefilledSegments, Segment
from float_array.system.shm import HAS_MEMORY_CHANNELS, reopen
from float_array.weights.weight_map import WeightMap


class Connection(NamedTuple):
    """The open file descriptors through which a process follows a channel in shared memory."""

    manifest: Descriptor
    pipe: Descriptor
    final_version: Segment | None  # None in the publisher's process


class ShmBackend:
    """Stores a channel's versions in shared memory. Only the creating process can publish."""

    def __init__(self, endpoints: Endpoints, publisher: Publisher | None = None) -> None:
        self._endpoints, self._publisher = endpoints, publisher
        self._connection: Connection | None = None
        if publisher is not None:
            self._connection = Connection(publisher.manifest, publisher.notifier.read_end, None)
        self._segments = RefilledSegments()
        _backends.add(self)

    @classmethod
    def new(cls, keep: int | None) -> "ShmBackend":
        """Create an empty channel that this process publishes to."""
        if not HAS_MEMORY_CHANNELS:
            raise OSError(
                "A channel in memory needs Linux. Store the channel in a folder instead, as in "
                'Channel("runs/a"). Other processes can follow that channel, and you can serve it.'
            )
        publisher = Publisher(keep)
        return cls(publisher.endpoints, publisher)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._endpoints,)

    def __str__(self) -> str:
        return f"the memory of process {self._endpoints.manifest.path.split('/')[2]}"

    def _connect(self) -> Connection:
        if self._connection is None:
            try:
                manifest = Descriptor.open(self._endpoints.manifest).close_in_children()
                pipe = Descriptor.open(self._endpoints.pipe).close_in_children()
                final = Segment.open(self._endpoints.final_version).close_in_children()
            except OSError as error:
                if self._is_publisher_alive():  # a local problem, such as too many open files
                    raise
                raise self._unreachable_error() from error
            final.lock_for_reading()  # tells the publisher that it has a follower
            self._connection = Connection(manifest, pipe, final)
        return self._connection

    def _is_publisher_alive(self) -> bool:
        return self._endpoints.manifest.is_current()

    def _unreachable_error(self) -> PendingError:
        return PendingError(
            f"The channel in {self} cannot be reached: its publisher has died, has dropped the "
            "channel, or runs as another user or on another machine. A channel in a folder or a "
            'bucket works in all these cases: Channel("runs/a").'
        )

    def _read_manifest(self) -> Manifest:
        """Read the channel's list of versions, and drop cached mappings of segments it omits."""
        manifest = Manifest.read(self._connect().manifest.fd, self._is_publisher_alive)
        inodes = {*manifest.spare_inodes, *(entry.segment.inode for entry in manifest.versions)}
        self._segments.retain_only(inodes)
        return manifest

    def _entry(self, number: int) -> VersionEntry | None:
        return next((x for x in self._read_manifest().versions if x.number == number), None)

    def for_follower(self) -> Self:
        return self

    @property
    def keep(self) -> int | None:
        """The number of versions that the publisher keeps, or None if it keeps all."""
        return self._read_manifest().keep

    def numbers(self) -> list[int]:
        return [entry.number for entry in self._read_manifest().versions]

    def newest(self) -> VersionId | None:
        entries = self._read_manifest().versions
        return max((VersionId(entry.number, entry.token) for entry in entries), default=None)

    def identify(self, number: int) -> VersionId | None:
        entry = self._entry(number)
        return entry and VersionId(number, entry.token)

    def pins(self, skip_damaged: bool = False) -> dict[str, int]:
        return pinned_versions({x.number: x.pin for x in self._read_manifest().versions})

    def pinned(self, pin: str) -> int:
        if pin not in (pins := self.pins()):
            raise unknown_pin_error(pin, list(pins))
        return pins[pin]

    def has_ended(self) -> bool:
        # Check this first, or a publisher that closes and exits in between would seem to have died.
        alive = self._is_publisher_alive()
        if self._read_manifest().closed:
            return True
        if not alive:
            self._segments.retain_only(())
            raise self._unreachable_error()
        return False

    def opener(self) -> Opener:
        return self._open

    def _open(self, number: int, pending: bool = False, is_late: IsLate = bool) -> WeightMap | None:
        if (entry := self._entry(number)) is None:
            return None
        try:
            segment = Segment.open(entry.segment)
        except OSError:
            if self._entry(number) != entry:
                return None
            if entry.segment.is_current():
                raise
            segment = self._open_final_version(number)
        segment.lock_for_reading()
        # The publisher may have refilled the segment before it was locked, so check again.
        if self._entry(number) != entry:
            return None
        return read_version(self._segments.attach(segment))

    def _open_final_version(self, number: int) -> Segment:
        """Open the copy of the last version that the publisher made when it closed the channel."""
        manifest, final_version = self._read_manifest(), self._connect().final_version
        is_last = manifest.closed and number == manifest.versions[-1].number
        if not (is_last and final_version and final_version.size):
            raise self._unreachable_error() from None
        return Segment(reopen(final_version.fd))

    def watch(self) -> NotifierWatch:
        return NotifierWatch(self._connect().pipe)

    def stage(self, weights: WeightMap, side_files_from: str | os.PathLike[str] | None) -> Commit:
        if side_files_from is not None:
            raise ValueError(
                'A channel in memory holds no files. For side_files_from, use Channel("runs/a").'
            )
        return self._require_publisher().stage(weights)

    def rollback(self, number: int) -> None:
        self._require_publisher().rollback(number)

    def _require_publisher(self) -> Publisher:
        if self._publisher is None:
            raise RuntimeError(
                "Only the process that made a channel in memory can publish to it. Create the "
                'channel in this process, or store it in a folder: Channel("runs/a").'
            )
        return self._publisher

    def close(self) -> None:
        self._segments.retain_only(())
        if self._publisher is not None:
            self._publisher.close()


_backends: weakref.WeakSet[ShmBackend] = weakref.WeakSet()


def _unpickle(endpoints: Endpoints) -> ShmBackend:
    """Unpickle an in-memory channel's backend, which is read-only except in the publisher."""
    for backend in list(_backends):
        if backend._endpoints == endpoints and backend._publisher is not None:
            return backend
    backend = ShmBackend(endpoints)
    # Connect now, so that the publisher knows of this follower when it closes. Leave any error to
    # the first use, because an error during unpickling would break a process pool.
    with suppress(OSError, PendingError):
        backend._connect()
    return backend


@after_fork
def _become_followers() -> None:
    for backend in list(_backends):
        backend._publisher = backend._connection = None
        backend._segments.retain_only(())

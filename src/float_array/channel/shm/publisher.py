"""The publisher's side of a channel in memory. It owns every descriptor."""

import os
import threading
from collections import deque
from functools import partial
from typing import NamedTuple

from float_array.channel.backend import Commit, next_number, no_version, retained
from float_array.channel.shm.manifest import Manifest, VersionEntry
from float_array.channel.shm.notify import Notifier
from float_array.channel.shm.slots import Packing, ShmSlot
from float_array.checkpoints.runs import VersionId
from float_array.storage.shm.proc_fd import ProcFd
from float_array.storage.shm.reader_locks import is_leased
from float_array.storage.shm.segment import needing_shared_memory, new_descriptor
from float_array.system.files import copy_contents
from float_array.weights.weight_map import WeightMap

# Of the berths that hold no kept version. Past these, the kernel frees one with its last reader.
_MOST_FREE = 1
_MOST_LEASED = 16


class Endpoints(NamedTuple):
    """The way to a host from another process."""

    board: ProcFd
    bell: ProcFd
    final_version_fd: ProcFd


class Publisher:
    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self.board, self.bell = new_descriptor(), Notifier()
        # Followers hold this from the start, and so can read the last version after we have gone.
        self._farewell = new_descriptor()
        self._versions: dict[int, tuple[VersionEntry, ShmSlot]] = {}
        self._retired: list[ShmSlot] = []
        self._filling: deque[int] = deque(maxlen=2)  # the inodes of the latest to be used again
        self._lock = threading.Lock()  # of those two, since a `take` and a landing run at once
        self._closed = False
        Manifest([], []).write(self.board.fd)
        self.doors = Endpoints(*map(ProcFd.of, (self.board, self.bell.ear, self._farewell)))

    def stage(self, weights: WeightMap) -> Commit:
        packing = Packing(weights)
        if not (live := packing.placements(frozen=False)):
            return partial(self._land, packing, None)
        berth = self._free_berth(packing.size)
        berth.fill(live)
        return partial(self._land, packing, berth)

    def _free_berth(self, size: int) -> ShmSlot:
        # A reader that takes its lease after this finds that the board no longer lists the berth.
        with self._lock:
            free = [berth for berth in self._retired if not is_leased(berth.descriptor)]
            leased = [berth for berth in self._retired if berth not in free]
            free = [berth for berth in free if berth.suits(size)]
            self._retired = leased[-_MOST_LEASED:] + free[1 : 1 + _MOST_FREE]
            if not free:
                return ShmSlot(size)
            self._filling.append(free[0].descriptor.status.st_ino)
        free[0].reuse()
        return free[0]

    def _land(
        self, packing: Packing, berth: ShmSlot | None, asked: int | None, pin: str | None
    ) -> int:
        newest = max(self._versions, default=None)
        number = next_number(asked, None if newest is None else VersionId(newest, None))
        berth = berth or self._free_berth(packing.size)
        berth.fill(packing.placements(frozen=True), packing.head)
        notice = VersionEntry(number, pin, ProcFd.of(berth.descriptor), os.urandom(8).hex())
        versions = self._versions | {number: (notice, berth)}
        self._keep_only(
            versions, retained({n: x.pin for n, (x, _) in versions.items()}, self._keep)
        )
        return number

    def rollback(self, number: int) -> None:
        if number not in self._versions:
            raise no_version(number, list(self._versions))
        self._keep_only(dict(self._versions), {n for n in self._versions if n <= number})

    def _keep_only(self, versions: dict[int, tuple[VersionEntry, ShmSlot]], kept: set[int]) -> None:
        with self._lock:
            leaving = [versions.pop(n)[1] for n in list(versions) if n not in kept]
            inodes = [each.descriptor.status.st_ino for each in self._retired + leaving]
            notices = [notice for notice, _ in versions.values()]
            Manifest(notices, [*inodes, *self._filling]).write(self.board.fd)
            self._versions = versions
            self._retired += leaving
        self.bell.ring()

    def close(self) -> None:
        """The kept versions stay, for followers that are still on their way."""
        if self._closed:
            return
        self._closed, self._retired = True, []
        try:
            if self._versions and is_leased(self._farewell):
                self._leave_the_last()
        finally:
            Manifest([notice for notice, _ in self._versions.values()], [], True).write(
                self.board.fd
            )
            self.bell.ring()

    def _leave_the_last(self) -> None:
        _, berth = self._versions[max(self._versions)]
        try:
            with needing_shared_memory(size := berth.size):
                copy_contents(berth.descriptor.fd, self._farewell.fd, size)
        except BaseException:
            os.ftruncate(self._farewell.fd, 0)
            raise

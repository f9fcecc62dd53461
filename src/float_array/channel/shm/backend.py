"""A channel's versions in shared memory, as any process sees them."""

import os
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from float_array._runtime.process_hooks import after_fork
from float_array.channel.backend import Commit, Opener, holders
from float_array.channel.shm.manifest import Manifest, VersionEntry
from float_array.channel.shm.notify import NotifierWatch
from float_array.channel.shm.publisher import Endpoints, Publisher
from float_array.channel.shm.slots import unpacked
from float_array.checkpoints.runs import VersionId, unknown_pin
from float_array.errors import PendingError
from float_array.storage.mmap import Descriptor
from float_array.storage.shm.reader_locks import KeptMappings, take_lease
from float_array.system.files import NONBLOCKING
from float_array.system.ipc import HAS_EPOLL
from float_array.system.process import descriptor_path
from float_array.weights.weight_map import WeightMap


class Connection(NamedTuple):
    """What a follower holds open."""

    board: Descriptor
    ear: Descriptor
    final_version_fd: Descriptor | None  # the host's own process needs none


class ShmBackend:
    def __init__(self, doors: Endpoints, host: Publisher | None = None) -> None:
        self._doors, self._host = doors, host
        self._admission = None if host is None else Connection(host.board, host.bell.ear, None)
        self._mappings = KeptMappings()
        _shelves.add(self)

    @classmethod
    def new(cls, keep: int | None) -> "ShmBackend":
        if not HAS_EPOLL:
            raise OSError('A channel in memory needs Linux. Give it a folder: Channel("runs/a").')
        host = Publisher(keep)
        return cls(host.doors, host)

    def __reduce__(self) -> tuple[Any, ...]:
        return _visit, (self._doors,)

    def __str__(self) -> str:
        return f"the memory of process {self._doors.board.path.split('/')[2]}"

    def _enter(self) -> Connection:
        if self._admission is None:
            try:
                flags = os.O_RDONLY | NONBLOCKING
                board, ear, farewell = (at.open(flags).close_in_children() for at in self._doors)
            except OSError as error:
                if self._doors.board.is_current():  # such as too many open files
                    raise
                raise self._lost() from error
            take_lease(farewell)
            self._admission = Connection(board, ear, farewell)
        return self._admission

    def _lost(self) -> PendingError:
        return PendingError(
            f"The channel in {self} is out of reach: its publisher has died, has dropped it, or is "
            'of another user or machine. A channel in a place outlives those: Channel("runs/a").'
        )

    def _board(self) -> Manifest:
        board = Manifest.read(self._enter().board.fd, self._doors.board.is_current)
        self._mappings.keep_only({*board.inodes, *(n.segment.inode for n in board.versions)})
        return board

    def numbers(self) -> list[int]:
        return [notice.number for notice in self._board().versions]

    def newest(self) -> VersionId | None:
        return max((VersionId(x.number, x.token) for x in self._board().versions), default=None)

    def identify(self, number: int) -> VersionId | None:
        notice = self._notice(number)
        return notice and VersionId(number, notice.token)

    def pinned(self, pin: str) -> int:
        pins = holders({notice.number: notice.pin for notice in self._board().versions})
        if pin not in pins:
            raise unknown_pin(pin, list(pins))
        return pins[pin]

    def has_ended(self) -> bool:
        alive = self._doors.board.is_current()  # first, or a close and an exit could come between
        if self._board().closed:
            return True
        if not alive:
            self._mappings.keep_only(())
            raise self._lost()
        return False

    def _open(self, number: int) -> WeightMap | None:
        if (notice := self._notice(number)) is None:
            return None
        try:
            lease = notice.segment.open(os.O_RDONLY)
        except OSError:
            if self._notice(number) != notice:
                return None
            if notice.segment.is_current():
                raise
            lease = self._left_behind(number)
        take_lease(lease)
        # Only now is it certain that the segment has not been given to a later version.
        return None if self._notice(number) != notice else unpacked(self._mappings.held(lease))

    def _notice(self, number: int) -> VersionEntry | None:
        return next((n for n in self._board().versions if n.number == number), None)

    def _left_behind(self, number: int) -> Descriptor:
        board, farewell = self._board(), self._enter().final_version_fd
        last = board.closed and number == board.versions[-1].number
        if not (last and farewell and os.fstat(farewell.fd).st_size):
            raise self._lost() from None
        return Descriptor(os.open(descriptor_path(farewell.fd), os.O_RDONLY))

    def opener(self) -> Opener:
        return self._open

    def watch(self) -> NotifierWatch:
        return NotifierWatch(self._enter().ear)

    def stage(self, weights: WeightMap, side_files_from: str | os.PathLike[str] | None) -> Commit:
        if side_files_from is not None:
            raise ValueError(
                'A channel in memory holds no files. For side_files_from, use Channel("runs/a").'
            )
        return self._publisher().stage(weights)

    def rollback(self, number: int) -> None:
        self._publisher().rollback(number)

    def _publisher(self) -> Publisher:
        if self._host is None:
            raise RuntimeError(
                "Only the process that made a channel in memory publishes to it. Make the channel "
                'in this process, or give it a place: Channel("runs/a").'
            )
        return self._host

    def close(self) -> None:
        self._mappings.keep_only(())
        if self._host is not None:
            self._host.close()


_shelves: weakref.WeakSet[ShmBackend] = weakref.WeakSet()


def _visit(doors: Endpoints) -> ShmBackend:
    for shelf in list(_shelves):
        if shelf._doors == doors and shelf._host is not None:
            return shelf
    shelf = ShmBackend(doors)
    # At once, so that the host knows of us. But an error while unpickling would break a pool.
    with suppress(OSError, PendingError):
        shelf._enter()
    return shelf


@after_fork
def _become_followers() -> None:
    for shelf in list(_shelves):
        shelf._host = shelf._admission = None
        shelf._mappings.keep_only(())

"""What a worker caches between calls: its mappings, and the objects that `per_worker` has built.

The worker drops each of them soon after the process that sent it has dropped the original.
"""

import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.cell import Cell
from float_array._runtime.process_hooks import HAS_GIL, after_fork
from float_array.base.dtypes import NDArray
from float_array.storage.mmap import Descriptor, ProcFd
from float_array.storage.shm.segment import Segment
from float_array.system.files import read_at, write_at
from float_array.workers.reaper import reaper


def attach_and_retain(handle: ProcFd) -> NDArray:
    """Map a parent's file or segment, and retain the mapping until the parent closes it."""
    if reaper.is_watching(handle):
        return Segment.attach(handle)
    reaper.poll()  # otherwise a quick series of large arguments would pile up between polls
    # Without the GIL, an object created on this thread would be freed only at its next call.
    mapping = Segment.attach(handle) if HAS_GIL else run_shielded(Segment.attach, handle)
    reaper.watch(handle, [mapping].clear)  # the list holds the mapping until the cleanup runs
    return mapping


class CacheKey(NamedTuple):
    """Identifies one `per_worker` object in all processes, and tells whether it is still alive."""

    owner: bytes  # a random ID of the process that called `per_worker`
    number: int
    liveness: ProcFd  # a segment whose byte at offset `number` is 1 while the object is alive

    def is_current(self) -> bool:
        """Return whether the object is alive. Return False if the owner cannot be reached."""
        try:
            liveness = Descriptor.open(self.liveness)
        except OSError:
            return False
        return read_at(liveness.fd, 1, self.number) == b"\1"


_numbers = itertools.count()
live_numbers: set[int] = set()  # the numbers of this process's `per_worker` objects that are alive
# By process ID: the `owner` and the liveness segment that all the keys of that process share.
_owners: dict[int, tuple[bytes, Segment]] = {}


def new_key() -> CacheKey:
    """Return the key for a new `per_worker` object, and mark it alive until `retire_key`."""
    pid, number = os.getpid(), next(_numbers)
    live_numbers.add(number)
    owner, liveness = _owners.get(pid) or _owners.setdefault(
        pid, (os.urandom(16), Segment.create())
    )
    write_at(liveness.fd, b"\1", number)
    return CacheKey(owner, number, liveness.export())


def retire_key(key: CacheKey) -> None:
    """Mark a `per_worker` object as dropped, so that every process frees what it has built."""
    live_numbers.discard(key.number)
    if (own := _owners.get(os.getpid())) and own[0] == key.owner:  # not in a forked child
        write_at(own[1].fd, b"\0", key.number)
    worker_cache.discard(key)


class _WorkerCache:
    """The objects that `per_worker` has built in this process."""

    def __init__(self) -> None:
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._cells: dict[CacheKey, Cell[Any]] = {}

    def get(self, key: CacheKey, alive: frozenset[int], build: Callable[[], Any]) -> Any:
        """Return the cached object, and call `build` first if there is none.

        Threads that ask during a build share its result or its error. An error is not cached.
        `alive` holds the owner's `live_numbers` from the time when the call was submitted.
        """
        new = Cell[Any]()
        cell = self._cells.setdefault(key, new)
        if cell is new:
            # A worker that cannot read the liveness segment, as on another machine, learns only
            # here that older objects were dropped.
            for old in list(self._cells):
                if old.owner == key.owner and old.number < key.number and old.number not in alive:
                    self.discard(old)
            if key.is_current():
                reaper.watch(key, partial(self.discard, key))
            try:
                new.resolve(build())
            except BaseException as error:
                self.discard(key)
                new.fail(error)
        return cell.result()

    def has(self, key: CacheKey) -> bool:
        return key in self._cells

    def discard(self, key: CacheKey) -> bool:
        """Drop a cached object, and return whether there was one.

        A model is full of reference cycles, so the reaper runs the garbage collector afterwards.
        """
        return self._cells.pop(key, None) is not None


worker_cache = _WorkerCache()

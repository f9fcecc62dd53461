"""What a worker caches between calls: memory maps of arguments, and `per_worker` objects.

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
from float_array.system import read_at, write_at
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
    """The key under which workers cache an object that they built for one `per_worker` call.

    A worker also uses it to check whether the submitting process still needs the object.
    """

    owner: bytes  # a random ID of the process that called `per_worker`
    number: int
    liveness: ProcFd  # a segment whose byte at offset `number` is 1 while the object is alive

    def is_current(self) -> bool:
        """Return whether the process that called `per_worker` still holds the result of that call.

        Return False if that process cannot be reached.
        """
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
    """Return a new key under which workers will cache the object of one `per_worker` call.

    This also sets a flag in shared memory, which tells workers to keep the object. `retire_key`
    clears the flag.
    """
    pid, number = os.getpid(), next(_numbers)
    live_numbers.add(number)
    owner, liveness = _owners.get(pid) or _owners.setdefault(
        pid, (os.urandom(16), Segment.create())
    )
    write_at(liveness.fd, b"\1", number)
    return CacheKey(owner, number, liveness.export())


def retire_key(key: CacheKey) -> None:
    """Tell all workers to free the object that they cached under `key` for a `per_worker` call."""
    live_numbers.discard(key.number)
    if (own := _owners.get(os.getpid())) and own[0] == key.owner:  # not in a forked child
        write_at(own[1].fd, b"\0", key.number)
    worker_cache.discard(key)


class _WorkerCache:
    """The objects, such as models, that this process has built for `per_worker` arguments."""

    def __init__(self) -> None:
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._cells: dict[CacheKey, Cell[Any]] = {}

    def get(self, key: CacheKey, alive: frozenset[int], build: Callable[[], Any]) -> Any:
        """Return the `per_worker` object cached under `key`, calling `build` if it is absent.

        Threads that ask during a build share its result or its error. An error is not cached.
        `alive` holds the numbers of the keys that the submitting process still used when it
        submitted the call. Before a build, its older objects that are not among them are dropped.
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
        """Drop the `per_worker` object cached under `key`, and return whether there was one.

        A model is full of reference cycles, so True tells the cleanup thread to collect garbage.
        """
        return self._cells.pop(key, None) is not None


worker_cache = _WorkerCache()

"""What `per_worker` has built in this process, kept for as long as its handle lives."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from float_array._runtime.cell import Cell
from float_array._runtime.process_hooks import after_fork
from float_array.storage.mmap import Descriptor
from float_array.storage.shm.proc_fd import ProcFd
from float_array.storage.shm.segment import new_descriptor
from float_array.system.files import read_at, write_at
from float_array.workers.reaper import reaper


class Flag(NamedTuple):
    """One byte of its owner's shared memory, which is 1 for as long as a handle lives."""

    table: ProcFd
    number: int

    def is_current(self) -> bool:
        try:
            table = self.table.open(os.O_RDONLY)
        except OSError:
            return False
        return read_at(table.fd, 1, self.number) == b"\1"


_tables: dict[int, Descriptor] = {}  # by process, so that all its handles take one descriptor


def raise_flag(number: int) -> Flag:
    table = _tables.get(os.getpid()) or _tables.setdefault(os.getpid(), new_descriptor())
    write_at(table.fd, b"\1", number)
    return Flag(ProcFd.of(table), number)


def lower_flag(number: int) -> None:
    write_at(_tables[os.getpid()].fd, b"\0", number)


class CacheKey(NamedTuple):
    """What a call tells its worker of a handle."""

    owner: bytes  # stands for the handle's process
    number: int
    living: frozenset[int]  # the numbers of all that process's handles
    sign: Flag


class _WorkerCache:
    def __init__(self) -> None:
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._cells: dict[tuple[bytes, int], Cell[Any]] = {}

    def get(self, claim: CacheKey, build: Callable[[], Any]) -> Any:
        """What `build` gave. All who ask during a build share its end, and an error is not kept."""
        key, new = claim[:2], Cell[Any]()
        cell = self._cells.setdefault(key, new)
        if cell is new:
            self._admit(claim)
            try:
                new.resolve(build())
            except BaseException as error:
                self.forget(key)
                new.fail(error)
        return cell.result()

    def has(self, claim: CacheKey) -> bool:
        return claim[:2] in self._cells

    def forget(self, key: tuple[bytes, int]) -> bool:
        """Whether there was one. A model is full of cycles, so it takes the collector too."""
        return self._cells.pop(key, None) is not None

    def _admit(self, claim: CacheKey) -> None:
        # A worker that cannot see the sign, as on another machine, hears of the end only now.
        for owner, number in list(self._cells):
            if owner == claim.owner and number < claim.number and number not in claim.living:
                self.forget((owner, number))
        if claim.sign.is_current():
            reaper.watch(claim.sign, partial(self.forget, claim[:2]))


worker_cache = _WorkerCache()

"""The threads.

A pool differs from a `ThreadPoolExecutor` in four ways. A worker that waits gives up its place, so
waiting cannot starve the pool. It starts afresh in a forked child. It takes work during interpreter
exit, so that a chain in flight runs to its end. And it has no lock, which a signal could find held:
threads switch, and handlers run, only at calls and loops, and its counts are right at each of them.
"""

import os
import sys
import threading
import time
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from float_array._runtime.lifetime import after_fork, at_exit

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# A few more threads than cores, since some work waits on a disk or a network.
SIZE = CORES + 4

# With this many workers waiting, a pool starts only what they may be waiting for, unless none of
# them has finished for so long that it must be something else.
_CROWD = 64 + CORES
_STALL_SECONDS = 0.5


class _Here(threading.local):
    pool: "Pool | None" = None  # that this thread works for
    placed = False  # it has not stepped aside
    check: Callable[[], None] | None = None  # raises if the call that it helps has been given up


here = _Here()


def _run_named(work: Callable[[], object]) -> None:
    try:
        threading.Thread(target=work, name="float-array", daemon=True).start()
    except RuntimeError:  # the system has no more threads, so this one must do
        work()


def start_thread(work: Callable[[], object]) -> None:
    """Start a daemon thread in one step. An interrupt can leave `Thread.start` half done."""
    start_new_thread(_run_named, (work,))


class Pool:
    def __init__(self, size: int) -> None:
        self._size = size
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._ahead: list[Callable[[], object]] = []  # go before those, the latest first
        self._bell: SimpleQueue[None] = SimpleQueue()  # rung once for each job
        self._threads = 0  # that hold a place
        self._load = 0  # jobs queued, or running in a place
        self._waiting = 0  # jobs that stepped aside
        self._moved = 0.0  # when the crowd of those last changed

    def post(self, job: Callable[[], object], nested: bool = False) -> None:
        """Run `job` soon. It must not raise. A `nested` one is work that a worker asked for."""
        # Each outer job that started first would take one more thread to wait on.
        queue: Any = self._ahead if nested and self._waiting >= SIZE else self._jobs
        queue += (job,)
        self._load += 1
        try:
            self._bell.put(None)
        finally:
            if self._threads < self._load and self._threads < self._size:
                self._threads += 1
                try:
                    start_new_thread(_run_named, (self._work,))
                except RuntimeError:  # some Pythons start no thread at exit
                    self._threads -= 1
                    while not self._threads and not self._bell.empty():
                        self._next()()
                        self._load -= 1

    @staticmethod
    def is_worker() -> bool:
        """Whether this thread is running a job of any pool, and has not stepped aside."""
        return here.placed

    @staticmethod
    def step_aside() -> bool:
        """If this is a worker, let another take its place until the present job ends."""
        own = here.pool
        if own is None or not here.placed:
            return False
        if own._waiting < _CROWD:
            own._moved = time.monotonic()
        own._count_place(-1)
        if own._threads < own._load:
            own.post(int)  # which does nothing, but brings a thread
        return True

    @staticmethod
    def step_back() -> None:
        """Take a place again, after a `step_aside` that returned True."""
        if here.pool is not None:
            here.pool._count_place(+1)

    def _count_place(self, change: int) -> None:
        here.placed = change > 0
        self._threads += change
        self._load += change
        self._waiting -= change

    def _next(self) -> Callable[[], object]:
        """Call it with no name: a failed job's traceback keeps its callers' frames."""
        self._bell.get()
        while self._waiting >= _CROWD and not self._ahead:
            if time.monotonic() > self._moved + _STALL_SECONDS:
                break
            time.sleep(0.002)
        while True:
            try:
                return self._ahead.pop() if self._ahead else self._jobs.popleft()
            except IndexError:  # under a debugger, threads switch anywhere
                continue

    def _work(self) -> None:
        here.pool, here.placed = self, True
        while True:
            self._next()()
            if not here.placed:
                self._count_place(+1)
            self._load -= 1
            if self._threads > self._size:
                self._threads -= 1
                self._moved = time.monotonic()
                return


pool = Pool(SIZE)  # for the library's own work
user_pool = Pool(SIZE)  # for users' functions, which may sleep for as long as they like
stand_ins = Pool(sys.maxsize)  # for what the main thread waits for, which must start at once

elsewhere: set[object] = set()  # work on other executors, whose end the exit must wait for
_interrupted = False


@after_fork
def _forget_the_parent() -> None:
    here.pool, here.placed, here.check = None, False, None
    elsewhere.clear()


@at_exit
def finish() -> None:
    """Return when no work is in flight. Ctrl-C ends this wait, and all that would follow it."""
    global _interrupted
    try:
        while not _interrupted and (
            pool._load + pool._waiting + user_pool._load + user_pool._waiting or elsewhere
        ):
            time.sleep(0.005)
    except BaseException:
        _interrupted = True
        raise


def finish_first_at_exit() -> None:
    """Finish before the exit hooks known so far, which make stock executors refuse work."""
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(finish)  # type: ignore[attr-defined]


finish_first_at_exit()

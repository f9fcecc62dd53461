"""The threads.

A pool differs from a `ThreadPoolExecutor` in four ways. A worker that waits gives up its place, so
waiting cannot starve the pool. It starts afresh in a forked child. It takes work during interpreter
exit, so that a chain in flight runs to its end. And it has no lock, which a signal could find held.

Threads can lose each other's `n += 1`, so each count is the length of a deque. `+= _ONE` adds to it
and `del [0]` takes from it, or raises IndexError. Both are atomic, and neither is a call, after
which a signal's handler could run.
"""

import threading
import time
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from float_array._runtime.process_hooks import HAS_GIL, after_fork, at_exit
from float_array.system.process import CORES

# A few more threads than cores, since some work waits on a disk or a network.
SIZE = CORES + 4

# With this many workers waiting, a pool starts only what they may be waiting for, unless none of
# them has finished for so long that it must be something else.
_CROWD = 64 + CORES
_STALL_SECONDS = 0.5

_LINGER_SECONDS = 0.01  # for which an idle worker stays, without the GIL

_ONE = (None,)

# All that the exit must wait for, on our pools or on other executors. It is in one place since
# work that passes from one to another could slip between two looks.
unfinished: dict[object, None] = {}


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


def _take(count: deque[None]) -> bool:
    try:
        del count[0]
    except IndexError:
        return False
    return True


class Pool:
    """A worker holds a place while there are jobs for it.

    Whoever posts a job then looks for a free place, and whoever frees one then looks for a job, so
    at least one of the two sees the other.
    """

    def __init__(self, size: int, unfinished: dict[object, None] | None = None) -> None:
        self._size = size
        self._unfinished = {} if unfinished is None else unfinished
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._unfinished.clear()
        self._jobs: deque[Callable[[], object]] = deque()
        self._ahead: list[Callable[[], object]] = []  # go before those, the latest first
        self._bell: SimpleQueue[None] = SimpleQueue()  # gives a place to an idle worker
        self._free = deque(_ONE * self._size)  # places
        self._owed: deque[None] = deque()  # by workers that stepped back and found none free
        self._idle: deque[None] = deque()  # workers for which the bell has not been rung
        self._waiting: deque[None] = deque()  # jobs that stepped aside
        self._moved = 0.0  # when the crowd of those last changed

    def post(self, job: Callable[[], object], nested: bool = False) -> None:
        """Run `job` soon. It must not raise. A `nested` one is work that a worker asked for."""
        job = partial(job)  # a key of its own, however often it is posted
        # Each outer job that started first would take one more thread to wait on.
        queue: Any = self._ahead if nested and len(self._waiting) >= SIZE else self._jobs
        self._unfinished[job] = None
        queue += (job,)
        if not self._free:
            return
        try:
            del self._free[0]
        except IndexError:
            return
        try:
            del self._idle[0]
        except IndexError:
            pass
        else:
            return self._bell.put(None)
        try:
            start_new_thread(_run_named, (self._work,))
        except RuntimeError:  # some Pythons start no thread at exit
            self._free += _ONE
            while len(self._free) >= self._size and self._run_next():
                pass

    @staticmethod
    def is_worker() -> bool:
        """Whether this thread is running a job of any pool, and has not stepped aside."""
        return here.placed

    @staticmethod
    def release_slot() -> bool:
        """If this is a worker, let another take its place until the present job ends."""
        own = here.pool
        if own is None or not here.placed:
            return False
        if len(own._waiting) < _CROWD:
            own._moved = time.monotonic()
        here.placed = False
        own._waiting += _ONE
        if not _take(own._owed):
            own._free_place()
        return True

    @staticmethod
    def reacquire_slot() -> None:
        """Take a place again, after a `step_aside` that returned True. Never waits."""
        if (own := here.pool) is not None:
            here.placed = True
            del own._waiting[0]
            if not _take(own._free):
                own._owed += _ONE

    def _free_place(self) -> None:
        self._free += _ONE
        if self._jobs or self._ahead:
            self.post(int)  # which does nothing, but brings a worker

    def _run_next(self) -> bool:
        """False if there was no job."""
        while len(self._waiting) >= _CROWD and self._jobs and not self._ahead:
            if time.monotonic() > self._moved + _STALL_SECONDS:
                break
            time.sleep(0.002)
        while self._ahead or self._jobs:
            try:
                job = self._ahead.pop() if self._ahead else self._jobs.popleft()
            except IndexError:  # another worker was quicker
                continue
            job()
            self._unfinished.pop(job, None)
            del job  # a failed job's traceback keeps its callers' frames
            return True
        return False

    def _work(self) -> None:
        here.pool, here.placed = self, True
        while True:
            while self._run_next():
                if not here.placed:
                    self.reacquire_slot()
                if self._owed and _take(self._owed):
                    self._moved = time.monotonic()
                    return
            if len(self._idle) >= self._size:
                return self._free_place()
            self._idle += _ONE  # first, or whoever takes the place would start a thread
            self._free_place()
            if not self._is_rung():
                return

    def _is_rung(self) -> bool:
        """Waits. With no GIL, what a thread made is freed only while it runs, or once it ends."""
        try:
            self._bell.get(timeout=None if HAS_GIL else _LINGER_SECONDS)
        except Empty:
            if _take(self._idle):
                return False
            self._bell.get()
        return True


pool = Pool(SIZE, unfinished)  # for the library's own work
user_pool = Pool(SIZE, unfinished)  # for users' functions, which may sleep for as long as they like

# For what the main thread waits for, which must start at once, however deep its handlers nest.
shield_pool = Pool(1024)

_interrupted = False


@after_fork
def _forget_the_parent() -> None:
    here.pool, here.placed, here.check = None, False, None


@at_exit
def finish() -> None:
    """Return when no work is in flight. Ctrl-C ends this wait, and all that would follow it."""
    global _interrupted
    try:
        while unfinished and not _interrupted:
            time.sleep(0.005)
    except BaseException:
        _interrupted = True
        raise


def was_interrupted() -> bool:
    return _interrupted


def finish_first_at_exit() -> None:
    """Finish before the exit hooks known so far, which make stock executors refuse work."""
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(finish)  # type: ignore[attr-defined]


finish_first_at_exit()

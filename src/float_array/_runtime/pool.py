"""The default thread pool.

It differs from a `ThreadPoolExecutor` in three ways. A worker that waits gives up its place, so
waiting cannot starve the pool. It starts afresh in a forked child. And it takes work during
interpreter exit, so that a chain in flight runs to its end.
"""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# A few more threads than cores, since some work waits on a disk or a network.
SIZE = CORES + 4


class _Place(threading.local):
    taken = False  # this thread is one of the SIZE that run jobs


class Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # Reentrant, since a finalizer can post a job at any point.
        self._lock = threading.RLock()
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._place = _Place()
        self._threads = 0  # that hold a place
        self._load = 0  # jobs queued, or running in a place
        self._elsewhere = 0  # jobs that stepped aside, or run on another executor

    def post(self, job: Callable[[], object]) -> None:
        """Run `job` soon. It must not raise."""
        with self._lock:
            self._load += 1
            self._jobs.put(job)
            if self._threads < self._load:
                self._grow()

    def is_worker(self) -> bool:
        """Whether this thread is running one of the pool's jobs, and has not stepped aside."""
        return self._place.taken

    def step_aside(self) -> bool:
        """If this is a worker, let another take its place until the present job ends."""
        if not self._place.taken:
            return False
        with self._lock:
            self._count_place(-1)
            self._grow()
        return True

    def step_back(self) -> None:
        """Take a place again, after a `step_aside` that returned True."""
        with self._lock:
            self._count_place(+1)

    def count_elsewhere(self, change: int) -> None:
        """Count work on another executor, whose end the interpreter's exit must wait for."""
        with self._lock:
            self._elsewhere += change

    def finish(self) -> None:
        """Return when no work is in flight. Lends a hand: some Pythons start no thread at exit."""
        while True:
            with self._lock:
                if not self._load and not self._elsewhere:
                    return
                stranded = self._threads == 0
            if stranded:
                with suppress(Empty):
                    self._jobs.get(timeout=0.005)()
                    with self._lock:
                        self._load -= 1
            else:
                threading.Event().wait(0.005)

    def finish_first_at_exit(self) -> None:
        """Finish before the exit hooks known so far, which make stock executors refuse work."""
        with suppress(RuntimeError):  # the exit has begun
            threading._register_atexit(self.finish)  # type: ignore[attr-defined]

    def _count_place(self, change: int) -> None:
        self._place.taken = change > 0
        self._threads += change
        self._load += change
        self._elsewhere -= change

    def _grow(self) -> None:
        if self._threads >= min(self._load, SIZE):
            return
        self._threads += 1
        try:
            threading.Thread(target=self._work, name="float-array", daemon=True).start()
        except RuntimeError:
            self._threads -= 1
            if not self._threads and threading.main_thread().is_alive():
                raise

    def _work(self) -> None:
        place = self._place
        place.taken = True
        while True:
            self._jobs.get()()
            with self._lock:
                if not place.taken:
                    self._count_place(+1)
                self._load -= 1
                if self._threads > SIZE:
                    self._threads -= 1
                    return


pool = Pool()
pool.finish_first_at_exit()
atexit.register(pool.finish)  # again, for what other threads started in the meantime
os.register_at_fork(after_in_child=pool.reset)

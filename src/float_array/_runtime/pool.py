"""The thread pools that run all background work.

A `Pool` differs from a `ThreadPoolExecutor` in four ways:
- A worker that blocks releases its slot to another thread, so blocking cannot starve the pool.
- The pool restarts empty in a forked child.
- It accepts work during interpreter exit, so a chain of jobs that has started can finish.
- It has no lock, so a signal handler that posts work cannot deadlock.

`n += 1` is not atomic between threads, so each counter is the length of a deque. `+= _ONE`
increments it, and `del counter[0]` decrements it or raises IndexError. Both are atomic. Neither is
a function call, which matters because a signal handler can run after any call.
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
from float_array.system import CORES

# A few more threads than cores, since some work waits on a disk or a network.
SIZE = CORES + 4

# When this many workers are blocked, a pool starts only nested jobs, which they may be waiting for.
# If none of them finishes within _STALL_SECONDS, it starts other jobs too.
_MAX_BLOCKED = 64 + CORES
_STALL_SECONDS = 0.5

_IDLE_SECONDS = 0.01  # without the GIL, an idle worker exits after this long

_ONE = (None,)

# The work to wait for at exit, on our pools and on other executors. With separate dicts, work that
# moves between executors could be missed by both checks.
unfinished: dict[object, None] = {}


class _ThreadState(threading.local):
    """Per-thread state: the thread's pool, and how to check whether its work was cancelled.

    Attributes:
        pool: The pool that this thread is a worker of, or None.
        has_slot: Whether the worker holds a slot. It holds none while it is blocked.
        check: A function that raises if the `CancelScope` that this thread works for was cancelled.
    """

    pool: "Pool | None" = None
    has_slot = False
    check: Callable[[], None] | None = None


thread_state = _ThreadState()


def _run_named(work: Callable[[], object]) -> None:
    try:
        threading.Thread(target=work, name="float-array", daemon=True).start()
    except RuntimeError:  # the system refuses another thread, so use this one
        work()


def start_thread(work: Callable[[], object]) -> None:
    """Run `work` on a new daemon thread, which is started in one uninterruptible step.

    Calling `Thread.start` directly is not safe, because Ctrl-C can interrupt it halfway.
    """
    start_new_thread(_run_named, (work,))


def _try_decrement(count: deque[None]) -> bool:
    try:
        del count[0]
    except IndexError:
        return False
    return True


class Pool:
    """A lock-free thread pool that runs about `size` jobs at a time.

    A slot is a worker's permit to run jobs. There are `size` slots, and a worker that blocks gives
    its slot to another thread.

    A thread that posts a job then checks for a free slot, and a thread that frees a slot then
    checks for a job. So at least one of the two sees the other, and no job is left without a
    worker.
    """

    def __init__(
        self, size: int, unfinished: dict[object, None] | None = None, max_idle: int | None = None
    ) -> None:
        self._size, self._max_idle = size, max_idle or size
        self._unfinished = {} if unfinished is None else unfinished
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._unfinished.clear()
        self._jobs: deque[Callable[[], object]] = deque()
        self._priority_jobs: list[Callable[[], object]] = []  # run before `_jobs`, newest first
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # each item hands a slot to an idle worker
        self._free_slots = deque(_ONE * self._size)
        self._excess: deque[None] = deque()  # workers that resumed when no slot was free
        self._idle: deque[None] = deque()  # idle workers that have not been sent a wakeup
        self._blocked: deque[None] = deque()  # workers that have released their slots
        self._last_progress = 0.0  # when the set of blocked workers last made progress

    def post(self, job: Callable[[], object], nested: bool = False) -> None:
        """Queue `job` to run on a worker. The job must not raise.

        `nested` means that a worker asked for the job, and may block on it. When many workers are
        blocked, nested jobs run first, because each outer job that started before them would block
        one more thread.
        """
        job = partial(job)  # a unique key, even if the same function is posted twice
        queue: Any = self._priority_jobs if nested and len(self._blocked) >= SIZE else self._jobs
        self._unfinished[job] = None
        queue += (job,)
        if not self._free_slots:
            return
        try:
            del self._free_slots[0]
        except IndexError:
            return
        try:
            del self._idle[0]
        except IndexError:
            pass
        else:
            return self._wakeups.put(None)
        try:
            start_new_thread(_run_named, (self._work,))
        except RuntimeError:  # some Python versions start no threads at exit, so run jobs here
            self._free_slots += _ONE
            while len(self._free_slots) >= self._size and self._run_next():
                pass

    @staticmethod
    def is_worker() -> bool:
        """Return whether this is a pool thread that is running a job and is not blocked."""
        return thread_state.has_slot

    @staticmethod
    def release_slot() -> bool:
        """Let another thread run jobs in place of this pool worker, which is about to block.

        The worker gives up its slot, which is its permit to run jobs. It gets one back when it
        calls `reacquire_slot` or finishes its current job. Returns False, and does nothing, if this
        thread holds no slot.
        """
        worker_pool = thread_state.pool
        if worker_pool is None or not thread_state.has_slot:
            return False
        if len(worker_pool._blocked) < _MAX_BLOCKED:
            worker_pool._last_progress = time.monotonic()
        thread_state.has_slot = False
        worker_pool._blocked += _ONE
        if not _try_decrement(worker_pool._excess):
            worker_pool._return_slot()
        return True

    @staticmethod
    def reacquire_slot() -> None:
        """Count this pool worker as running again, after a `release_slot` that returned True.

        This never blocks. If the pool is already full, it exceeds its size until some worker
        finishes a job or blocks.
        """
        if (worker_pool := thread_state.pool) is not None:
            thread_state.has_slot = True
            del worker_pool._blocked[0]
            if not _try_decrement(worker_pool._free_slots):
                worker_pool._excess += _ONE

    def _return_slot(self) -> None:
        self._free_slots += _ONE
        if self._jobs or self._priority_jobs:
            self.post(int)  # a no-op job, posted to wake or start a worker

    def _run_next(self) -> bool:
        """Run the next queued job. Return False if there was none."""
        while len(self._blocked) >= _MAX_BLOCKED and self._jobs and not self._priority_jobs:
            if time.monotonic() > self._last_progress + _STALL_SECONDS:
                break
            time.sleep(0.002)
        while self._priority_jobs or self._jobs:
            try:
                job = self._priority_jobs.pop() if self._priority_jobs else self._jobs.popleft()
            except IndexError:  # another worker took the job
                continue
            job()
            self._unfinished.pop(job, None)
            del job  # a failed job's traceback holds this frame, and so would hold the job
            return True
        return False

    def _work(self) -> None:
        thread_state.pool, thread_state.has_slot = self, True
        while True:
            while self._run_next():
                if not thread_state.has_slot:
                    self.reacquire_slot()
                if self._excess and _try_decrement(self._excess):
                    self._last_progress = time.monotonic()
                    return
            if len(self._idle) >= self._max_idle:
                return self._return_slot()
            self._idle += _ONE  # before freeing the slot, or its taker would start a new thread
            self._return_slot()
            if not self._wait_for_wakeup():
                return

    def _wait_for_wakeup(self) -> bool:
        """Block an idle worker until there is work. Return False if it should exit instead.

        Without the GIL, the objects that a thread created are freed only while it runs or after it
        exits. So there, an idle worker exits after a short time.
        """
        try:
            self._wakeups.get(timeout=None if HAS_GIL else _IDLE_SECONDS)
        except Empty:
            if _try_decrement(self._idle):
                return False
            self._wakeups.get()
        return True


pool = Pool(SIZE, unfinished)  # for the library's own work
user_pool = Pool(SIZE, unfinished)  # for users' functions, which may block indefinitely

# For `run_shielded`. Its calls must start at once, however deeply signal handlers are nested.
shield_pool = Pool(1024, max_idle=2)

_interrupted = False


@after_fork
def _reset_thread_state() -> None:
    thread_state.pool, thread_state.has_slot, thread_state.check = None, False, None


@at_exit
def wait_for_unfinished() -> None:
    """Block until all background work has finished.

    Ctrl-C ends the wait, and makes every later call return at once.
    """
    global _interrupted
    try:
        while unfinished and not _interrupted:
            time.sleep(0.005)
    except BaseException:
        _interrupted = True
        raise


def was_interrupted() -> bool:
    """Return whether Ctrl-C has interrupted the wait for background work at exit."""
    return _interrupted


def register_exit_wait() -> None:
    """Make the interpreter wait for our background work before executors shut down at exit.

    The standard executors refuse new work once their exit hooks have run, but a chain of jobs may
    still need them. Hooks run in reverse order, so call this again when a new kind of executor is
    used.
    """
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(wait_for_unfinished)  # type: ignore[attr-defined]


register_exit_wait()

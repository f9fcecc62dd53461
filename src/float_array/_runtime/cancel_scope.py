"""Cancelling the helper threads of a blocking call, and shielding code from signal handlers.

Python runs signal handlers only on the main thread, at any function call or loop iteration. That
causes two problems. A handler that raises, as Ctrl-C does, can interrupt the cleanup code of a
`with` or `finally` block. And a handler that saves a checkpoint would deadlock on a lock that the
interrupted code holds. So code that holds file descriptors, locks or the front of a `SerialQueue`
runs on another thread, through `run_shielded`.
"""

import inspect
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from traceback import walk_stack
from types import FrameType
from typing import Any, TypeVar

from float_array._runtime import process_hooks
from float_array._runtime.cell import Cell
from float_array._runtime.pool import Pool, pool, shield_pool, thread_state
from float_array.errors import PendingError

T = TypeVar("T")

_GRACE_SECONDS = 5  # the time that cancelled work gets before another Ctrl-C abandons it

_handler_queries: list[Cell[bool]] = []  # asked by `in_signal_handler`, answered by the main thread


class CancelScope:
    """The helper threads of one blocking call, which must not outlive the call.

    However `run` exits, it starts no more helpers, waits for the running ones, and only then
    returns or raises. Further interrupts do not end that wait until it has lasted `grace_seconds`.
    The scope is not a context manager, because an interrupt can be raised before the first line of
    `__exit__`.
    """

    stopped = False  # set after an error or an interrupt

    def __init__(self, grace_seconds: float = math.inf) -> None:
        self._grace_seconds = grace_seconds
        self._process = process_hooks.process
        self._check_outer = thread_state.check
        self._unstarted: list[Callable[[], object]] = []
        self._running: list[None] = []  # one entry for each running helper
        self._exits: SimpleQueue[None] = SimpleQueue()
        self._errors: list[BaseException] = []

    def run(self, body: Callable[[], object]) -> None:
        """Call `body`, which may `start` helpers, and wait for the helpers that are running.

        Raises the error of `body` if there is one, or else the first error of a helper.
        """
        try:
            body()
        except BaseException:
            self.stopped = True
            raise
        finally:
            del self._unstarted[:]
            interrupt, deadline = None, math.inf
            while self._running and self._process is process_hooks.process:
                try:
                    if interrupt is not None and time.monotonic() > deadline:
                        break
                    deadline = min(deadline, time.monotonic() + self._grace_seconds)
                    self.wait()
                except BaseException as error:
                    self.stopped, interrupt = True, error
            if interrupt is not None:
                raise interrupt
        if self._errors:
            try:
                raise self._errors[0]
            finally:
                self._errors.clear()  # avoids a reference cycle: the traceback holds this frame
        self.check()

    def start(self, work: Callable[[], object], on: Pool = pool) -> None:
        """Call `work` on a thread of the pool `on`. It is skipped if the scope exits first."""
        self._unstarted.append(work)
        on.post(self._run_helper)

    @property
    def busy(self) -> bool:
        return bool(self._unstarted or self._running)

    def wait(self, on_idle: Callable[[], object] = int) -> None:
        """Block until all work given to `start` has finished, calling `on_idle` every 0.1 s."""
        while self.busy and self._process is process_hooks.process:
            try:
                self._exits.get(timeout=0.1)
            except Empty:
                on_idle()

    def check(self) -> None:
        """Raise if this scope or an enclosing scope was cancelled, or if the process has forked."""
        if self._process is not process_hooks.process:
            raise PendingError("The process forked during this call. Only the parent finishes it.")
        if self.stopped:
            raise CancelledError("The call was cancelled.")
        if self._check_outer is not None:
            self._check_outer()

    def _take_work(self) -> Callable[[], object]:
        try:
            return self._unstarted.pop()
        except IndexError:
            return int  # a no-op: the scope exited before this helper started

    def _run_helper(self) -> None:
        """Run one function that was given to `start`, if the scope has not exited yet.

        This thread registers as running before it takes the function. So an exiting `run` either
        waits for this thread or has already discarded the function.
        """
        self._running.append(None)
        outer, thread_state.check = thread_state.check, self.check
        try:
            self._take_work()()
        except BaseException as error:
            self._errors.append(error)
            self.stopped = True
        thread_state.check = outer
        self._running.pop()
        self._exits.put(None)


def check_cancelled() -> None:
    """Raise if this thread is a helper of a `CancelScope` that has been cancelled.

    Blocking on a cell makes the same check.
    """
    if thread_state.check is not None:
        thread_state.check()


def run_shielded(fn: Callable[..., T], *args: Any) -> T:
    """Return `fn(*args)`, computed on a thread that no signal handler can interrupt.

    On the main thread, the call moves to another thread and the caller blocks. Ctrl-C then cancels
    the call, which stops at its next `check_cancelled`, and waits for it. If the call is stuck in a
    user's function, a second Ctrl-C after the grace period stops the wait, and the call cleans up
    later in the background.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return fn(*args)
    return run_on_new_thread(fn, *args)


def run_on_new_thread(fn: Callable[..., T], *args: Any) -> T:
    """Return `fn(*args)`, computed on another thread even if the caller is not the main thread.

    The other thread is not inside any `parallel_for`, so `fn` can run a parallel loop of its own.
    The caller blocks. Ctrl-C cancels `fn` at its next `check_cancelled`, and waits for it to stop.
    """
    if sys.is_finalizing():
        return fn(*args)
    scope, context, results = CancelScope(_GRACE_SECONDS), copy_context(), list[T]()

    def body() -> None:
        scope.start(lambda: results.append(context.run(fn, *args)), shield_pool)
        scope.wait(_answer_handler_queries)

    scope.run(body)
    return results.pop()


def in_signal_handler() -> bool:
    """Return whether this thread runs a call that a signal handler passed to `run_shielded`.

    Only the main thread knows whether it is inside a handler, so this blocks to ask it. If it does
    not answer within a second, the result is False.
    """
    if thread_state.pool is not shield_pool:
        return False
    _handler_queries.append(query := Cell[bool]())
    with suppress(TimeoutError):
        return query.result(1)
    return False


def _answer_handler_queries() -> None:
    """On the main thread, tell each caller of `in_signal_handler` whether a handler is running.

    Only the main thread may inspect the variables of its own frames: without the GIL, another
    thread could crash while reading them.
    """
    while _handler_queries and threading.get_ident() == threading.main_thread().ident:
        found = any(_is_handler(frame) for frame, _ in walk_stack(sys._getframe(1)))
        with suppress(IndexError):  # a signal handler ran just now, and answered the query
            _handler_queries.pop().resolve(found)


def _is_handler(frame: FrameType) -> bool:
    """Return whether a frame belongs to a signal handler.

    A handler is recognized by its arguments: Python passes it the frame that it interrupted.
    """
    names, varargs, _, values = inspect.getargvalues(frame)
    arguments = [*map(values.get, names), *((varargs and values.get(varargs)) or ())]
    return frame.f_back is not None and any(value is frame.f_back for value in arguments)

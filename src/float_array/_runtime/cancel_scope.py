"""The work that one blocking call has on other threads, and shelter from signals.

Python runs signal handlers on the main thread alone, at any call or loop. No `with` or `finally`
that calls Python code is proof against one that raises, and one that saves would wait for ever for
a lock of the frame beneath it. So what holds descriptors, locks or a turn runs `run_shielded`.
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
from float_array._runtime.pool import Pool, here, pool, shield_pool
from float_array.errors import PendingError

T = TypeVar("T")

_PATIENCE_SECONDS = 5  # with sheltered work that has been asked to stop

_questions: list[Cell[bool]] = []  # of `in_signal_handler`, for the main thread


class CancelScope:
    """However `run` ends, it starts no more helpers, waits for those at work, and then raises.

    It has a method and no `__exit__`, since an interrupt can come before the first line of that.
    Further interrupts do not end the wait, until it has lasted for `patience` seconds.
    """

    stopped = False  # by an error or an interrupt

    def __init__(self, patience: float = math.inf) -> None:
        self._patience = patience
        self._process = process_hooks.process
        self._check_outer = here.check
        self._unstarted: list[Callable[[], object]] = []
        self._running: list[None] = []  # one for each helper at work
        self._left: SimpleQueue[None] = SimpleQueue()
        self._errors: list[BaseException] = []

    def run(self, body: Callable[[], object]) -> None:
        """Call `body`, which may `start` helpers. Raises its error, or else their first."""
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
                    deadline = min(deadline, time.monotonic() + self._patience)
                    self.wait()
                except BaseException as error:
                    self.stopped, interrupt = True, error
            if interrupt is not None:
                raise interrupt
        if self._errors:
            try:
                raise self._errors[0]
            finally:
                self._errors.clear()  # the traceback keeps this frame
        self.check()

    def start(self, work: Callable[[], object], on: Pool = pool) -> None:
        """Call `work` on another thread, if one is free before the end."""
        self._unstarted.append(work)
        on.post(self._help)

    @property
    def busy(self) -> bool:
        return bool(self._unstarted or self._running)

    def wait(self, meanwhile: Callable[[], object] = int) -> None:
        """Wait until every helper has come and gone."""
        while self.busy and self._process is process_hooks.process:
            try:
                self._left.get(timeout=0.1)
            except Empty:
                meanwhile()

    def check(self) -> None:
        """Raise if the call, or one that it is a part of, has been given up."""
        if self._process is not process_hooks.process:
            raise PendingError("The process forked during this call, which stayed in the parent.")
        if self.stopped:
            raise CancelledError("The call was given up.")
        if self._check_outer is not None:
            self._check_outer()

    def _take(self) -> Callable[[], object]:
        try:
            return self._unstarted.pop()
        except IndexError:
            return int  # nothing to do: this helper came after the end

    def _help(self) -> None:
        self._running.append(None)  # first, so that `run` sees this or leaves nothing to take
        outer, here.check = here.check, self.check
        try:
            self._take()()
        except BaseException as error:
            self._errors.append(error)
            self.stopped = True
        here.check = outer
        self._running.pop()
        self._left.put(None)


def check_cancelled() -> None:
    """Raise if the call that this thread helps has been given up. Waits for cells do so too."""
    if here.check is not None:
        here.check()


def run_shielded(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`, on a thread that no signal interrupts. Ctrl-C asks it to stop, and waits.

    If a user's function keeps it from stopping, a later Ctrl-C leaves it to clean up on its own.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return fn(*args)
    return run_on_new_thread(fn, *args)


def run_on_new_thread(fn: Callable[..., T], *args: Any) -> T:
    """The same from any thread. `fn` is then inside no loop, and may spread one of its own."""
    if sys.is_finalizing():
        return fn(*args)
    scope, context, results = CancelScope(_PATIENCE_SECONDS), copy_context(), list[T]()

    def body() -> None:
        scope.start(lambda: results.append(context.run(fn, *args)), shield_pool)
        scope.wait(_answer)

    scope.run(body)
    return results.pop()


def in_signal_handler() -> bool:
    """Whether a signal handler waits for this thread. False, too, if the main thread is busy."""
    if here.pool is not shield_pool:
        return False
    _questions.append(question := Cell[bool]())
    with suppress(TimeoutError):
        return question.result(1)
    return False


def _answer() -> None:
    # Only the main thread may read its variables: without the GIL, another could crash on them.
    while _questions and threading.get_ident() == threading.main_thread().ident:
        found = any(_is_handler(frame) for frame, _ in walk_stack(sys._getframe(1)))
        with suppress(IndexError):  # a handler has come by, and answered
            _questions.pop().resolve(found)


def _is_handler(frame: FrameType) -> bool:
    """Whether it is of a function that was given the frame beneath it."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [*map(values.get, names), *((rest and values.get(rest)) or ())]
    return frame.f_back is not None and any(value is frame.f_back for value in given)

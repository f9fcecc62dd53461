"""`Cell`, our internal future, which holds every pending result in the library.

A cell takes no lock. Each step that must happen exactly once is a single operation on a list or a
dict, which is atomic with or without the GIL. So a finalizer can safely resolve or fail a cell, and
a forked child never inherits a locked one.
"""

import math
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from queue import Empty, SimpleQueue
from traceback import walk_tb
from typing import Any, Generic, TypeVar

from float_array._runtime import process_hooks
from float_array._runtime.event_loops import new_waiter
from float_array._runtime.messages import log
from float_array._runtime.pool import pool, thread_state, wait_for_unfinished
from float_array._runtime.process_hooks import after_fork, at_exit
from float_array.errors import PendingError
from float_array.system import SIGNAL_POLL_SECONDS

T = TypeVar("T")
U = TypeVar("U")
Callback = Callable[["Cell[Any]"], object]

# Whether a thread can block for good, without waking to free objects or to run signal handlers.
_MAY_BLOCK_UNTIMED = process_hooks.HAS_GIL and SIGNAL_POLL_SECONDS is None


class Failure:
    """The error of a failed cell, shared by all the cells that depend on that cell.

    If no reader has seen the error when this object is freed or the process exits, it is logged.
    """

    __slots__ = ("__weakref__", "error", "seen", "traceback")

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.seen = isinstance(error, CancelledError)
        _drop_locals(error)
        _failures.add(self)

    def read(self) -> BaseException:
        """Mark the error as seen, and return it with its original traceback.

        The traceback is restored because each `raise` would otherwise make it longer.
        """
        self.seen = True
        return self.error.with_traceback(self.traceback)

    def report(self) -> None:
        if not getattr(self, "seen", True):  # Ctrl-C may have interrupted `__init__`
            log.error("Background work failed, and nobody read its result.", exc_info=self.read())

    __del__ = report


def _drop_locals(first: BaseException) -> None:
    """Clear the local variables in an error's tracebacks, so that failed work frees its inputs."""
    errors: list[BaseException | None] = [first]
    visited = set()
    while errors:
        error = errors.pop()
        if error is None or id(error) in visited:
            continue
        visited.add(id(error))
        errors += [error.__cause__, error.__context__]
        if isinstance(error, BaseExceptionGroup):
            errors += error.exceptions
        if isinstance(error, AttributeError):
            error.obj = None
        for frame, _ in walk_tb(error.__traceback__):
            # Clearing the frame of a suspended generator would close the generator.
            if not frame.f_code.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR):
                with suppress(RuntimeError):  # the frame is still running
                    frame.clear()


_failures: weakref.WeakSet[Failure] = weakref.WeakSet()


@at_exit
def _report_at_exit() -> None:
    wait_for_unfinished()
    for failure in list(_failures):
        failure.report()


class _CallbackQueue(threading.local):
    """The cell callbacks that the current thread still has to run.

    They run in a loop and not recursively, so a long chain of cells cannot overflow the stack.
    """

    def __init__(self) -> None:
        self.due: deque[tuple[Callback, Cell[Any]]] = deque()
        self.running = False


_callback_queue = _CallbackQueue()

# Pending cells that depend on an event loop. Waits poll them, as the loop may be blocked or closed.
on_loops: "weakref.WeakSet[Cell[Any]]" = weakref.WeakSet()


@after_fork
def _after_fork() -> None:
    global _callback_queue
    for failure in list(_failures):
        failure.seen = True  # the parent logs it, so the child must not
    _callback_queue = _CallbackQueue()
    on_loops.clear()


def _run_due() -> None:
    state = _callback_queue
    due, outer = state.due, state.running
    state.running = True
    try:
        while due:
            callback, cell = due.popleft()
            try:
                callback(cell)
            except Exception:
                log.exception("A callback of a pending result failed.")
    except BaseException:
        while due:  # after an interrupt, the pool runs the remaining callbacks
            callback, cell = due.popleft()
            pool.post(lambda c=cell, f=callback: c.subscribe(f))  # type: ignore[misc]
        raise
    finally:
        state.running = outer


class Cell(Generic[T]):
    """A result that is pending until it is resolved with a value or fails with an error.

    Attributes:
        done: Whether the cell has resolved or failed. Only the first outcome counts.
        value: The value, once the cell has resolved.
        failure: The error, if the cell has failed.
        inputs: The cells that this cell is still waiting for.
        loop: The event loop that must run for this cell to finish, if there is one.
    """

    done = False
    value: T
    failure: Failure | None = None
    inputs: "tuple[Cell[Any], ...]" = ()
    loop: object = None

    def __init__(self) -> None:
        self._outcomes: list[tuple[Any, Failure | None]] = []
        self._process = process_hooks.process
        self._callbacks: dict[Callback, bool] = {}

    def resolve(self, value: T) -> bool:
        """Set the cell's value and run its callbacks. Return False if it was already done."""
        return self._set_outcome(value, None)

    def resolve_from(self, holder: list[T]) -> None:
        """Resolve the cell with the value in the one-item list `holder`, and empty the list.

        The callbacks run only once no stack frame refers to the value. That matters because a
        callback may start an op, and an op can reuse an input's memory only if nothing else refers
        to the input.
        """
        try:
            self._set_outcome(holder[0], None, notify=False)
            self.forget_work()
            del holder[:]
        finally:
            if self._callbacks and self.done:
                self._notify([*self._callbacks])

    def forget_work(self) -> None:
        """Drop the references that the cell held only in order to compute its value."""

    def fail(self, error: BaseException | Failure) -> bool:
        """Fail the cell with an exception or an input's failure. Return False if already done."""
        if isinstance(error, Failure):
            return self._set_outcome(None, error)
        failure = Failure(error)
        first = self._set_outcome(None, failure)
        if not first:
            failure.seen = True  # do not log it: readers already have another outcome
        return first

    def cancel(self) -> bool:
        """Cancel the cell's work if it has not started. Return whether the cell is cancelled."""
        if not self.done and self.stop():
            self.fail(CancelledError("The work was cancelled before it gave a result."))
        return self.cancelled

    def abort(self) -> None:
        """Cancel the cell's work if it has not started, also where that takes a round trip.

        The outcome may come later. The cell stays pending for as long as its work is running.
        """
        self.cancel()

    @property
    def cancelled(self) -> bool:
        return self.failure is not None and isinstance(self.failure.error, CancelledError)

    def stop(self) -> bool:
        """Try to prevent the cell's work from starting, and return whether that succeeded."""
        return True

    def poll(self) -> bool:
        """Return whether the cell is done, without blocking.

        Unlike reading `done`, this also detects that no result can come any more, as after a fork
        or after an event loop has closed, and then fails the cell.
        """
        if self._process is not process_hooks.process:
            self._adopt_after_fork()
        return self.done

    def subscribe(self, callback: Callback, *, urgent: bool = False) -> None:
        """Call `callback(cell)` when the cell is done, or now if it is done already.

        An `urgent` callback runs before the others. It must do no more than wake a thread.
        """
        if self._process is not process_hooks.process:
            self._adopt_after_fork()
        self._callbacks[callback] = urgent
        if self.done:  # notify only this callback, so that an interrupt cannot lose others
            self._notify([callback])

    def _adopt_after_fork(self) -> None:
        """In a forked child, resume this cell and the cells that it depends on, or fail them.

        The callbacks that the parent process had registered are dropped.
        """
        cells, stack = [], [self]
        while stack:
            cell, token = stack.pop(), object()
            callbacks = list(cell._callbacks)
            if cell._process is not process_hooks.process and (
                vars(cell).setdefault("_claims", {}).setdefault(process_hooks.process, token)
                is token
            ):
                for callback in callbacks:  # the parent's saves, for example, must not run twice
                    cell._callbacks.pop(callback, None)
                cell._process = process_hooks.process
                cells.append(cell)
                stack += cell.inputs
        for cell in reversed(cells):
            if cell._outcomes and not cell.done:
                cell._set_outcome(*cell._outcomes[0])
            if not cell.done and not cell.resume():
                cell.fail(
                    PendingError(
                        "This result was still pending when the process forked, and its producer "
                        "stayed in the parent. Wait for it before the fork, or pass it to submit()."
                    )
                )

    def resume(self) -> bool:
        """Restart this cell's work in a forked child, which has none of its parent's threads.

        Returns False if the work cannot be restarted. The caller then fails the cell.
        """
        return False

    def unsubscribe(self, callback: Callback) -> None:
        self._callbacks.pop(callback, None)

    def then(self, fn: Callable[[T], U]) -> "Cell[U]":
        """Return a cell for `fn(value)`.

        `fn` must be fast, because it runs on the thread that resolves this cell.
        """
        return _Derived(self, fn)

    def result(self, timeout: float | None = None) -> T:
        """Block until the cell is done, then return its value or raise its error."""
        if not self.done:
            self.block(timeout)
        if self.failure is not None:
            raise self.failure.read()
        return self.value

    def block(self, timeout: float | None = None) -> None:
        """Block until the cell has resolved or failed, without raising the cell's error.

        Raises TimeoutError after `timeout` seconds. The cell then stays pending, and other readers
        are not affected.
        """
        if _callback_queue.due:  # inside a callback: a queued one may resolve this cell
            _run_due()
        if polled := bool(on_loops):
            self._check_loop_deadlock()
        if self.done:
            return
        wakeups: SimpleQueue[object] = SimpleQueue()
        wake = wakeups.put
        self.subscribe(wake, urgent=True)
        released = thread_state.has_slot and pool.release_slot()
        try:
            if timeout is None and not polled and thread_state.check is None and _MAY_BLOCK_UNTIMED:
                wakeups.get()
            else:
                _wait_polling(wakeups, timeout)
        finally:
            if released:
                pool.reacquire_slot()
            self._callbacks.pop(wake, None)
        if not self.done:
            raise TimeoutError(f"The result is still pending after {timeout} s.")

    def __await__(self) -> Generator[Any, None, T]:
        if not self.poll():
            awaitable, wake = new_waiter()
            self.subscribe(wake, urgent=True)
            pool.release_slot()
            try:
                yield from awaitable.__await__()
            finally:
                self.unsubscribe(wake)
        return self.result()

    def _set_outcome(self, value: Any, failure: Failure | None, notify: bool = True) -> bool:
        """Record a value or a failure, and return whether it is the first outcome of the cell.

        There is no function call before `done` is set, so no signal handler can run in between. A
        thread that loses the race also stores the winner's outcome, so it does not have to wait for
        the winner. With `notify=False`, the caller must run the callbacks.
        """
        outcome, outcomes = (value, failure), self._outcomes
        outcomes += (outcome,)
        self.value, self.failure = first = outcomes[0]
        self.done = True
        if first is not outcome:
            del outcomes[1:]
            return False
        self.inputs = ()
        if notify and self._callbacks:
            self._notify([*self._callbacks])
        return True

    def _notify(self, selected: list[Callback]) -> None:
        callbacks, state = self._callbacks, _callback_queue
        for callback in selected:
            urgent = callbacks.pop(callback, None)  # None if another thread has taken it
            if urgent:
                callback(self)
            elif urgent is not None:
                state.due.append((callback, self))
        if state.due and not state.running:
            _run_due()

    def _check_loop_deadlock(self) -> None:
        """Raise PendingError if the cell depends on the event loop that this thread is running."""
        loop = sys.modules["asyncio"]._get_running_loop()
        _poll_loops()
        if loop is None:
            return
        stack: list[Cell[Any]] = [self]
        visited = set(stack)
        while stack:
            cell = stack.pop()
            if cell.loop is loop and not cell.done:
                raise PendingError(
                    "This result needs the running event loop, so blocking on it here would "
                    "hang. Use `await` on it first."
                )
            unvisited = set(cell.inputs) - visited
            visited |= unvisited
            stack += unvisited


def _poll_loops() -> None:
    with suppress(RuntimeError):  # another thread changed the set; the next poll retries
        for cell in list(on_loops):
            cell.poll()


def get_interruptibly(queue: SimpleQueue[T]) -> T:
    """Return `queue.get()`, in a wait that Ctrl-C interrupts on Windows too."""
    while True:
        with suppress(Empty):
            return queue.get(timeout=SIGNAL_POLL_SECONDS)


def _wait_polling(wakeups: SimpleQueue[object], timeout: float | None) -> None:
    """Block until `wakeups` has an item or the timeout expires, waking up at intervals.

    Each time, it checks for cancellation and polls the cells that depend on event loops. On
    free-threaded Python, it wakes every 2 ms. There, an object that this thread created and another
    thread dropped is freed only when this thread runs. That object may be the `Writer` of a
    `promise`, whose finalizer fails the cell that this thread waits for. On Windows, the main
    thread also wakes to run signal handlers, because Ctrl-C does not interrupt a wait for a lock.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    check = thread_state.check
    is_main = threading.get_ident() == threading.main_thread().ident
    longest = SIGNAL_POLL_SECONDS if SIGNAL_POLL_SECONDS and is_main else 3600
    while True:
        pause = 0.002 if not process_hooks.HAS_GIL else 0.05 if check or on_loops else longest
        seconds = min(max(deadline - time.monotonic(), 0), pause)
        with suppress(Empty):
            wakeups.get(timeout=seconds)
            return
        if not seconds:
            return
        if check is not None:
            check()
        _poll_loops()


class _Derived(Cell[U]):
    """The cell that `Cell.then` returns: a function applied to the value of another cell."""

    def __init__(self, source: Cell[T], fn: Callable[[T], U]) -> None:
        super().__init__()
        self.inputs = (source,)
        self._fn: Callable[[Any], U] = fn
        if source.done:
            self._derive(source)
        else:
            source.subscribe(self._derive)

    def stop(self) -> bool:
        return any(source.cancel() for source in self.inputs)

    def poll(self) -> bool:
        if not super().poll():
            for source in self.inputs:
                source.poll()
        return self.done

    def resume(self) -> bool:
        for source in self.inputs:
            source.subscribe(self._derive)
        return True

    def forget_work(self) -> None:
        vars(self).pop("_fn", None)

    def _derive(self, source: Cell[Any]) -> None:
        fn = self._fn
        if source.failure is not None:
            self.fail(source.failure)
            self.forget_work()
            return
        try:
            holder = [fn(source.value)]
        except BaseException as error:
            del fn, source  # the traceback holds this frame and would keep these alive
            self.forget_work()
            self.fail(error)
            del self
        else:
            self.resolve_from(holder)


class Joined(Cell[None]):
    """A cell that resolves when all its inputs have resolved, or fails with the first failure."""

    def __init__(self, cells: set[Cell[Any]]) -> None:
        super().__init__()
        self.inputs = tuple(cells)
        self._remaining = cells
        for cell in self.inputs:
            cell.subscribe(self._input_done)

    def resume(self) -> bool:
        for cell in self.inputs:
            cell.subscribe(self._input_done)
        return True

    def _input_done(self, cell: Cell[Any]) -> None:
        if cell.failure is None:
            self._remaining.discard(cell)
            if not self._remaining:
                self.resolve(None)
            return
        others = self.inputs
        self.fail(cell.failure)
        self.detach(others)

    def detach(self, cells: Iterable[Cell[Any]]) -> None:
        """Unsubscribe from `cells`, so that they no longer keep this cell alive."""
        for cell in cells:
            cell.unsubscribe(self._input_done)
        self._remaining = set(self.inputs)


def join(cells: Iterable[Cell[Any] | None]) -> Cell[Any] | None:
    """Return a cell that resolves when all `cells` have, or fails with the first failure.

    Returns None if all of them have already resolved. Items that are None are ignored.
    """
    pending = {cell for cell in cells if cell is not None and (not cell.done or cell.failure)}
    if len(pending) > 1:
        return Joined(pending)
    return pending.pop() if pending else None


@contextmanager
def joined(cells: Iterable[Cell[Any] | None]) -> Iterator[Cell[Any]]:
    """Yield a cell that waits for all `cells`, and unsubscribe it from them on exit.

    Unlike `join`, this leaves no callbacks behind if the reader times out or is interrupted.
    """
    result = Joined({cell for cell in cells if cell is not None} or {ready(None)})
    try:
        yield result
    finally:
        result.detach(result.inputs)


def ready(value: T) -> Cell[T]:
    """Return a cell that is already resolved with `value`."""
    cell: Cell[T] = Cell()
    cell.resolve(value)
    return cell

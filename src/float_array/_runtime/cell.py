"""The write-once result beneath everything that is pending.

A cell takes no lock. Each step that must happen once is one operation on a list or a dict, which is
atomic with or without the GIL. So a finalizer may settle a cell, and a fork cannot catch it locked.
"""

import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from float_array._runtime import process_hooks
from float_array._runtime.event_loops import for_this_task
from float_array._runtime.failure import Failure, log
from float_array._runtime.pool import here, pool
from float_array.errors import PendingError

T = TypeVar("T")
U = TypeVar("U")
Callback = Callable[["Cell[Any]"], object]


class _Continuations(threading.local):
    """This thread's callbacks that are due. They run in a loop, so a long chain needs no stack."""

    def __init__(self) -> None:
        self.due: deque[tuple[Callback, Cell[Any]]] = deque()
        self.running = False


_continuations = _Continuations()

# Pending cells that an event loop will settle. The loop may be blocked or closed, so waits poll.
on_loops: "weakref.WeakSet[Cell[Any]]" = weakref.WeakSet()


@process_hooks.after_fork
def _after_fork() -> None:
    global _continuations
    _continuations = _Continuations()
    on_loops.clear()


def _run_due() -> None:
    state = _continuations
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
        while due:  # an interrupt must not strand the rest
            callback, cell = due.popleft()
            pool.post(lambda c=cell, f=callback: c.subscribe(f))  # type: ignore[misc]
        raise
    finally:
        state.running = outer


class Cell(Generic[T]):
    """A value or a failure that arrives once."""

    done = False
    value: T
    failure: Failure | None = None
    inputs: "tuple[Cell[Any], ...]" = ()  # what it waits for, while it does
    loop: object = None  # the event loop that must run for it to end

    def __init__(self) -> None:
        self._ends: list[tuple[Any, Failure | None]] = []  # only the first counts
        self._process = process_hooks.process
        self._callbacks: dict[Callback, bool] = {}

    def resolve(self, value: T) -> bool:
        """Deliver the value. False if the cell had already ended."""
        return self._end(value, None)

    def resolve_from(self, box: list[T]) -> None:
        """Deliver the value that `box` holds, and run the callbacks once no frame refers to it.

        An op may write into an input that nothing else refers to, and one of them may start it.
        """
        state = _continuations
        outer, state.running = state.running, True
        try:
            self._end(box[0], None)
            self.forget_work()
            del box[:]
        finally:
            state.running = outer
        if state.due and not outer:
            _run_due()

    def forget_work(self) -> None:
        """Let go of what was kept in order to produce the value."""

    def fail(self, error: BaseException | Failure) -> bool:
        """Deliver an error, or pass on the failure of an input. False if it had already ended."""
        if isinstance(error, Failure):
            return self._end(None, error)
        failure = Failure(error)
        first = self._end(None, failure)
        if not first:
            failure.seen = True  # the readers have been told of another end
        return first

    def cancel(self) -> bool:
        """Stop the producer if it has not started. True if the cell is now cancelled."""
        if not self.done and self.stop():
            self.fail(CancelledError("The work was cancelled before it gave a result."))
        return self.cancelled

    @property
    def cancelled(self) -> bool:
        return self.failure is not None and isinstance(self.failure.error, CancelledError)

    def stop(self) -> bool:
        """Keep the producer from starting, and say whether that worked."""
        return True

    def poll(self) -> bool:
        """Whether it has ended, after asking a producer that cannot always tell us."""
        if self._process is not process_hooks.process:
            self._take_over()
        return self.done

    def subscribe(self, callback: Callback, *, urgent: bool = False) -> None:
        """Call `callback(cell)` once it ends. An urgent one only wakes a thread, and goes first."""
        if self._process is not process_hooks.process:
            self._take_over()
        self._callbacks[callback] = urgent
        if self.done:  # only its own: an interrupt here must not lose the callbacks of others
            self._notify([callback])

    def _take_over(self) -> None:
        """In a forked child, continue this cell and those beneath it, without their old readers."""
        cells, stack = [], [self]
        while stack:
            cell, token = stack.pop(), object()
            readers = list(cell._callbacks)
            if cell._process is not process_hooks.process and (
                vars(cell).setdefault("_claims", {}).setdefault(process_hooks.process, token)
                is token
            ):
                for reader in readers:  # such as the parent's saves, which must not run twice
                    cell._callbacks.pop(reader, None)
                cell._process = process_hooks.process
                cells.append(cell)
                stack += cell.inputs
        for cell in reversed(cells):
            if cell._ends and not cell.done:
                cell._end(*cell._ends[0])
            if not cell.done and not cell.resume():
                cell.fail(
                    PendingError(
                        "This result was still pending when the process forked, and its producer "
                        "stayed in the parent. Wait for it before the fork, or pass it to submit()."
                    )
                )

    def resume(self) -> bool:
        """In a forked child, wait for the inputs or do the work again. False if it cannot."""
        return False

    def unsubscribe(self, callback: Callback) -> None:
        self._callbacks.pop(callback, None)

    def then(self, fn: Callable[[T], U]) -> "Cell[U]":
        """A cell of `fn(value)`. `fn` must be quick: it runs on the thread that ends this one."""
        return _Derived(self, fn)

    def result(self, timeout: float | None = None) -> T:
        """Wait, then return the value or raise the error."""
        if not self.done:
            self.block(timeout)
        if self.failure is not None:
            raise self.failure.read()
        return self.value

    def block(self, timeout: float | None = None) -> None:
        """Wait for the end, good or bad. Raises TimeoutError, which affects nobody else."""
        if _continuations.due:  # we are inside a callback, and may be waiting for the next one
            _run_due()
        if polled := bool(on_loops):
            self._refuse_to_block_own_loop()
        if self.done:
            return
        gate: SimpleQueue[object] = SimpleQueue()
        wake = gate.put
        self.subscribe(wake, urgent=True)
        stepped = pool.release_slot()
        try:
            if timeout is None and not polled and here.check is None and process_hooks.HAS_GIL:
                gate.get()
            else:
                _pass(gate, timeout)
        finally:
            if stepped:
                pool.reacquire_slot()
            self._callbacks.pop(wake, None)
        if not self.done:
            raise TimeoutError(
                f"The result did not arrive within {timeout} s. It is still pending."
            )

    def __await__(self) -> Generator[Any, None, T]:
        if not self.poll():
            arrived, wake = for_this_task()
            self.subscribe(wake, urgent=True)
            pool.release_slot()
            try:
                yield from arrived.__await__()
            finally:
                self.unsubscribe(wake)
        return self.result()

    def _end(self, value: Any, failure: Failure | None) -> bool:
        # No call comes before `done`, so no signal does. Whoever loses the race sets the winner's
        # end too, so that it has no need to wait for it.
        own, ends = (value, failure), self._ends
        ends += (own,)
        self.value, self.failure = first = ends[0]
        self.done = True
        if first is not own:
            del ends[1:]
            return False
        self.inputs = ()
        if self._callbacks:
            self._notify(list(self._callbacks))
        return True

    def _notify(self, which: list[Callback]) -> None:
        callbacks, state = self._callbacks, _continuations
        for callback in which:
            urgent = callbacks.pop(callback, None)  # None: another thread took it
            if urgent:
                callback(self)
            elif urgent is not None:
                state.due.append((callback, self))
        if state.due and not state.running:
            _run_due()

    def _refuse_to_block_own_loop(self) -> None:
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
    with suppress(RuntimeError):  # another thread changed the set; the next poll will do
        for cell in list(on_loops):
            cell.poll()


def _pass(gate: SimpleQueue[object], timeout: float | None) -> None:
    deadline = time.monotonic() + (threading.TIMEOUT_MAX if timeout is None else timeout)
    check = here.check
    # Without the GIL, what this thread made and another dropped is freed only when this one runs,
    # and it may be a writer whose finalizer ends the cell.
    while True:
        pause = 0.002 if not process_hooks.HAS_GIL else 0.05 if check or on_loops else 3600
        left = min(max(deadline - time.monotonic(), 0), pause)
        with suppress(Empty):
            gate.get(timeout=left)
            return
        if not left:
            return
        if check is not None:
            check()
        _poll_loops()


class _Derived(Cell[U]):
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
            box = [fn(source.value)]
        except BaseException as error:
            del fn, source  # the traceback keeps this frame
            self.forget_work()
            self.fail(error)
            del self
        else:
            self.resolve_from(box)


class Joined(Cell[None]):
    def __init__(self, cells: set[Cell[Any]]) -> None:
        super().__init__()
        self.inputs = tuple(cells)
        self._left = cells
        for cell in self.inputs:
            cell.subscribe(self._arrived)

    def resume(self) -> bool:
        for cell in self.inputs:
            cell.subscribe(self._arrived)
        return True

    def _arrived(self, cell: Cell[Any]) -> None:
        if cell.failure is None:
            self._left.discard(cell)
            if not self._left:
                self.resolve(None)
            return
        others = self.inputs
        self.fail(cell.failure)
        self.leave(others)

    def leave(self, cells: Iterable[Cell[Any]]) -> None:
        """Stop listening, so that they no longer keep it."""
        for cell in cells:
            cell.unsubscribe(self._arrived)
        self._left = set(self.inputs)


def join(cells: Iterable[Cell[Any] | None]) -> Cell[Any] | None:
    """A cell that ends when all have, or with the first failure. None if all are ready."""
    left = {cell for cell in cells if cell is not None and (not cell.done or cell.failure)}
    if len(left) > 1:
        return Joined(left)
    return left.pop() if left else None


@contextmanager
def joined(cells: Iterable[Cell[Any] | None]) -> Iterator[Cell[Any]]:
    """A `join` for one reader, which leaves nothing behind if that reader gives up."""
    own = Joined({cell for cell in cells if cell is not None} or {ready(None)})
    try:
        yield own
    finally:
        own.leave(own.inputs)


def ready(value: T) -> Cell[T]:
    """A cell that already holds `value`."""
    cell: Cell[T] = Cell()
    cell.resolve(value)
    return cell

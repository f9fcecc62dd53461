"""Adapters between cells and the futures of `concurrent.futures` and asyncio."""

from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from float_array._runtime.cell import Cell, on_loops
from float_array._runtime.pool import pool
from float_array.errors import PendingError

T = TypeVar("T")


_Extract = Callable[[Any], Any]  # returns the value of a future that has succeeded


def copy_outcome(cell: Cell[Any], future: Any, extract: _Extract | None = None) -> None:
    """Resolve or fail `cell` with the outcome of a finished future.

    If `extract` is given, the value is `extract(future)` and not `future.result()`.
    """
    if future.cancelled():
        cell.fail(CancelledError("The work was cancelled, or its executor was shut down."))
    elif (error := future.exception()) is not None:
        cell.fail(error)
    else:
        cell.resolve(future.result() if extract is None else extract(future))


class _FutureCell(Cell[Any]):
    """A cell that takes its outcome from a `concurrent.futures` future."""

    def __init__(self, future: Any, extract: _Extract | None) -> None:
        super().__init__()
        self._future, self._extract = future, extract
        self._listen(future)

    def stop(self) -> bool:
        future = self._future
        return future is not None and bool(future.cancel())

    def _listen(self, future: Any) -> None:
        future.add_done_callback(self._finished)

    def _finished(self, future: Any) -> None:
        self._future = None
        copy_outcome(self, future, self._extract)


class _AsyncioCell(_FutureCell):
    """A cell that takes its outcome from an asyncio future.

    An asyncio future is not thread-safe, so every change to it goes through its event loop.
    """

    def poll(self) -> bool:
        future = self._future
        if future is not None and future.done():
            self._finished(future)
        elif future is not None and future.get_loop().is_closed():
            on_loops.discard(self)
            self.fail(PendingError("The event loop closed before its future gave a result."))
        return self.done

    def stop(self) -> bool:
        future = self._future
        if future is None or self.poll():
            return False
        future.get_loop().call_soon_threadsafe(future.cancel)
        return True

    def _listen(self, future: Any) -> None:
        self.loop = loop = future.get_loop()
        on_loops.add(self)
        if not self.poll():
            with suppress(RuntimeError):  # the loop has just closed; the next poll reports that
                loop.call_soon_threadsafe(future.add_done_callback, self._finished)

    def _finished(self, future: Any) -> None:
        on_loops.discard(self)
        super()._finished(future)


def follow(future: Any, extract: _Extract | None = None) -> Cell[Any]:
    """Return a cell that resolves or fails when `future` does."""
    if isinstance(future, CellFuture):
        return future._cell if extract is None else future._cell.then(lambda _: extract(future))
    return (_AsyncioCell if hasattr(future, "get_loop") else _FutureCell)(future, extract)


class _Waiters(list[Any]):
    """A future's list of waiters, which tells our thread pool that a worker is about to block.

    The pool then lets another thread run jobs. `concurrent.futures.wait` and `as_completed` append
    a waiter just before they block, and give no other sign of the wait.
    """

    def append(self, waiter: Any) -> None:
        pool.release_slot()
        super().append(waiter)


class CellFuture(Future[T]):
    """A standard `Future` for a background result. It can also be awaited.

    Only the producer can set the result: `set_result` and `set_exception` raise. The common methods
    read the underlying cell directly. The internal state of `Future` would add a third to the cost
    of a round trip to a worker, so it is created only when other code asks for it.
    """

    def __init__(self, cell: Cell[T], *, cancellable: bool = True) -> None:
        self._cell = cell
        self._cancellable = cancellable

    def __getattr__(self, name: str) -> Any:
        if name not in _FUTURE_STATE:
            raise AttributeError(f"A future has no attribute {name!r}.", name=name)
        for key, value in (vars(Future()) | {"_waiters": _Waiters()}).items():
            self.__dict__.setdefault(key, value)  # another thread may be doing the same
        if self._cell.done:
            self._sync_state(self._cell)
        else:
            self._cell.subscribe(self._sync_state)
        return self.__dict__[name]

    def cancel(self) -> bool:
        if self._cancellable:
            self._cell.cancel()
        return self.cancelled()

    def cancelled(self) -> bool:
        return self.done() and self._cell.cancelled

    def done(self) -> bool:
        if not self._cell.poll():
            return False
        if "_state" in self.__dict__:  # this reader may wake before the callback has run
            self._sync_state(self._cell)
        return True

    def result(self, timeout: float | None = None) -> T:
        try:
            return self._cell.result(timeout)
        finally:
            self.done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._cell.block(timeout)
        failure = self._cell.failure
        if self.cancelled():
            self._cell.result()
        return None if failure is None else failure.read()

    def set_result(self, result: object) -> NoReturn:
        raise InvalidStateError("Only the producer of this future can set its result.")

    set_exception = set_result  # type: ignore[assignment]

    def __await__(self) -> Generator[Any, None, T]:
        try:
            return (yield from self._cell.__await__())
        finally:
            self.done()

    def _sync_state(self, cell: Cell[T]) -> None:
        with suppress(InvalidStateError):  # the state was already copied
            if cell.failure is None:
                super().set_result(cell.value)
            elif not cell.cancelled:
                super().set_exception(cell.failure.error)
            elif super().cancel():
                with self._condition:
                    if self._state == "CANCELLED":  # only this call notifies `wait`
                        self.set_running_or_notify_cancel()


_FUTURE_STATE = frozenset(vars(Future()))

"""Cells to and from the futures of `concurrent.futures` and asyncio."""

from collections.abc import Generator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from float_array._runtime.cell import Cell, on_loops
from float_array._runtime.pool import pool
from float_array.errors import PendingError

T = TypeVar("T")


def settle(cell: Cell[Any], future: Any) -> None:
    """End `cell` as the finished `future` did."""
    if future.cancelled():
        cell.fail(CancelledError("The work was cancelled, or its executor was shut down."))
    elif (error := future.exception()) is not None:
        cell.fail(error)
    else:
        cell.resolve(future.result())


class _Follower(Cell[Any]):
    def __init__(self, future: Any) -> None:
        super().__init__()
        self._future = future
        self._listen(future)

    def stop(self) -> bool:
        future = self._future
        return future is not None and bool(future.cancel())

    def _listen(self, future: Any) -> None:
        future.add_done_callback(self._finished)

    def _finished(self, future: Any) -> None:
        self._future = None
        settle(self, future)


class _LoopFollower(_Follower):
    """Follows an asyncio future, which may be touched only through its loop."""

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
            with suppress(RuntimeError):  # closed just now, which the next poll will find
                loop.call_soon_threadsafe(future.add_done_callback, self._finished)

    def _finished(self, future: Any) -> None:
        on_loops.discard(self)
        super()._finished(future)


def follow(future: Any) -> Cell[Any]:
    """The cell that ends when `future` does."""
    if isinstance(future, CellFuture):
        return future._cell
    return _LoopFollower(future) if hasattr(future, "get_loop") else _Follower(future)


class _Waiters(list[Any]):
    """`wait` and `as_completed` add a waiter just before they block: our only sign of it."""

    def append(self, waiter: Any) -> None:
        pool.step_aside()
        super().append(waiter)


class CellFuture(Future[T]):
    """A cell as a standard future that can also be awaited. Its holders cannot resolve it."""

    def __init__(self, cell: Cell[T], *, cancellable: bool = True) -> None:
        super().__init__()
        self._waiters = _Waiters()
        self._cell = cell
        self._cancellable = cancellable
        if cell.done:
            self._mirror(cell)
        else:
            cell.subscribe(self._mirror)

    def cancel(self) -> bool:
        return self._cell.cancel() if self._cancellable else self.cancelled()

    def done(self) -> bool:
        self._mirror(self._cell)
        return super().done()

    def result(self, timeout: float | None = None) -> T:
        try:
            return self._cell.result(timeout)
        finally:
            self._mirror(self._cell)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._cell.block(timeout)
        self._mirror(self._cell)
        failure = self._cell.failure
        if failure is not None and isinstance(failure.error, CancelledError):
            raise failure.read()
        return None if failure is None else failure.read()

    def set_result(self, result: object) -> NoReturn:
        raise InvalidStateError("Only its producer can end this future.")

    set_exception = set_result  # type: ignore[assignment]

    def __await__(self) -> Generator[Any, None, T]:
        try:
            return (yield from self._cell.__await__())
        finally:
            self._mirror(self._cell)

    def _mirror(self, cell: Cell[T]) -> None:
        """Copy the cell's end. A reader that wakes before the callback has run does it itself."""
        if not cell.done or super().done():
            return
        with suppress(InvalidStateError):  # the other of the two came first
            if cell.failure is None:
                super().set_result(cell.value)
            elif not isinstance(cell.failure.error, CancelledError):
                super().set_exception(cell.failure.error)
            elif super().cancel():
                with self._condition:
                    if self._state == "CANCELLED":  # `wait` hears of it only through this call
                        self.set_running_or_notify_cancel()

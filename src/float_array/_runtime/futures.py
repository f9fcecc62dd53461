"""Cells to and from the futures of `concurrent.futures` and asyncio."""

from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from float_array._runtime.cell import Cell, on_loops
from float_array._runtime.pool import pool
from float_array.errors import PendingError

T = TypeVar("T")


Take = Callable[[Any], Any]  # gives the value for a future that has succeeded


def settle(cell: Cell[Any], future: Any, take: Take | None = None) -> None:
    """End `cell` as the finished `future` did."""
    if future.cancelled():
        cell.fail(CancelledError("The work was cancelled, or its executor was shut down."))
    elif (error := future.exception()) is not None:
        cell.fail(error)
    else:
        cell.resolve(future.result() if take is None else take(future))


class _Follower(Cell[Any]):
    def __init__(self, future: Any, take: Take | None) -> None:
        super().__init__()
        self._future, self._take = future, take
        self._listen(future)

    def stop(self) -> bool:
        future = self._future
        return future is not None and bool(future.cancel())

    def _listen(self, future: Any) -> None:
        future.add_done_callback(self._finished)

    def _finished(self, future: Any) -> None:
        self._future = None
        settle(self, future, self._take)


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


def follow(future: Any, take: Take | None = None) -> Cell[Any]:
    """The cell that ends when `future` does."""
    if isinstance(future, CellFuture):
        return future._cell if take is None else future._cell.then(lambda _: take(future))
    return (_LoopFollower if hasattr(future, "get_loop") else _Follower)(future, take)


class _Waiters(list[Any]):
    """`wait` and `as_completed` add a waiter just before they block: our only sign of it."""

    def append(self, waiter: Any) -> None:
        pool.release_slot()
        super().append(waiter)


class CellFuture(Future[T]):
    """A cell as a standard future that can also be awaited. Its holders cannot resolve it.

    The common calls ask the cell. A `Future`'s own state, which costs a third of a round trip,
    is built and kept up only once something else asks for it.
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
            self._mirror(self._cell)
        else:
            self._cell.subscribe(self._mirror)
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
        if "_state" in self.__dict__:  # this reader may have woken before the callback has run
            self._mirror(self._cell)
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
        raise InvalidStateError("Only its producer can end this future.")

    set_exception = set_result  # type: ignore[assignment]

    def __await__(self) -> Generator[Any, None, T]:
        try:
            return (yield from self._cell.__await__())
        finally:
            self.done()

    def _mirror(self, cell: Cell[T]) -> None:
        with suppress(InvalidStateError):  # done already
            if cell.failure is None:
                super().set_result(cell.value)
            elif not cell.cancelled:
                super().set_exception(cell.failure.error)
            elif super().cancel():
                with self._condition:
                    if self._state == "CANCELLED":  # `wait` hears of it only through this call
                        self.set_running_or_notify_cancel()


_FUTURE_STATE = frozenset(vars(Future()))

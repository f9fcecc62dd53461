"""Keep work started ahead of its consumer."""

import operator
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from float_array._runtime.event_loops import new_event, sleep, start_task
from float_array.workers.containers import with_private_arrays

T = TypeVar("T")


class _Queue:
    """Apart from the iterator, so that the task which fills it does not keep that alive."""

    def __init__(self, items: Any, ahead: int) -> None:
        self.items, self.ahead = items, ahead
        self.ready: deque[Any] = deque()
        self.end: Exception | None = None
        self.is_awaited = self.is_filling = False
        self._changed: Any = None

    def wants_more(self) -> bool:
        return self.end is None and len(self.ready) < self.ahead + self.is_awaited

    def add(self, box: list[Any]) -> None:
        self.ready.append(with_private_arrays(box) if self.ahead else box[0])

    def fill(self) -> None:
        self.is_awaited = True
        while self.wants_more():
            try:
                self.add([next(self.items)])
            except Exception as end:
                self.end = end

    async def keep_filling(self) -> None:
        """All in one task, since a generator may hold a cancel scope across its yields."""
        while self.end is None:
            try:
                if self.wants_more():
                    self.add([await anext(self.items)])
                else:
                    await self.changed()
                    continue
            except Exception as end:
                self.end = end
            self.notify()

    async def changed(self) -> None:
        self._changed = self._changed or new_event()
        await self._changed.wait()

    def notify(self) -> None:
        event, self._changed = self._changed, None
        if event is not None:
            event.set()


class Prefetched(Generic[T]):
    """An iterator for both `for` and `async for`."""

    _cancel: Callable[[], object] | None = None

    def __init__(self, items: Iterator[T] | AsyncIterator[T], ahead: int) -> None:
        self._queue = _Queue(items, ahead)

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> T:
        self._queue.fill()
        return self._take(StopIteration)

    async def __anext__(self) -> T:
        queue = self._queue
        if queue.end is not None or isinstance(queue.items, Iterator):
            queue.fill()
            return self._take(StopAsyncIteration)
        if self._cancel is None:
            queue.is_filling = True
            self._cancel = start_task(queue.keep_filling, self._ended(queue))
        queue.is_awaited = True
        try:
            queue.notify()
            await sleep(0)
            while not queue.ready and queue.end is None:
                await queue.changed()
        finally:
            queue.is_awaited = False
        return self._take(StopAsyncIteration)

    @staticmethod
    def _ended(queue: _Queue) -> Callable[[], None]:
        def ended() -> None:
            queue.end = queue.end or RuntimeError("The task that prefetched was cancelled.")
            queue.is_filling = False
            queue.notify()

        return ended

    def close(self) -> None:
        """Take no more, and let go of what was taken ahead."""
        self._queue.items, self._queue.end = None, StopIteration()
        self._queue.ready.clear()
        if self._cancel is not None:
            self._cancel()
            self._cancel = None

    __del__ = close

    async def aclose(self) -> None:
        """The same, and wait until the iterable is no longer running, so that it can be closed."""
        self.close()
        while self._queue.is_filling:
            await self._queue.changed()

    def _take(self, stop: type[Exception]) -> T:
        if self._queue.ready:
            item: T = self._queue.ready.popleft()
            return item
        end = self._queue.end
        self.close()
        raise stop if end is None or isinstance(end, StopIteration | StopAsyncIteration) else end


def prefetch(iterable: Iterable[T] | AsyncIterable[T], ahead: int = 2) -> Prefetched[T]:
    """The same items in order, with `ahead` more already taken from `iterable`.

    Taking an item is what starts it, as with a generator of `submit` calls. That happens on the
    consumer's thread. An array that the iterable can still write to, such as a camera's buffer, is
    copied when it is taken. An error of the iterable is raised after the items that came before it.

    In `async for`, the iterable may be asynchronous too. A task then takes the items, and each is
    given as soon as it is there. Before you close such an iterable, await the result's `aclose()`.
    """
    if operator.index(ahead) < 0:
        raise ValueError(f"ahead counts items and is at least 0, not {ahead}.")
    asynchronous = isinstance(iterable, AsyncIterable) and not isinstance(iterable, Iterable)
    return Prefetched(aiter(iterable) if asynchronous else iter(iterable), ahead)  # type: ignore[arg-type]

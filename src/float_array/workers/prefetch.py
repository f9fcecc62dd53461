"""`prefetch`, which takes items from an iterable before its consumer needs them."""

import operator
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from float_array._runtime.event_loops import new_event, sleep, start_task
from float_array.workers.containers import with_private_arrays

T = TypeVar("T")


class _PrefetchQueue:
    """The items that have been prefetched, and the iterator that they come from.

    This is separate from `Prefetched`, so that the task which fills the queue does not keep the
    `Prefetched` alive. Dropping the `Prefetched` can then cancel the task.
    """

    def __init__(self, items: Any, ahead: int) -> None:
        self.items, self.ahead = items, ahead
        self.ready: deque[Any] = deque()
        self.end: Exception | None = None  # what the iterator raised, such as StopIteration
        self.is_awaited = self.is_filling = False
        self._changed: Any = None

    def wants_more(self) -> bool:
        return self.end is None and len(self.ready) < self.ahead + self.is_awaited

    def add(self, box: list[Any]) -> None:
        self.ready.append(with_private_arrays(box) if self.ahead else box[0])

    def fill(self) -> None:
        """Take items from a synchronous iterator until the queue is full or the iterator ends."""
        self.is_awaited = True
        while self.wants_more():
            try:
                self.add([next(self.items)])
            except Exception as end:
                self.end = end

    async def fill_async(self) -> None:
        """Prefetch items from an asynchronous iterator whenever there is room, until it ends.

        One task takes all items, because a generator may hold a cancel scope across its yields.
        """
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

    def task_finished(self) -> None:
        self.end = self.end or RuntimeError("The task that prefetched was cancelled.")
        self.is_filling = False
        self.notify()

    async def changed(self) -> None:
        self._changed = self._changed or new_event()
        await self._changed.wait()

    def notify(self) -> None:
        event, self._changed = self._changed, None
        if event is not None:
            event.set()


class Prefetched(Generic[T]):
    """The iterator that `prefetch` returns. It works with both `for` and `async for`."""

    _cancel: Callable[[], object] | None = None

    def __init__(self, items: Iterator[T] | AsyncIterator[T], ahead: int) -> None:
        self._queue = _PrefetchQueue(items, ahead)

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
            self._cancel = start_task(queue.fill_async, queue.task_finished)
        queue.is_awaited = True
        try:
            queue.notify()
            await sleep(0)
            while not queue.ready and queue.end is None:
                await queue.changed()
        finally:
            queue.is_awaited = False
        return self._take(StopAsyncIteration)

    def close(self) -> None:
        """Stop prefetching and drop the prefetched items, without blocking."""
        self._queue.items, self._queue.end = None, StopIteration()
        self._queue.ready.clear()
        if self._cancel is not None:
            self._cancel()
            self._cancel = None

    __del__ = close

    async def aclose(self) -> None:
        """Stop prefetching, drop the prefetched items, and wait until the iterable has stopped.

        Await this before you close an asynchronous generator that is being prefetched.
        """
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
    """Iterate over `iterable` in order, and take `ahead` more items from it than were consumed.

    Use it on an iterable that starts background work for each item, such as a generator of `submit`
    calls. That work then overlaps with the consumer, and `ahead` provides backpressure. An error
    from the iterable is raised after the items that came before it.

    This call does not block. Items are taken on the consumer's thread during iteration. An array
    that the iterable can still write to, such as a camera's buffer, is copied when it is
    prefetched.

    Args:
        iterable: The items. With `async for`, this may be an asynchronous iterable. A task then
            takes the items, and each one is yielded as soon as it is available. Await `aclose()` on
            the returned iterator before you close such an iterable.
        ahead: The number of items to take in advance.

    Returns:
        An iterator that works with both `for` and `async for`.

    Raises:
        ValueError: If `ahead` is negative.
    """
    if operator.index(ahead) < 0:
        raise ValueError(f"ahead is a number of items and must be at least 0, not {ahead}.")
    asynchronous = isinstance(iterable, AsyncIterable) and not isinstance(iterable, Iterable)
    return Prefetched(aiter(iterable) if asynchronous else iter(iterable), ahead)  # type: ignore[arg-type]

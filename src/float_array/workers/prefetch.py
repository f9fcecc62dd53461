"""Keep work started ahead of its consumer."""

import operator
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class Prefetched(Generic[T]):
    """An iterator for both `for` and `async for`."""

    def __init__(self, items: Iterator[T] | AsyncIterator[T], ahead: int) -> None:
        self._items: Any = items
        self._ahead = ahead
        self._started: deque[T] = deque()
        self._end: Exception | None = None

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> T:
        while self._wants_more():
            try:
                self._started.append(next(self._items))
            except Exception as end:
                self._end = end
        return self._take(StopIteration)

    async def __anext__(self) -> T:
        while self._wants_more():
            try:
                items = self._items
                self._started.append(
                    next(items) if isinstance(items, Iterator) else await anext(items)
                )
            except Exception as end:
                self._end = end
        return self._take(StopAsyncIteration)

    def close(self) -> None:
        """Take no more, and let go of what was taken ahead."""
        self._items, self._end = None, StopIteration()
        self._started.clear()

    def _wants_more(self) -> bool:
        return self._end is None and len(self._started) <= self._ahead

    def _take(self, stop: type[Exception]) -> T:
        if self._started:
            return self._started.popleft()
        end = self._end
        self.close()
        raise stop if end is None or isinstance(end, StopIteration | StopAsyncIteration) else end


def prefetch(iterable: Iterable[T] | AsyncIterable[T], ahead: int = 2) -> Prefetched[T]:
    """The same items in order, with `ahead` more already taken from `iterable`.

    Taking an item is what starts it, as with a generator of `submit` calls. That happens on the
    consumer's thread. An error of the iterable is raised after the items that came before it.
    In `async for`, the iterable may be asynchronous too.
    """
    if operator.index(ahead) < 0:
        raise ValueError(f"ahead counts items and is at least 0, not {ahead}.")
    asynchronous = isinstance(iterable, AsyncIterable) and not isinstance(iterable, Iterable)
    return Prefetched(aiter(iterable) if asynchronous else iter(iterable), ahead)  # type: ignore[arg-type]

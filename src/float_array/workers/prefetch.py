"""Keep work started ahead of its consumer."""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def prefetch(iterable: Iterable[T], ahead: int = 2) -> Iterator[T]:
    """The same items in order, with `ahead` more already taken from `iterable`.

    Taking an item is what starts it, as with a generator of `submit` calls. That happens on the
    consumer's thread. An error of the iterable is raised after the items that came before it.
    """
    if operator.index(ahead) < 0:
        raise ValueError(f"ahead counts items and is at least 0, not {ahead}.")
    return _prefetched(iter(iterable), ahead)


def _prefetched(items: Iterator[T], ahead: int) -> Iterator[T]:
    started: deque[T] = deque()
    while True:
        try:
            started.append(next(items))
        except Exception as end:
            while started:
                yield started.popleft()
            if isinstance(end, StopIteration):
                return
            raise
        if len(started) > ahead:
            yield started.popleft()

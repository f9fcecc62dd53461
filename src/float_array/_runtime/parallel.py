"""One loop spread over all cores."""

import threading
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any, TypeVar

from float_array._runtime.pool import CORES, pool

T = TypeVar("T")
_END: Any = object()


class _Nesting(threading.local):
    inside = False


_nesting = _Nesting()


class _Loop:
    def __init__(self, fn: Callable[[Any], object], items: Iterable[Any]) -> None:
        self._fn: Callable[[Any], object] | None = fn
        self._items = iter(items)
        self._changed = threading.Condition(threading.Lock())
        self._running = 0
        self.errors: list[BaseException] = []

    def work(self) -> None:
        with self._changed:
            fn = self._fn
            if fn is None:  # a helper that started after the end
                return
            self._running += 1
        _nesting.inside = True
        try:
            while not self.errors:
                with self._changed:
                    item = next(self._items, _END)
                if item is _END:
                    break
                fn(item)
        except BaseException as error:
            self.errors.append(error)
        finally:
            _nesting.inside = False
            fn = item = None
            with self._changed:
                self._running -= 1
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._fn, self._items = None, iter(())
            self._changed.wait_for(lambda: not self._running)


def parallel_for(fn: Callable[[T], object], items: Iterable[T], threads: int = CORES) -> None:
    """Call `fn` on each item, taken in order, on up to `threads` threads. Raises the first error.

    The caller works too, so a busy pool slows the loop but cannot stall it. A loop inside a loop
    runs on one thread, which keeps the number of items in memory at `threads`.
    """
    items = iter(items)
    first = list(islice(items, 1 if _nesting.inside else threads))
    if len(first) < 2:
        for item in chain(first, items):
            fn(item)
        return
    loop = _Loop(fn, chain(first, items))
    try:
        for _ in first[1:]:
            pool.post(loop.work)
        loop.work()
    finally:
        loop.close()
    if loop.errors:
        raise loop.errors[0]

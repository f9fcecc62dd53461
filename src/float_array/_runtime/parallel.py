"""One loop spread over all cores."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from float_array._runtime.pool import CORES
from float_array._runtime.scope import Scope, stop_if_asked

T = TypeVar("T")
_END: Any = object()


class _Nesting(threading.local):
    inside = False


_nesting = _Nesting()


def parallel_for(fn: Callable[[T], object], items: Iterable[T], threads: int = CORES) -> None:
    """Call `fn` on each item, taken in order, on up to `threads` threads.

    After an error or Ctrl-C it takes no more items, and raises once no call is running. The caller
    works too, so a busy pool slows the loop but cannot stall it. A loop inside a loop runs on one
    thread, which keeps the number of items in memory at `threads`.
    """
    items = iter(items)
    first = list(islice(items, 1 if _nesting.inside else threads))
    if len(first) > 1:
        _spread(fn, chain(first, items), len(first) - 1)
        return
    for item in chain(first, items):
        stop_if_asked()
        fn(item)


def _spread(fn: Callable[[T], object], items: Iterator[T], helpers: int) -> None:
    scope, taking = Scope(), threading.Lock()

    def work() -> None:
        try:
            _nesting.inside = True
            while not scope.stopped:
                stop_if_asked()
                with taking:
                    item = next(items, _END)
                if item is _END:
                    break
                fn(item)
        finally:
            _nesting.inside = False

    def body() -> None:
        for _ in range(helpers):
            scope.start(work)
        work()

    try:
        scope.run(body)
    finally:
        fn, items = id, iter(())  # a kept traceback keeps the closures

"""One loop spread over all cores."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from float_array._runtime.cancel_scope import CancelScope, check_cancelled
from float_array.system.process import CORES

T = TypeVar("T")
_END: Any = object()


class _Nesting(threading.local):
    inside = False
    began = 0


_nesting = _Nesting()


def loop_began() -> int:
    """When the innermost loop that this thread works for began, or else now, by `monotonic_ns`."""
    return _nesting.began or time.monotonic_ns()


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
    outer = _nesting.began
    try:
        _nesting.began = time.monotonic_ns()
        for item in chain(first, items):
            check_cancelled()
            fn(item)
    finally:
        _nesting.began = outer


def _spread(fn: Callable[[T], object], items: Iterator[T], helpers: int) -> None:
    scope, taking, began = CancelScope(), threading.Lock(), time.monotonic_ns()

    def work() -> None:
        outer = _nesting.began
        try:
            _nesting.inside, _nesting.began = True, began
            while not scope.stopped:
                check_cancelled()
                with taking:
                    item = next(items, _END)
                if item is _END:
                    break
                fn(item)
        finally:
            _nesting.inside, _nesting.began = False, outer

    def body() -> None:
        for _ in range(helpers):
            scope.start(work)
        work()

    try:
        scope.run(body)
    finally:
        fn, items = id, iter(())  # a kept traceback keeps the closures

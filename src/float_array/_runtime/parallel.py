"""A `for` loop that runs on several threads, and can be cancelled."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from float_array._runtime.cancel_scope import CancelScope, check_cancelled
from float_array.system import CORES

T = TypeVar("T")
_END: Any = object()


class _Nesting(threading.local):
    """Whether this thread is inside a multi-threaded loop, and when its innermost loop started."""

    inside = False
    start_time = 0


_nesting = _Nesting()


def loop_start_time() -> int:
    """Return the `perf_counter_ns` time at which this thread's innermost `parallel_for` started.

    Outside any such loop, return the current time.
    """
    return _nesting.start_time or time.perf_counter_ns()


def parallel_for(fn: Callable[[T], object], items: Iterable[T], threads: int = CORES) -> None:
    """Call `fn` on each item, using up to `threads` threads. Items are started in order.

    After an error or Ctrl-C, the loop starts no more items, and raises once no call is running. The
    calling thread also processes items, so a busy pool can slow the loop but cannot stall it. A
    loop nested in a multi-threaded loop runs on one thread, so at most `threads` items are in
    memory at a time.
    """
    items = iter(items)
    first = list(islice(items, 1 if _nesting.inside else threads))
    if len(first) > 1:
        _run_on_threads(fn, chain(first, items), len(first) - 1)
        return
    outer = _nesting.start_time
    try:
        _nesting.start_time = time.perf_counter_ns()
        for item in chain(first, items):
            check_cancelled()
            fn(item)
    finally:
        _nesting.start_time = outer


def _run_on_threads(fn: Callable[[T], object], items: Iterator[T], helpers: int) -> None:
    scope, items_lock, start_time = CancelScope(), threading.Lock(), time.perf_counter_ns()

    def work() -> None:
        outer = _nesting.start_time
        try:
            _nesting.inside, _nesting.start_time = True, start_time
            while not scope.stopped:
                check_cancelled()
                with items_lock:
                    item = next(items, _END)
                if item is _END:
                    break
                fn(item)
        finally:
            _nesting.inside, _nesting.start_time = False, outer

    def body() -> None:
        for _ in range(helpers):
            scope.start(work)
        work()

    try:
        scope.run(body)
    finally:
        fn, items = id, iter(())  # a stored traceback would keep these alive through the closures

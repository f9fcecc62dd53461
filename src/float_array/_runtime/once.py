"""`Once`, which lets many threads share one computation of a cached value."""

import os
from collections.abc import Callable
from typing import TypeVar

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.serial_queue import SerialQueue

T = TypeVar("T")

_queue = SerialQueue()


class Once:
    """Stops several threads that miss a cache at the same time from all computing the value.

    One thread computes the value while the others wait. If that computation fails or is cancelled,
    only its caller gets the error, and the next thread tries again. No lock is held, so neither a
    forked child nor a signal handler can deadlock on one.

    Attributes:
        key: Random bytes that identify the value, for use as a cache key. Pickled copies of this
            object have the same key.
    """

    def __init__(self) -> None:
        self.key = os.urandom(16)

    def get(
        self, lookup: Callable[[], T | None], compute: Callable[[], T], in_background: bool = False
    ) -> T:
        """Return the cached value, blocking while this or another thread computes it.

        Args:
            lookup: Returns the cached value, or None if it is not in the cache.
            compute: Computes the value, stores it in the cache, and returns it.
            in_background: Whether Ctrl-C returns at once and leaves `compute` running. This suits
                user code, which cannot be cancelled. By default, Ctrl-C cancels `compute` and waits
                for it to stop.
        """
        if (value := lookup()) is not None:
            return value
        results: list[T] = []

        def run() -> None:
            value = lookup()  # another thread may have computed it while this one waited
            results.append(compute() if value is None else value)

        if in_background:
            _queue.run(run, key=self.key).result()
        else:
            run_shielded(_queue.run_inline, run, None, self.key)
        return results[0]

"""A thread that polls for events which send no notification, and cleans up after them.

A worker uses it to notice that its parent process has dropped an array or a `per_worker` object.
Polling is the only way: a message cannot be sent to one chosen worker of a pool, and a killed
parent sends nothing. `DaskExecutor` uses it to notice that a client has closed. `Collector` looks
for one more such event: that only a reference cycle still holds a buffer.
"""

import gc
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import call, countOf
from typing import Any, Protocol

from float_array._runtime.pool import start_thread
from float_array._runtime.process_hooks import after_fork

_POLL_SECONDS = 0.2
_COLLECT_SHARE = 0.05  # the largest share of the time that useless collections may take
_MAX_PAUSE_SECONDS = 5

# Returns True if it dropped objects that may be in reference cycles.
Cleanup = Callable[[], bool | None]


class Watched(Protocol):
    """A resource that a background thread polls, to clean up once `is_current` returns False."""

    def is_current(self) -> bool: ...


class _Reaper:
    def __init__(self) -> None:
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._cleanups: dict[Watched, Cleanup] = {}
        self._running = False

    def watch(self, resource: Watched, cleanup: Cleanup) -> None:
        """Call `cleanup` once, soon after `resource.is_current()` has become False."""
        with self._lock:
            self._cleanups[resource] = cleanup
            if not self._running:
                start_thread(self._run)
                self._running = True

    def unwatch(self, resource: Watched) -> None:
        self._cleanups.pop(resource, None)

    def is_watching(self, resource: Watched) -> bool:
        return resource in self._cleanups

    def poll(self) -> None:
        """Check all watched resources now, and run the cleanup function of each that is gone."""
        with self._lock:
            due = [self._cleanups.pop(x, None) for x in list(self._cleanups) if not x.is_current()]
        if True in [cleanup() for cleanup in due if cleanup]:
            gc.collect()  # an idle worker allocates nothing, so it would never collect by itself

    def _run(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            self.poll()
            with self._lock:
                if not self._cleanups:
                    self._running = False
                    return


reaper = _Reaper()


class Collector:
    """Frees the buffers that only reference cycles hold, and wastes little time if there are none.

    Python collects cycles only as it allocates objects, which a blocked or idle process does not.
    """

    def __init__(self) -> None:
        self._ended_at = self._min_pause = self._pause = 0.0

    def collect(self, wanted: Sequence[weakref.ref[Any]], *, is_urgent: bool = False) -> bool:
        """Run a full garbage collection unless it is too early, and return whether it was run.

        Each collection that frees none of the `wanted` objects doubles the pause before the next
        one. With `is_urgent`, the shortest pause applies.
        """
        start = time.monotonic()
        if start < self._ended_at + (self._min_pause if is_urgent else self._pause):
            return False
        before, after = (partial(countOf, map(call, wanted), None) for _ in range(2))
        # One step, so that an object that another thread drops is not credited to the collection.
        steps: list[Callable[[], int]] = [before, gc.collect, after]
        dead_before, _, dead_after = map(call, steps)
        self._ended_at = time.monotonic()
        if dead_after > dead_before:
            self._min_pause = self._pause = 0.0
        else:
            self._min_pause = (self._ended_at - start) / _COLLECT_SHARE
            self._pause = max(self._min_pause, min(2 * self._pause, _MAX_PAUSE_SECONDS))
        return True

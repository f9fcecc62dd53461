"""A thread that polls for events which send no notification, and cleans up after them.

A worker uses it to notice that its parent process has dropped an array or a `per_worker` object.
Polling is the only way: a message cannot be sent to one chosen worker of a pool, and a killed
parent sends nothing. `DaskExecutor` uses it to notice that a client has closed.
"""

import gc
import threading
import time
from collections.abc import Callable
from typing import Protocol

from float_array._runtime.pool import start_thread
from float_array._runtime.process_hooks import after_fork

_POLL_SECONDS = 0.2
_COLLECT_SHARE = 0.05  # the largest share of the time that useless collections may take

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


class _Collector:
    """Collects reference cycles that may hold a buffer, without wasting much time if none does."""

    def __init__(self) -> None:
        self._not_before = 0.0

    def collect(self, has_helped: Callable[[], bool]) -> bool:
        """Run a full garbage collection, unless it is too early. Return whether it was run.

        `has_helped` is called afterwards. If it returns False, the next collection is put off.
        """
        if (start := time.monotonic()) < self._not_before:
            return False
        gc.collect()
        end = time.monotonic()
        self._not_before = 0 if has_helped() else end + (end - start) / _COLLECT_SHARE
        return True


reaper = _Reaper()
collector = _Collector()

"""Calls that take effect one at a time, in the order in which they were made."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from float_array._runtime.cell import Cell, join, ready
from float_array._runtime.tasks import Job

T = TypeVar("T")

MOST_AHEAD = 8  # unfinished calls that hold a batch, or new weights


class _QuickJob(Job[T]):
    """Runs on the thread that ends the call before it, or at once if there is none."""

    def start(self) -> None:
        self._run()


class Line:
    """A call's turn ends when it and all before it have, well or not."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: Cell[None] = ready(None)
        self._heavy: deque[Cell[None]] = deque(maxlen=MOST_AHEAD)

    def wait_for_room(self) -> None:
        """Wait until fewer than MOST_AHEAD calls of `run` are unfinished."""
        while len(self._heavy) == MOST_AHEAD and not (oldest := self._heavy[0]).done:
            oldest.block()

    def run(self, fn: Callable[..., T], *args: Any, after: Cell[Any] | None) -> Cell[T]:
        """`fn(*args)` on the default pool, in its turn and once `after` has ended well."""
        job = Job(fn, args)
        self._heavy.append(self._enter(job, after))
        return job

    def run_quick(self, fn: Callable[..., T], *args: Any) -> Cell[T]:
        """`fn(*args)` in its turn, for a call that is not worth a thread."""
        job = _QuickJob(fn, args)
        self._enter(job, None)
        return job

    def _enter(self, job: Job[Any], inputs: Cell[Any] | None) -> Cell[None]:
        turn: Cell[None] = Cell()
        before = self._last  # read again under the lock, unless an interrupt comes first
        # A call can end early, cancelled or with a failed input. The next must not follow it out.
        job.subscribe(lambda _: before.subscribe(lambda _: turn.resolve(None)))
        try:
            with self._lock:
                before, self._last = self._last, turn
            turn.inputs = (before, job)
            job.after(join([before, inputs]))
        except BaseException:  # an interrupt must not block the line for ever
            job.cancel()
            raise
        return turn

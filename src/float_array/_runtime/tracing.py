"""`trace`, which records a timeline of background work, and the timings that it collects."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from float_array._runtime.process_hooks import after_fork
from float_array.system import long_path

T = TypeVar("T")


class Timing(NamedTuple):
    """When one piece of work ran, and on which process and thread."""

    name: str
    kind: str
    start: int  # from `perf_counter_ns`, which all processes share and is precise on Windows too
    end: int
    process: int
    thread: int

    @classmethod
    def since(cls, start: int, name: str, kind: str) -> "Timing":
        end = time.perf_counter_ns()
        return cls(name, kind, start, end, os.getpid(), threading.get_native_id())


# One list for each open trace. Hot paths check that there is one before they build a name.
recordings: list[list[Timing]] = []

after_fork(recordings.clear)


def record(timing: Timing) -> None:
    for timings in tuple(recordings):
        timings.append(timing)


def timed(name: str, kind: str, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Return `fn(*args, **kwargs)`, and record its timing in every open trace."""
    start = time.perf_counter_ns()
    try:
        return fn(*args, **kwargs)
    finally:
        record(Timing.since(start, name, kind))


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record a timeline of background work during a `with` block, and write it to a file.

    The timeline has the tasks, ops and submitted calls that finish inside the block, on every
    thread. The file is written when the block exits, even after an error. Exiting does not wait for
    pending work.

    Args:
        path: The JSON file to write. It has the Trace Event format, which Perfetto opens.

    Returns:
        A context manager that yields None.

    Raises:
        OSError: If the file cannot be created. This is raised on entering the block.
    """
    timings: list[Timing] = []
    # Open the file first, so that a bad path fails before the work.
    with open(long_path(os.fspath(path)), "w", encoding="utf-8") as file:
        recordings.append(timings)
        try:
            yield
        finally:
            recordings[:] = [other for other in recordings if other is not timings]
            ordered = sorted(timings, key=lambda timing: (timing.start, -timing.end))
            events = [
                {
                    "name": timing.name,
                    "cat": timing.kind,
                    "ph": "X",
                    "ts": (timing.start - ordered[0].start) / 1000,
                    "dur": (timing.end - timing.start) / 1000,
                    "pid": timing.process,
                    "tid": timing.thread,
                }
                for timing in ordered
            ]
            json.dump({"traceEvents": events}, file)

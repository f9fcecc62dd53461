"""`trace`, which records a timeline of background work."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

from float_array._runtime.tracing import Timing, recordings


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
    with open(path, "w") as file:  # open it first, so that a bad path fails before the work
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

"""A timeline of background work, in the Trace Event format that Perfetto opens."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

from float_array._runtime.tracing import Timing, recordings


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record the tasks, ops and submitted calls that end inside the block, on every thread.

    The file is written as the block ends, also after an error. It does not wait for pending work.
    """
    spans: list[Timing] = []
    with open(path, "w") as file:  # now, so that a bad path does not cost the whole run
        recordings.append(spans)
        try:
            yield
        finally:
            recordings[:] = [other for other in recordings if other is not spans]
            ordered = sorted(spans, key=lambda span: (span.start, -span.end))
            events = [
                {
                    "name": span.name,
                    "cat": span.kind,
                    "ph": "X",
                    "ts": (span.start - ordered[0].start) / 1000,
                    "dur": (span.end - span.start) / 1000,
                    "pid": span.process,
                    "tid": span.thread,
                }
                for span in ordered
            ]
            json.dump({"traceEvents": events}, file)

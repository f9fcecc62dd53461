"""The timings of background work that are recorded while an `fa.trace()` block is open."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from float_array._runtime.process_hooks import after_fork

T = TypeVar("T")


class Timing(NamedTuple):
    """When one piece of work ran, and on which process and thread."""

    name: str
    kind: str
    start: int  # nanoseconds on the monotonic clock, which one machine's processes share
    end: int
    process: int
    thread: int

    @classmethod
    def since(cls, start: int, name: str, kind: str) -> "Timing":
        return cls(name, kind, start, time.monotonic_ns(), os.getpid(), threading.get_native_id())


# One list for each open trace. Hot paths check that there is one before they build a name.
recordings: list[list[Timing]] = []

after_fork(recordings.clear)


def record(timing: Timing) -> None:
    for timings in tuple(recordings):
        timings.append(timing)


def timed(name: str, kind: str, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Return `fn(*args, **kwargs)`, and record its timing in every open trace."""
    start = time.monotonic_ns()
    try:
        return fn(*args, **kwargs)
    finally:
        record(Timing.since(start, name, kind))

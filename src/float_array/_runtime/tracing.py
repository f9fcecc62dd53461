"""Spans of work, recorded while `trace()` is open."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from float_array._runtime.process_hooks import after_fork

T = TypeVar("T")


class Timing(NamedTuple):
    name: str
    kind: str
    start: int  # nanoseconds on the monotonic clock, which one machine's processes share
    end: int
    process: int
    thread: int

    @classmethod
    def since(cls, start: int, name: str, kind: str) -> "Timing":
        return cls(name, kind, start, time.monotonic_ns(), os.getpid(), threading.get_native_id())


# One list for each open trace. A hot path tests this before it builds a name.
recordings: list[list[Timing]] = []

after_fork(recordings.clear)


def record(span: Timing) -> None:
    for spans in tuple(recordings):
        spans.append(span)


def timed(name: str, kind: str, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `fn`, and record how long it took."""
    start = time.monotonic_ns()
    try:
        return fn(*args, **kwargs)
    finally:
        record(Timing.since(start, name, kind))

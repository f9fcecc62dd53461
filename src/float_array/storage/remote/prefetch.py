"""Prefetching: downloading the byte ranges of remote files before they are read.

Code that knows which ranges it will read, and in which order, reads inside a `Prefetcher` context.
The list of ranges is only a hint. A range that is not listed is fetched when it is read, and a
listed range that is never read is dropped.
"""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from float_array._runtime import process_hooks
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import Memory, address_of, allocate
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.file import (
    RANGE_BYTES,
    SMALL_GAP,
    Range,
    RemoteFile,
    coalesce,
    overlapping,
    scratch_buffer,
    split_range,
)
from float_array.storage.remote.io_pool import REQUESTS, gather, request_result, submit_request
from float_array.system import trim_heap

_WINDOW_BYTES = 64 << 20  # the most that a prefetcher has requested and its reader has not read
_WIDE_WINDOW_BYTES = REQUESTS * RANGE_BYTES
_MIN_ZERO_COPY_BYTES = 1 << 20  # copying fewer bytes costs less than a separate request for them
_MAX_STEP_LAG = 16  # how many steps one reading thread may be behind another


class RangeRequest(NamedTuple):
    """A byte range that will be read, as given to a `Prefetcher`.

    Attributes:
        begin: When the first byte is read, as a fraction of the step that reads the range.
        share: How long the range is read for, as a fraction of that step.
        zero_copy: Whether the reader will get the bytes from `take_whole`, without a copy.
    """

    file: RandomAccessFile
    start: int
    stop: int
    begin: float = 0.0
    share: float = 1.0
    zero_copy: bool = False


@dataclass(eq=False)
class _ResultBuffer:
    """The memory that a large byte range is prefetched into, so that its reader needs no copy.

    It is allocated on first use.
    """

    start: int
    stop: int
    memory: NDArray | None = None

    def part(self, start: int, stop: int) -> NDArray:
        if self.memory is None:
            self.memory = allocate((self.stop - self.start,), np.dtype(np.uint8))
        return self.memory[start - self.start : stop - self.start]


@dataclass(eq=False, kw_only=True)
class _PrefetchedRange(Range):
    """A byte range that a prefetcher will request. Its `content` is then a future of the bytes."""

    prefetcher: "Prefetcher"
    file: RemoteFile
    first_use: tuple[int, float]  # a step, and a fraction of that step
    last_step: int
    result: _ResultBuffer | None
    unread: int = 0  # the bytes that will still be read, which excludes gaps
    has_reader: bool = False

    def merge(self, following: Self) -> bool:
        unread = self.unread + following.unread
        if self.result or following.result or following.start - self.stop > unread:
            return False
        # A large range whose parts are read at very different times would stay in memory too long.
        is_large = following.stop - self.start > 8 * SMALL_GAP
        if is_large and abs(following.last_step - self.last_step) > _MAX_STEP_LAG:
            return False
        self.unread, self.first_use = unread, min(self.first_use, following.first_use)
        self.last_step = max(self.last_step, following.last_step)
        return super().merge(following)

    def take(self, consumed: int) -> NDArray | None:
        return self.prefetcher.take(self, consumed)


class Prefetcher:
    """A context manager that downloads byte ranges of remote files ahead of the code reading them.

    Inside the context, the ranges are in their files' range caches, so ordinary reads find them.
    At most 64 MiB are downloaded ahead of the reader, and a range is released once it is read.

    Args:
        steps: For each step of the work, in order, the byte ranges that the step reads. Each range
            is read once, from its start. Ranges of local files are ignored.
        again: Whether to download ranges that another active prefetcher also lists. Pass True for
            an extra pass over the data, so that the other prefetcher keeps its ranges for later.
        wide: Whether to download up to 192 MiB ahead, which is faster. Pass True if all the values
            will be kept in memory anyway.
    """

    def __init__(
        self, steps: Iterable[Iterable[RangeRequest]], again: bool = False, wide: bool = False
    ) -> None:
        self._window = _WIDE_WINDOW_BYTES if wide else _WINDOW_BYTES
        self._lock = threading.RLock()
        self._process: object = None  # the process that entered the context, if it has any ranges
        parts: defaultdict[RemoteFile, list[_PrefetchedRange]] = defaultdict(list)
        for step, requests in enumerate(steps):
            for request in requests:
                for each in self._split(request, step, again):
                    parts[each.file].append(each)
        self._ranges = {
            file: list(coalesce(_without_overlaps(ranges), SMALL_GAP))
            for file, ranges in parts.items()
        }
        everything = (each for ranges in self._ranges.values() for each in ranges)
        self._queue = deque(sorted(everything, key=lambda each: each.first_use))
        self._in_window: list[_PrefetchedRange] = []
        self._free_buffers: list[NDArray] = []
        self._is_large = sum(each.stop - each.start for each in self._queue) >= _WINDOW_BYTES

    def _split(self, request: RangeRequest, step: int, again: bool) -> Iterator[_PrefetchedRange]:
        """Split a byte range into parts that each take one HTTP request, and yield the parts.

        Yield nothing for a local file, or if another prefetcher has the range and `again` is False.
        """
        file, start, stop, begin, share, zero_copy = request
        if not isinstance(file, RemoteFile):
            return
        if not again and any(each.unread > 0 for each in _prefetched_at(file, start)):
            return
        zero_copy = zero_copy and stop - start >= _MIN_ZERO_COPY_BYTES
        result = _ResultBuffer(start, stop) if zero_copy else None
        for at, end in split_range(start, stop):
            when = step, begin + share * (at - start) / (stop - start)
            yield _PrefetchedRange(
                at, end, prefetcher=self, file=file, first_use=when, last_step=step, result=result
            )

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def __enter__(self) -> Self:
        if self._ranges:
            self._process = process_hooks.process
            for file, ranges in self._ranges.items():
                file.cache.prefetched[self] = ranges
            with self._lock:
                self._fill_window()
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is process_hooks.process:  # in a forked child, the lock may be held
            for file in self._ranges:
                file.cache.prefetched.pop(self, None)
            with self._lock:
                self._ranges, self._queue, self._in_window, self._free_buffers = {}, deque(), [], []
            if self._is_large:
                trim_heap()  # malloc would keep the buffers that obstore has freed

    def _fill_window(self) -> None:
        """Start downloading the next byte ranges, until the limit on unread bytes is reached."""
        budget = self._window - sum(each.stop - each.start for each in self._in_window)
        while self._queue and budget > 0 and len(self._in_window) < 8 * REQUESTS:
            if (each := self._queue.popleft()).unread > 0:
                each.content = submit_request(self._fetch, each, self._buffer_for(each))
                self._in_window.append(each)
                budget -= each.stop - each.start

    def _buffer_for(self, wanted: _PrefetchedRange) -> NDArray:
        """Return memory to download a range into. Large buffers are reused once they are free."""
        if wanted.result is not None:
            return wanted.result.part(wanted.start, wanted.stop)
        if (size := wanted.stop - wanted.start) < RANGE_BYTES // 4:
            return scratch_buffer(size)
        buffer = self._free_buffers.pop() if self._free_buffers else scratch_buffer(RANGE_BYTES)
        memory = Memory(address_of(buffer), buffer, frozen=False)  # all views keep this alive
        weakref.finalize(memory, self._free_buffers.append, buffer).atexit = False
        return memory.array((size,), buffer.dtype, writable=True)

    def _fetch(self, wanted: _PrefetchedRange, buffer: NDArray) -> NDArray:
        wanted.file.fetch(wanted.start, buffer)
        with self._lock:
            # Bytes that are already in the reader's result take no extra memory.
            if wanted.result is not None and wanted in self._in_window:
                self._in_window.remove(wanted)
                self._fill_window()
        return buffer

    def _release(self, ranges: Iterable[_PrefetchedRange]) -> None:
        for each in ranges:
            each.content, each.result, each.unread = None, None, 0
            if each in self._in_window:
                self._in_window.remove(each)
        self._fill_window()

    def take(self, wanted: _PrefetchedRange, consumed: int) -> NDArray | None:
        """Wait for a prefetched range and return its bytes, or None if the reader must fetch them.

        `consumed` of the bytes will not be read again. The range is released when none are left.
        """
        with self._lock:
            # If the reader is ahead of the window, release the ranges that the reader has skipped.
            while wanted.content is None and wanted.unread > 0:
                skipped = [
                    each
                    for each in self._in_window
                    if wanted.first_use[0] - each.last_step > _MAX_STEP_LAG * (not each.has_reader)
                ]
                if not skipped:
                    break
                self._release(skipped)
            content, wanted.has_reader = wanted.content, True
            wanted.unread -= consumed
            if wanted.unread <= 0:
                self._release([wanted])
        return None if content is None else request_result(content)

    def take_whole(self, file: RemoteFile, start: int, stop: int) -> NDArray | None:
        """Wait until a byte range of `file` is downloaded, and return its buffer without a copy.

        Return None unless exactly this range was given its own buffer, by `RangeRequest.zero_copy`.
        """
        with self._lock:
            ranges = overlapping(self._ranges.get(file, []), start, stop)
            result = ranges[0].result if ranges else None
            if result is None or (result.start, result.stop) != (start, stop):
                return None
            if any(each.result is not result for each in ranges):
                return None
            requested = [each.content for each in ranges if each.content is not None]
            rest = [(x.start, self._buffer_for(x)) for x in ranges if x.content is None]
            self._release(ranges)
        gather(lambda part: file.fetch(*part), rest)
        for future in requested:
            request_result(future)
        return result.part(start, stop)


def _without_overlaps(ranges: list[_PrefetchedRange]) -> Iterator[_PrefetchedRange]:
    """Yield the ranges in file order, trimmed so that no byte is prefetched twice."""
    end = 0
    for each in sorted(ranges, key=lambda each: (each.start, each.first_use)):
        if each.stop > end:
            each.start, end = max(each.start, end), each.stop
            each.unread = each.stop - each.start
            yield each


def _prefetched_at(file: RandomAccessFile, offset: int) -> list[_PrefetchedRange]:
    cached = file.cache.at(offset) if isinstance(file, RemoteFile) else []
    return [each for each in cached if isinstance(each, _PrefetchedRange)]


def take_whole(file: RandomAccessFile, start: int, stop: int) -> NDArray | None:
    """Return a prefetched byte range without copying it, in aligned memory that the caller owns.

    This blocks until the range is downloaded. It returns None unless an active prefetcher lists
    exactly this range with `RangeRequest.zero_copy`, and the range is at least 1 MiB long.
    """
    for each in _prefetched_at(file, start):
        if (memory := each.prefetcher.take_whole(each.file, start, stop)) is not None:
            return memory
    return None

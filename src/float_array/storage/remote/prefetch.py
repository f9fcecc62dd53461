"""Reading ahead: whoever knows what it will read from servers says so, and finds it fetched.

A plan is only a hint. What it lacks is fetched when it is read, and what it has wrong is dropped.
"""

import threading
import weakref
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from float_array._runtime.process_hooks import after_fork
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import Memory, address_of, allocate
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.io_pool import REQUESTS, gather, request_result, submit_request
from float_array.system.memory import map_anonymous, trim_heap

RANGE_BYTES = 8 << 20  # of one request
SMALL_GAP = 32 << 10  # reading past this many bytes costs less than one more request
_AHEAD_BYTES = 64 << 20  # that a plan holds or has on their way
_WIDELY_AHEAD_BYTES = REQUESTS * RANGE_BYTES
_LEAST_KEPT_BYTES = 1 << 20  # copying fewer costs less than a request of their own
_SLACK = 16  # how many steps behind the foremost reader another may be

ByteRange = tuple[int, int]  # start and stop


class RangeRequest(NamedTuple):
    file: RandomAccessFile
    start: int
    stop: int
    begin: float = 0.0  # how far into its step it is first read
    share: float = 1.0  # and for how much of the step
    kept: bool = False  # its reader will `take_whole`, so it is fetched into memory of its own


class _Whole:
    """The memory of a need that is kept, taken once the first of its ranges is asked for."""

    def __init__(self, start: int, stop: int) -> None:
        self.span = start, stop
        self._memory: NDArray | None = None

    def part(self, start: int, stop: int) -> NDArray:
        first, last = self.span
        if self._memory is None:
            self._memory = allocate((last - first,), np.dtype(np.uint8))
        return self._memory[start - first : stop - first]


@dataclass(eq=False)
class _Range:
    file: RandomAccessFile
    start: int
    stop: int
    unread: int  # of the bytes in it that are needed
    first: tuple[int, float]  # the step that needs it first, and how far into that
    last: int
    whole: _Whole | None
    content: Future[NDArray] | None = None
    begun: bool = False  # to be read

    def room(self, spare: list[NDArray] | None = None) -> NDArray:
        if self.whole is not None:
            return self.whole.part(self.start, self.stop)
        return scratch_buffer(self.stop - self.start, spare)


def scratch_buffer(size: int, spare: list[NDArray] | None = None) -> NDArray:
    """Memory for a range, which goes back to the system when it is dropped, unlike malloc's.

    A long one is reused through the list `spare`, for as long as that list lives.
    """
    if size < 2 * SMALL_GAP:
        return np.empty(size, np.uint8)
    if spare is None or size < RANGE_BYTES // 4:
        return np.frombuffer(map_anonymous(size), np.uint8)
    try:
        block = spare.pop()
    except IndexError:
        block = scratch_buffer(RANGE_BYTES)
    memory = Memory(address_of(block), block, frozen=False)  # the base of all views of the result
    weakref.finalize(memory, spare.append, block).atexit = False
    return memory.array((size,), block.dtype, writable=True)


_plans: list["Prefetcher"] = []
after_fork(_plans.clear)


class Prefetcher:
    """Steps come in order. Each need is read once, from its start.

    What a plan round this one has is left to that, unless it will be read `again` for that one.
    A `wide` one is for values that end up in memory anyway, so speed counts for more.
    """

    def __init__(
        self, steps: Iterable[Iterable[RangeRequest]], again: bool = False, wide: bool = False
    ) -> None:
        self._window = _WIDELY_AHEAD_BYTES if wide else _AHEAD_BYTES
        self._lock = threading.RLock()
        self._ranges: dict[RandomAccessFile, list[_Range]] = {}
        cuts: defaultdict[RandomAccessFile, list[_Range]] = defaultdict(list)
        for step, needs in enumerate(steps):
            for file, start, stop, early, share, kept in needs:
                if again or not any(plan._has(file, start) for plan in _plans[:]):
                    own = kept and stop - start >= _LEAST_KEPT_BYTES
                    whole = _Whole(start, stop) if own else None
                    for at in range(start, stop, RANGE_BYTES):
                        end = min(stop, at + RANGE_BYTES)
                        when = early + share * (at - start) / (stop - start)
                        cuts[file].append(
                            _Range(file, at, end, end - at, (step, when), step, whole)
                        )
        for file, ranges in cuts.items():
            self._ranges[file] = _joined(ranges)
        everything = (each for ranges in self._ranges.values() for each in ranges)
        self._waiting = deque(sorted(everything, key=lambda each: each.first))
        self._held: list[_Range] = []
        self._spare: list[NDArray] = []
        self._is_long = sum(each.stop - each.start for each in self._waiting) >= _AHEAD_BYTES

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def __enter__(self) -> Self:
        if self._ranges:
            _plans.append(self)
            with self._lock:
                self._fetch_more()
        return self

    def __exit__(self, *_: object) -> None:
        if self._ranges and self in _plans:
            _plans.remove(self)
            with self._lock:
                self._ranges, self._waiting, self._held = {}, deque(), []
                self._spare = []
            if self._is_long:
                trim_heap()  # of obstore's freed buffers

    def _over(self, file: RandomAccessFile, start: int, stop: int) -> list[_Range]:
        ranges = self._ranges.get(file, [])
        first = bisect_right(ranges, start, key=lambda each: each.stop)
        return ranges[first : bisect_right(ranges, stop - 1, key=lambda each: each.start)]

    def _has(self, file: RandomAccessFile, offset: int) -> bool:
        return any(each.unread > 0 for each in self._over(file, offset, offset + 1))

    def _fetch_more(self) -> None:
        room = self._window - sum(each.stop - each.start for each in self._held)
        while self._waiting and room > 0 and len(self._held) < 8 * REQUESTS:
            if (each := self._waiting.popleft()).unread > 0:
                each.content = submit_request(self._fetch, each, each.room(self._spare))
                self._held.append(each)
                room -= each.stop - each.start

    def _fetch(self, wanted: _Range, room: NDArray) -> NDArray:
        wanted.file.fetch(wanted.start, room)
        with self._lock:
            if wanted.whole is not None and wanted in self._held:  # it is where it will stay
                self._held.remove(wanted)
                self._fetch_more()
        return room

    def _drop(self, ranges: list[_Range]) -> None:
        for each in ranges:
            each.content, each.whole, each.unread = None, None, 0
            if each in self._held:
                self._held.remove(each)
        self._fetch_more()

    def _claim(self, wanted: _Range, count: int) -> Future[NDArray] | None:
        with self._lock:
            # The reader is ahead of the plan, so what it has passed by only stands in the way.
            while wanted.content is None and wanted.unread > 0:
                step = wanted.first[0]
                if not (old := [x for x in self._held if x.last < step - _SLACK * (not x.begun)]):
                    break
                self._drop(old)
            content, wanted.begun = wanted.content, True
            wanted.unread -= count
            if wanted.unread <= 0:
                self._drop([wanted])
            return content

    def take(
        self, file: RandomAccessFile, offset: int, out: memoryview, span: ByteRange, used: bool
    ) -> list[ByteRange]:
        missing = []
        at, end = span
        for each in self._over(file, at, end):
            start, stop = max(at, each.start), min(end, each.stop)
            if (content := self._claim(each, (stop - start) * used)) is not None:
                values = request_result(content)[start - each.start : stop - each.start]
                np.asarray(out)[start - offset : stop - offset] = values
                missing += [(at, start)] * (at < start)
                at = stop
        return missing + [(at, end)] * (at < end)

    def take_whole(self, file: RandomAccessFile, span: ByteRange) -> NDArray | None:
        with self._lock:
            ranges = self._over(file, *span)
            whole = ranges[0].whole if ranges else None
            if whole is None or whole.span != span or any(x.whole is not whole for x in ranges):
                return None
            coming = [each.content for each in ranges if each.content is not None]
            rest = [(each.start, each.room()) for each in ranges if each.content is None]
            self._drop(ranges)
        gather(lambda part: file.fetch(*part), rest)
        for content in coming:
            request_result(content)
        return whole.part(*span)


def _joined(cuts: list[_Range]) -> list[_Range]:
    """In the file's order, with no overlap. Neighbours are one if that is not too long."""
    ranges: list[_Range] = []
    for each in sorted(cuts, key=lambda each: (each.start, each.first)):
        last = ranges[-1] if ranges else None
        if last and each.start < last.stop:  # it is read twice, so the second time is not planned
            if each.stop <= last.stop:
                continue
            each.start, each.unread = last.stop, each.stop - last.stop
        if (
            last
            and last.whole is each.whole is None
            and each.start - last.stop <= min(SMALL_GAP, last.unread + each.unread)
            and each.stop - last.start <= RANGE_BYTES
            # Or it would be held for long.
            and (abs(each.last - last.last) <= _SLACK or each.stop - last.start <= 8 * SMALL_GAP)
        ):
            last.stop, last.unread = each.stop, last.unread + each.unread
            last.first, last.last = min(last.first, each.first), max(last.last, each.last)
        else:
            ranges.append(each)
    return ranges


def is_planned(file: RandomAccessFile, offset: int) -> bool:
    """Whether a plan has asked for that byte, and still holds it."""
    ranges = (each for plan in _plans[:] for each in plan._over(file, offset, offset + 1))
    return any(each.content is not None for each in ranges)


def take_planned(
    file: RandomAccessFile, offset: int, out: memoryview, used: bool = True
) -> list[ByteRange]:
    """Fill what plans have of `out`, and return the spans of the file that are still missing.

    Bytes that are not `used` by this are only looked at, and stay for their reader.
    """
    missing = [(offset, offset + len(out))]
    for plan in _plans[::-1]:
        missing = [rest for span in missing for rest in plan.take(file, offset, out, span, used)]
    return missing


def take_whole(file: RandomAccessFile, start: int, stop: int) -> NDArray | None:
    """Those bytes in aligned memory that is now the caller's, if a plan has them as `kept`."""
    taken = (plan.take_whole(file, (start, stop)) for plan in _plans[::-1])
    return next((memory for memory in taken if memory is not None), None)

"""How calls on a process pool use recycled segments, for a `BufferPool`'s arrays and for results.

A worker retains its mappings of a recycled segment until the parent closes the segment. It locks
the segment only while an argument's ndarray exists, so that the parent can refill the segment.
"""

import os
import time
import weakref
from collections import deque
from functools import partial
from typing import NamedTuple

from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.pool import start_thread
from float_array._runtime.process_hooks import HAS_GIL, after_fork
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import Memory, memory_of
from float_array.storage.mmap import ProcFd
from float_array.storage.shm.recycling import Lease, RecycledFd, Recycler, map_writable
from float_array.storage.shm.segment import RefilledSegments, Segment
from float_array.workers.reaper import Collector, reaper

_MAX_EMPTY = 8
_MAX_RESULTS = 64
_MAX_RESULT_BYTES = 512 << 20  # in total
_IDLE_SECONDS = 0.5
_COLLECT_SECONDS = 0.05


class EmptySegment(NamedTuple):
    """A segment that a worker can enlarge to fit its result, and the worker's reference to it."""

    segment: Segment
    file: ProcFd


class Spare(NamedTuple):
    """A segment for a worker's result, of the size that the function's previous result had."""

    file: ProcFd
    is_new: bool  # whether its pages still have to be allocated


class ResultSlot(NamedTuple):
    """The parent's side of a `Spare`, which it holds until the worker has replied."""

    lease: Lease
    segment: Segment
    spare: Spare


class _ResultSegments:
    """Supplies the segments that workers write their results to.

    Every call gets an empty segment, which fits any result. A call also gets a recycled segment if
    its function has just returned a large result. Unused segments are freed after a short time.
    """

    def __init__(self) -> None:
        self._recycler = Recycler(_MAX_RESULTS, _MAX_RESULT_BYTES, is_awaited=False)
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._empty: deque[EmptySegment] = deque(maxlen=_MAX_EMPTY)
        self._sizes: dict[str, int] = {}  # by function name
        self._used_at = 0.0

    def take_empty(self) -> EmptySegment:
        """Return an empty segment."""
        try:
            return self._empty.pop()
        except IndexError:
            return EmptySegment(segment := Segment.create(), segment.export())

    def return_empty(self, empty: EmptySegment) -> None:
        """Let a later call use a segment that a worker has left empty."""
        self._empty.append(empty)
        self._watch()

    def take(self, name: str) -> ResultSlot | None:
        """Return a segment for the next result of the function `name`, if its size is known."""
        if (size := self._sizes.get(name)) is None:
            return None
        lease = self._recycler.lease(size)
        self._watch()
        if (exported := lease.segment.export()) is None:
            return None
        segment, handle = exported
        return ResultSlot(lease, segment, Spare(handle.file, lease.segment.uses == 1))

    def record(self, name: str, size: int) -> None:
        """Remember the size of the segment that a function's result needed, or 0 if it had none."""
        if not 0 < size <= _MAX_RESULT_BYTES // 2:
            self._sizes.pop(name, None)
        elif self._sizes.get(name) != size:
            self._sizes[name] = size
            self._watch()

    def discard(self, slot: ResultSlot) -> None:
        """Never refill the segment of a call that got no reply, as its worker may still write."""
        self._recycler.discard(slot.lease.segment)

    def is_current(self) -> bool:
        has_segments = self._recycler.discard_idle(_IDLE_SECONDS)
        return has_segments or time.monotonic() < self._used_at + _IDLE_SECONDS

    def _watch(self) -> None:
        self._used_at = time.monotonic()
        if not reaper.is_watching(self):
            reaper.watch(self, self._expire)

    def _expire(self) -> None:
        self._empty.clear()
        self._sizes.clear()


result_segments = _ResultSegments()


class _Retained(NamedTuple):
    """A key under which the reaper watches a segment that this worker has mapped."""

    file: ProcFd
    purpose: str

    def is_current(self) -> bool:
        return self.file.is_current()


class _WorkerMappings:
    """A worker's mappings of its parent's recycled segments."""

    def __init__(self) -> None:
        after_fork(self._reset)()

    def _reset(self) -> None:
        self._arguments = RefilledSegments()
        self._outputs: dict[ProcFd, NDArray] = {}
        # The arguments that a `BufferPool` needs back, by id.
        self._awaited = weakref.WeakValueDictionary[int, Memory]()
        self._collector = Collector()
        self._needs_collection = self._is_collecting = False

    def attach(self, handle: RecycledFd) -> NDArray:
        """Return the bytes of an argument's segment, which is locked while they have a view."""
        locked = Segment.open(handle.file)
        locked.lock_for_reading()
        if reaper.is_watching(key := _Retained(handle.file, "argument")):
            values = self._arguments.attach(locked)
        else:
            reaper.poll()  # otherwise a quick series of new segments would pile up between polls
            attach = self._arguments.attach
            values = attach(locked) if HAS_GIL else run_shielded(attach, locked)
            reaper.watch(key, partial(self._arguments.forget, handle.file.inode))
        if handle.is_awaited and (memory := memory_of(values)) is not None:
            self._awaited[id(memory)] = memory
        return values

    def output(self, file: ProcFd) -> NDArray:
        """Return a writable mapping of a result's segment, or raise OSError."""
        if (mapping := self._outputs.get(file)) is None:
            reaper.poll()
            mapping = self._outputs[file] = map_writable(Segment.open(file, os.O_RDWR), file.size)
            reaper.watch(_Retained(file, "result"), partial(self._forget_output, file))
        return mapping

    def _forget_output(self, file: ProcFd) -> None:
        self._outputs.pop(file, None)

    def after_call(self) -> None:
        """Arrange to collect garbage if a `BufferPool`'s array has outlived its call.

        A reference cycle may hold the array, and an idle worker would never collect that cycle.
        """
        if self._awaited:
            self._needs_collection = True
            if not self._is_collecting:
                self._is_collecting = True
                start_thread(self._collect)

    def _collect(self) -> None:
        while self._needs_collection:
            self._needs_collection = False
            time.sleep(_COLLECT_SECONDS)
            held = self._awaited.valuerefs()
            if held and not self._collector.collect(held):
                self._needs_collection = True
        self._is_collecting = False
        if self._needs_collection:  # a call ended just now, and saw this thread still running
            self.after_call()


worker_mappings = _WorkerMappings()

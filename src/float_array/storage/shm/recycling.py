"""Shared-memory segments that are refilled once every process has stopped using their values.

Filling and reading a new segment costs several times as much as an old one, whose pages exist and
are mapped already. A segment is safe to refill when none of these can read it any more:

- An ndarray in the process that owns the segment. Each one keeps the segment's `Lease` alive.
- Another process, or a second mapping such as `to_torch` makes. Each one holds a shared lock,
  which the system releases if the process dies.
- A child that was forked while the segment was in use. The child may never drop the arrays that it
  inherited, as a pool's worker does not, so such a segment is replaced instead of refilled.

All of this is checked when a segment is needed. Dropping an array runs no code, so Ctrl-C cannot
interrupt a release.
"""

import os
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from float_array._runtime.process_hooks import after_fork, finished_forks, started_forks
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import Memory, address_of, memory_of
from float_array.storage.mmap import Mapped, ProcFd
from float_array.storage.shm.segment import Segment, SegmentRef, explain_out_of_memory
from float_array.system.shm import (
    has_private_pages,
    make_private,
    map_shared,
    reopen,
    unmap,
)

_BYTE = np.dtype(np.uint8)


def map_writable(segment: Segment, size: int) -> NDArray:
    """Memory-map a segment as a byte array whose writes other processes see."""
    with explain_out_of_memory(size):
        address = map_shared(segment.fd, size)
    memory = Memory(address, None, frozen=False)
    weakref.finalize(memory, unmap, address, size).atexit = False
    return memory.array((size,), _BYTE, writable=True)


class RecycledFd(NamedTuple):
    """A reference to a recycled segment for a worker, which locks it only while it uses it."""

    file: ProcFd
    is_awaited: bool  # whether the owner may block until the worker has released the segment


class RecycledSegment(SegmentRef):
    """A segment that this process fills repeatedly, and the mappings that it retains for that.

    Attributes:
        size: The size in bytes.
        uses: The number of leases so far.
        leased_at: The `time.monotonic` of the latest lease.
    """

    def __init__(self, size: int, is_awaited: bool) -> None:
        segment = Segment.create().close_in_children(False)
        segment.allocate(size)
        super().__init__(segment)
        self.size, self.uses, self.leased_at = size, 0, 0.0
        self._handle = RecycledFd(segment.export(), is_awaited)
        self._lease: Callable[[], Lease | None] = lambda: None
        self._locked: Callable[[], Segment | None] = lambda: None
        self._forks_at_lease = self._finished_use = 0
        self._forks_at_lock: int | None = None
        self._shared: NDArray | None = None
        self._private: NDArray | None = None
        self._pid = os.getpid()
        _segments.add(self)

    def lease(self) -> "Lease":
        """Start a new use of a segment that is new or free."""
        lease = Lease(self)
        self._lease, self._forks_at_lock = weakref.ref(lease), None
        self._forks_at_lease = len(finished_forks)
        self.uses, self.leased_at = self.uses + 1, time.monotonic()
        return lease

    def export(self) -> tuple[Segment, RecycledFd] | None:
        """Return a reference for a worker, and the descriptor that must stay open until it replies.

        The caller must also keep the lease alive until then. Return None if the descriptor was
        closed, or in a forked child.
        """
        segment = super().descriptor()
        return (segment, self._handle) if segment and self._pid == os.getpid() else None

    def descriptor(self) -> Segment | None:
        """Return a descriptor that keeps the segment from being refilled, or None if it cannot.

        So does every mapping that is made from that descriptor, in any process.
        """
        if (locked := self._locked()) is None and (segment := super().descriptor()) is not None:
            if self._forks_at_lock is None:
                self._forks_at_lock = len(finished_forks)
            try:
                locked = Segment(reopen(segment.fd))
                locked.lock_for_reading()
            except OSError:  # as on Linux without /proc. The values will be copied.
                return None
            self._locked = weakref.ref(locked)
        return locked

    def has_readers(self) -> bool:
        """Return whether another process or mapping has locked the segment for its own use."""
        if self._forks_at_lock is not None and len(started_forks) > self._forks_at_lock:
            return False  # a forked child may have inherited the lock without knowing of it
        # A lock is taken only during a lease, so an answer of False after the lease is final.
        use, is_over, segment = self.uses, self._lease() is None, self._segment()
        if self._finished_use != use and segment is not None and segment.has_readers():
            return True
        if is_over:
            self._finished_use = use
        return False

    def is_free(self) -> bool:
        """Return whether the segment can be refilled now."""
        return self._lease() is None and not self.has_readers() and not self.is_retired()

    def is_retired(self) -> bool:
        """Return whether the segment can never be refilled."""
        return len(started_forks) > self._forks_at_lease or self._segment() is None

    def shared_mapping(self) -> NDArray:
        """Return the retained mapping through which this process fills and reads the segment."""
        if self._shared is None:
            self._shared = map_writable(self._open_segment(), self.size)
        return self._shared

    def private_mapping(self, segment: Segment) -> NDArray:
        """Return the retained copy-on-write mapping, without the writes of its earlier users.

        It is for writable results, whose changes a forked child must not see.
        """
        if self._private is None or has_private_pages(address_of(self._private), self.size):
            with explain_out_of_memory(self.size):
                self._private = segment.map_range(0, self.size)
        return self._private

    def _open_segment(self) -> Segment:
        if (segment := super().descriptor()) is None:
            raise OSError("Too many shared-memory segments are open. Raise `ulimit -n`.")
        return segment

    def _unshare(self) -> None:
        """In a forked child, keep writes to inherited buffers from reaching the parent's arrays."""
        if self._shared is not None and (segment := self._segment()) is not None:
            make_private(address_of(self._shared), segment.fd, self.size)


class Lease:
    """One use of a recycled segment, which is not refilled while this object is alive."""

    def __init__(self, segment: RecycledSegment) -> None:
        self.segment = segment

    def memory(self, mapping: NDArray, *, frozen: bool, owner: object = None) -> Mapped:
        """Return a base object for ndarrays in `mapping`, which keeps the lease and `owner` alive.

        Frozen ndarrays are sent to other processes by reference.
        """
        memory = Mapped(address_of(mapping), (mapping, self, owner), frozen)
        memory.origin = self.segment if frozen else None
        return memory


def is_leased(values: NDArray) -> bool:
    """Return whether a frozen ndarray keeps a recycled segment from being refilled."""
    return isinstance(getattr(memory_of(values), "origin", None), RecycledSegment)


class Recycler:
    """Leases segments, and refills a free one instead of creating one whenever it can.

    It tracks the `max_count` segments that were leased last, and at most `max_bytes`. Any other
    segment is freed when its last user drops it. All methods are thread-safe and never block.
    """

    def __init__(self, max_count: int, max_bytes: float, *, is_awaited: bool) -> None:
        self._max_count, self._max_bytes, self._is_awaited = max_count, max_bytes, is_awaited
        self._tracked: dict[RecycledSegment, bool] = {}  # least recently leased first
        _recyclers.add(self)

    def lease(self, size: int) -> Lease:
        """Return a lease on a segment of `size` bytes, which may hold older values."""
        tracked = self._tracked
        for segment in reversed(list(tracked)):  # the newest is likeliest to be in the CPU's cache
            if segment.is_retired():
                self.discard(segment)
            elif segment.size == size and self._claim(segment):
                lease = segment.lease()
                tracked[segment] = True
                return lease
        lease = RecycledSegment(size, self._is_awaited).lease()
        tracked[lease.segment] = True
        total = 0
        for count, segment in enumerate(reversed(list(tracked)), 1):
            total += segment.size
            if count > self._max_count or total > self._max_bytes:
                self.discard(segment)
        return lease

    def _claim(self, segment: RecycledSegment) -> bool:
        # Check again once this thread has the segment: another may have leased it in between.
        return segment.is_free() and self._tracked.pop(segment, False) and segment.is_free()

    def discard(self, segment: RecycledSegment) -> None:
        """Make sure that a segment is never refilled."""
        self._tracked.pop(segment, None)

    def discard_idle(self, seconds: float) -> bool:
        """Discard the segments that were leased over `seconds` ago. Return whether any are left."""
        oldest = time.monotonic() - seconds
        for segment in list(self._tracked):
            if segment.leased_at < oldest:
                self.discard(segment)
        return bool(self._tracked)


_segments: weakref.WeakSet[RecycledSegment] = weakref.WeakSet()
_recyclers: weakref.WeakSet[Recycler] = weakref.WeakSet()


@after_fork
def _leave_segments_to_parent() -> None:
    for recycler in list(_recyclers):
        recycler._tracked.clear()
    for segment in list(_segments):
        segment._unshare()

"""Write one planned file, durably."""

import os
import threading
from contextlib import suppress

from float_array._runtime.cell import Cell, ready
from float_array._runtime.tasks import spawn
from float_array.checkpoints.formats.safetensors import Plan
from float_array.checkpoints.progress import Advance
from float_array.checkpoints.staging import sync_file
from float_array.chunks.array import source_of
from float_array.chunks.streaming import Placement, write_all, write_bytes

_STRETCH_BYTES = 8 << 20


class _Writeback:
    """Keeps the disk at work while the file is written, so that the final sync is short."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()
        self._unsynced = 0
        self._sync: Cell[None] = ready(None)

    def wrote(self, offset: int, count: int) -> None:
        # One stretch behind, since other threads may still be filling the latest.
        first, last = offset // _STRETCH_BYTES - 1, (offset + count) // _STRETCH_BYTES - 1
        if last > first >= 0 and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # starts writing dirty pages, and leaves those in the cache
                span = (last - first) * _STRETCH_BYTES
                os.posix_fadvise(self._fd, first * _STRETCH_BYTES, span, os.POSIX_FADV_DONTNEED)
        # A disk with a large cache of its own, as a virtual one has, empties that only for a sync.
        with self._lock:
            self._unsynced += count
            if self._unsynced >= 2 * _STRETCH_BYTES and self._sync.done:
                self._sync.result()  # the kernel reports a lost write to one sync only
                self._unsynced, self._sync = 0, spawn(os.fsync, self._fd)

    def finish(self) -> None:
        """Call it before the descriptor is closed."""
        if not self._sync.cancel():
            self._sync.result()


def write_file(fd: int, plan: Plan, advance: Advance = None) -> None:
    """`advance(count)` hears of the bytes as they are written."""
    writeback = _Writeback(fd)

    def wrote(offset: int, count: int) -> None:
        writeback.wrote(offset, count)
        if advance is not None:
            advance(count)

    try:
        write_bytes(fd, memoryview(plan.header), 0)
        write_all(fd, (Placement(source_of(array), at) for _, array, at in plan.tensors), wrote)
    finally:
        writeback.finish()
    sync_file(fd)

"""Write one planned file, durably."""

import os
import threading
from contextlib import suppress

from float_array._runtime.scope import Scope, stop_if_asked
from float_array.arrays.base import source_of
from float_array.checkpoints.formats.safetensors import Plan
from float_array.checkpoints.progress import Advance
from float_array.checkpoints.staging import sync_file
from float_array.sources.writing import Placement, write_all
from float_array.storage.files import write_bytes

_STRETCH_BYTES = 8 << 20


class _Writeback:
    """Keeps the disk at work while the file is written, so that the final sync is short."""

    def __init__(self, fd: int, scope: Scope) -> None:
        self._fd, self._scope = fd, scope
        self._lock = threading.Lock()
        self._unsynced = 0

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
            if self._unsynced >= 2 * _STRETCH_BYTES and not self._scope.busy:
                self._unsynced = 0
                self._scope.start(lambda: os.fsync(self._fd))


def write_file(fd: int, plan: Plan, advance: Advance = None) -> None:
    """`advance(count)` hears of the bytes as they are written."""
    scope = Scope()  # raises the error of an early sync: the kernel tells of a lost write only once
    writeback = _Writeback(fd, scope)

    def wrote(offset: int, count: int) -> None:
        writeback.wrote(offset, count)
        if advance is not None:
            advance(count)

    placements = (Placement(source_of(array), at, name) for name, array, at in plan.tensors)
    write_bytes(fd, memoryview(plan.header), 0)
    scope.run(lambda: write_all(fd, placements, wrote))
    sync_file(fd)
    stop_if_asked()

"""Write one planned file, durably."""

import os
from collections.abc import Callable
from contextlib import suppress

from float_array.checkpoints.formats.safetensors import Plan
from float_array.checkpoints.staging import sync_file
from float_array.chunks.array import source_of
from float_array.chunks.streaming import Placement, write_all, write_bytes

# The disk is set to work after each stretch this long, so that the final sync is short.
_WRITEBACK_BYTES = 8 << 20


def write_file(fd: int, plan: Plan, advance: Callable[[int], object] | None = None) -> None:
    """`advance(count)` hears of the bytes as they are written."""

    def wrote(offset: int, count: int) -> None:
        # One stretch behind, since other threads may still be filling the latest.
        first, last = offset // _WRITEBACK_BYTES - 1, (offset + count) // _WRITEBACK_BYTES - 1
        if last > first >= 0 and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # starts writing dirty pages, and leaves them in the cache
                span = (last - first) * _WRITEBACK_BYTES
                os.posix_fadvise(fd, first * _WRITEBACK_BYTES, span, os.POSIX_FADV_DONTNEED)
        if advance is not None:
            advance(count)

    write_bytes(fd, memoryview(plan.header), 0)
    write_all(fd, (Placement(source_of(array), at) for _, array, at in plan.tensors), wrote)
    sync_file(fd)

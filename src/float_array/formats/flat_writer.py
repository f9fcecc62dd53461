"""Writing a file that consists of a header followed by tensors at offsets known in advance."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import IO

from float_array._runtime.cancel_scope import CancelScope
from float_array.arrays.base import BaseFloatArray, source_of
from float_array.base.dtypes import NDArray
from float_array.sources.scan import ScanItem, scan_in_order
from float_array.sources.write import Placement, contiguous_bytes, write_all
from float_array.storage.writable import FileWriter, Parts, ProgressCallback, WriteCallback
from float_array.system import is_bucket_mount, start_writeback, write_at

_WRITEBACK_BYTES = 8 << 20


class Writeback:
    """Flushes a file to disk while it is still being written, so that the final sync is short."""

    def __init__(self, fd: int, scope: CancelScope) -> None:
        self._fd, self._scope = fd, scope
        self._lock = threading.Lock()
        self._unsynced = 0

    def wrote(self, offset: int, count: int) -> None:
        """Note that `count` bytes were written at `offset`, and start a flush if one is due."""
        # Stay one range behind, since other threads may still be filling the latest range.
        first, last = offset // _WRITEBACK_BYTES - 1, (offset + count) // _WRITEBACK_BYTES - 1
        if last > first >= 0:
            start_writeback(self._fd, first * _WRITEBACK_BYTES, (last - first) * _WRITEBACK_BYTES)
        # A disk with a large write cache, such as a virtual disk, flushes it only on a sync.
        with self._lock:
            self._unsynced += count
            if self._unsynced >= 2 * _WRITEBACK_BYTES and not self._scope.busy:
                self._unsynced = 0
                self._scope.start(lambda: os.fsync(self._fd))


@dataclass
class FlatWriter(FileWriter):
    """Writes a file that is a header followed by raw tensors, such as a safetensors file.

    Every tensor's offset is known in advance, so several threads can write a local file at once.
    """

    header: bytes
    tensors: list[tuple[str, BaseFloatArray, int]]  # name, array, offset; in order, with no gaps
    size: int

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        stream.write(self.header)
        write_tensors([(n, x, lambda: nullcontext(stream)) for n, x, _ in self.tensors], advance)

    def parts(self) -> Parts:
        return [("", len(self.header)), *[(name, x.nbytes) for name, x, _ in self.tensors]]

    def fill(self, fd: int, advance: ProgressCallback, wrote: WriteCallback | None = None) -> None:
        if is_bucket_mount(os.fstat(fd).st_dev):
            super().fill(fd, advance, wrote)
            return
        # The scope raises a background sync's error, since the kernel reports a lost write once.
        scope = CancelScope()
        writeback = Writeback(fd, scope)

        def report(offset: int, count: int) -> None:
            if wrote is not None:
                wrote(offset, count)
            writeback.wrote(offset, count)
            advance(count)

        placements = (Placement(source_of(array), at, name) for name, array, at in self.tensors)
        write_at(fd, memoryview(self.header), 0)
        if wrote is not None:
            wrote(0, len(self.header))
        scope.run(lambda: write_all(fd, placements, report))


OpenStream = Callable[[], AbstractContextManager[IO[bytes]]]


def write_tensors(
    tensors: Iterable[tuple[str, BaseFloatArray, OpenStream]], advance: ProgressCallback
) -> None:
    """Write the tensors one after another, in C order.

    Each item is (name, array, open_stream), and `open_stream()` gives the stream for that tensor.
    """

    def write(open_stream: OpenStream, blocks: Iterator[list[NDArray]]) -> None:
        with open_stream() as stream:
            for buffer in contiguous_bytes(blocks):
                stream.write(buffer)
                advance(len(buffer))

    scan_in_order((ScanItem(name, [source_of(x)], opener) for name, x, opener in tensors), write)

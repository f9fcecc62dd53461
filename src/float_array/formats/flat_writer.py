"""A file that is a header and then tensors, each at an offset that is known beforehand."""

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
from float_array.system.files import start_writeback, write_at
from float_array.system.mounts import is_bucket_mount

_STRETCH_BYTES = 8 << 20


class Writeback:
    """Keeps the disk at work while the file is written, so that the final sync is short."""

    def __init__(self, fd: int, scope: CancelScope) -> None:
        self._fd, self._scope = fd, scope
        self._lock = threading.Lock()
        self._unsynced = 0

    def wrote(self, offset: int, count: int) -> None:
        # One stretch behind, since other threads may still be filling the latest.
        first, last = offset // _STRETCH_BYTES - 1, (offset + count) // _STRETCH_BYTES - 1
        if last > first >= 0:
            start_writeback(self._fd, first * _STRETCH_BYTES, (last - first) * _STRETCH_BYTES)
        # A disk with a large cache of its own, as a virtual one has, empties that only for a sync.
        with self._lock:
            self._unsynced += count
            if self._unsynced >= 2 * _STRETCH_BYTES and not self._scope.busy:
                self._unsynced = 0
                self._scope.start(lambda: os.fsync(self._fd))


@dataclass
class Plan(FileWriter):
    header: bytes
    tensors: list[tuple[str, BaseFloatArray, int]]  # name, array, offset; in order, with no gaps
    size: int

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        stream.write(self.header)
        write_tensors(
            [(name, array, lambda: nullcontext(stream)) for name, array, _ in self.tensors], advance
        )

    def parts(self) -> Parts:
        return [("", len(self.header)), *[(name, x.nbytes) for name, x, _ in self.tensors]]

    def fill(self, fd: int, advance: ProgressCallback, wrote: WriteCallback | None = None) -> None:
        if is_bucket_mount(os.fstat(fd).st_dev):
            super().fill(fd, advance, wrote)
            return
        scope = (
            CancelScope()
        )  # raises an early sync's error: the kernel tells of a lost write only once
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
    """Write each (name, array, open_stream) in turn, in C order, to the stream that it opens."""

    def write(open_stream: OpenStream, blocks: Iterator[list[NDArray]]) -> None:
        with open_stream() as stream:
            for buffer in contiguous_bytes(blocks):
                stream.write(buffer)
                advance(len(buffer))

    scan_in_order((ScanItem(name, [source_of(x)], opener) for name, x, opener in tensors), write)

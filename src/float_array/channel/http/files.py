"""A file of a served version, which is downloaded in byte ranges and verified as it arrives."""

import re
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from float_array._runtime.messages import printable
from float_array.base.dtypes import NDArray
from float_array.channel.http.client import VERIFIES_HEADER, Reply, Session
from float_array.checkpoints.runs import check_size
from float_array.errors import FormatError
from float_array.kernels.memory import allocate
from float_array.sources.scan import MAX_THREADS
from float_array.storage.checksums import BLOCK_BYTES, Checksums, checksum_error
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.errors import Refused
from float_array.system import CORES

_SMALL_FILE_BYTES = 256 << 10  # a smaller file is fetched together with its header
_MAX_MISMATCHES = 3  # how often a block is downloaded before it counts as corrupt

# Returns the memory that receives the bytes from a start to a stop offset.
_Target = Callable[[int, int], memoryview]


def _range_bounds(checksums: Checksums, max_bytes: int) -> list[int]:
    """Group a file's blocks into byte ranges. Return each range's first block, and then the end.

    The first range is the header. The next ones start small, so that the first tensor is ready
    early, and then double in size, so that a large file takes few requests.
    """
    edges, bounds = checksums.edges, [0]
    size = checksums.size if checksums.size <= _SMALL_FILE_BYTES else 0
    while bounds[-1] < checksums.count:
        bounds.append(max(bounds[-1] + 1, bisect_right(edges, edges[bounds[-1]] + size) - 1))
        size = min(max_bytes, max(2 * BLOCK_BYTES, edges[bounds[-1]] - edges[bounds[1]]))
    return bounds


class ServedFile(RandomAccessFile):
    """A file on a server that is read as a stream, and holds only its latest byte ranges.

    Each block is verified whenever it is downloaded, so no read returns bytes that fail the
    manifest's checksums.

    Args:
        name: The file's path in the channel's folder, such as "12/model.safetensors".
        version_id: The `id` in the version's manifest.
    """

    _range_bytes = 4 << 20  # the most that one request fetches
    _max_ranges = min(CORES, MAX_THREADS) + 2

    def __init__(self, session: Session, name: str, version_id: str, checksums: Checksums) -> None:
        self.path = f"{session.client.root}/{name}"
        self.name, self.size, self.version = printable(self.path), checksums.size, version_id
        self._session, self._name, self._checksums = session, name, checksums
        self._bounds = _range_bounds(checksums, self._range_bytes)
        self._starts = [checksums.edges[block] for block in self._bounds]
        self._locks = [threading.Lock() for _ in self._bounds]
        self._ranges: dict[int, _Target] = {}  # the ranges that are in memory, by index
        # A server that ignores `Range` sends the whole file, so one reply is read in order.
        self._is_sequential: bool | None = None
        self._stream: tuple[Reply, int] | None = None  # with the index of its next range

    def ranges_in(self, start: int, stop: int) -> range:
        """Return the indices of the byte ranges that contain the bytes from `start` to `stop`."""
        first = bisect_right(self._starts, start) - 1
        return range(first, bisect_left(self._starts, stop) if start < stop else first)

    def fetch(self, index: int) -> _Target:
        """Block until a byte range is in memory. Download it unless another thread does."""
        if index and self._is_sequential is None:
            self.fetch(0)  # the first reply shows whether the server supports ranges
        while (found := self._ranges.get(index)) is None:
            with self._locks[0 if self._is_sequential else index]:
                if index not in self._ranges:
                    following = self._stream[1] if self._stream else index
                    self._download(min(following, index))
        return found

    def _new_target(self, index: int) -> _Target:
        """Allocate memory for a byte range that is about to be downloaded."""
        for old in list(self._ranges)[: -self._max_ranges]:
            self._ranges.pop(old, None)
        first, end = self._starts[index : index + 2]
        buffer = np.empty(end - first, np.uint8).data
        return lambda start, stop: buffer[start - first : stop - first]

    def _download(self, index: int) -> None:
        """Download and verify a byte range. After a failure, continue at the block that failed."""
        edges, target = self._checksums.edges, self._new_target(index)
        block, end = self._bounds[index : index + 2]

        def attempt() -> bool:
            nonlocal block
            stream, self._stream = self._stream, None
            if stream is not None and stream[1] != index:
                stream[0].close()
            is_open = stream is not None and stream[1] == index
            reply = stream[0] if stream and is_open else self._request(edges[block], edges[end])
            try:
                while block < end:
                    reply.read_into(content := target(edges[block], edges[block + 1]))
                    if not self._checksums.matches(block, content):
                        return False
                    self._session.note_progress()
                    block += 1
                if self._is_sequential and edges[end] < self.size:
                    self._stream = reply, index + 1
                return True
            finally:
                if self._stream is None:
                    reply.close()

        if not any(self._session.retry(attempt) for _ in range(_MAX_MISMATCHES)):
            raise checksum_error(self, self._checksums.name_of(block))
        self._ranges[index] = target

    def _request(self, start: int, stop: int) -> Reply:
        """Return a reply whose next byte is the file's byte `start`."""
        wanted = f"{start}-{(self.size if self._is_sequential else stop) - 1}"
        headers = {"Range": f"bytes={wanted}", VERIFIES_HEADER: "xxh3"}
        # With the ID in the URL, no cache can answer with an earlier version of the same number.
        reply = self._session.get(self._name, {"id": self.version}, headers)
        try:
            if self._is_sequential is None:
                self._is_sequential = reply.status == 200
            if reply.status == 200:
                self._check_size(reply.header("Content-Length"))
                reply.skip(start)
                return reply
            sent, _, size = reply.header("Content-Range").partition("/")
            self._check_size(size)
            if sent != f"bytes {wanted}":
                raise Refused(f"The server sent other bytes of {self.name} than were requested.")
            return reply
        except BaseException:
            reply.close()
            raise

    def _check_size(self, size: str) -> None:
        if re.fullmatch("[0-9]{1,19}", size):
            stored = RandomAccessFile()
            stored.name, stored.size = self.name, int(size)
            check_size(stored, self.size)

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        stop = offset + len(out)
        for index in self.ranges_in(offset, stop):
            target, at = self.fetch(index), max(offset, self._starts[index])
            while at < (end := min(stop, self._starts[index + 1])):
                content = target(at, end)
                np.asarray(out)[at - offset :][: len(content)] = content
                at += len(content)

    def use_checksums(self, checksums: Any) -> None:
        if checksums.digests != self._checksums.digests:
            raise FormatError(f"{self.name} has other checksums now: it was replaced. Retry.")

    def close(self) -> None:
        """Close the reply that is being read in order, if there is one."""
        stream, self._stream = self._stream, None
        if stream is not None:
            stream[0].close()

    __del__ = close


class DownloadedFile(ServedFile):
    """A file on a server that is downloaded into the memory which will hold its tensors.

    The manifest divides the file into parts, which are its header and each of its tensors. Each
    part gets a separate buffer, so a tensor needs no copy, and keeps no other tensor alive.
    """

    _range_bytes = 32 << 20

    def __init__(self, session: Session, name: str, version_id: str, checksums: Checksums) -> None:
        super().__init__(session, name, version_id, checksums)
        self._parts = _Parts(checksums)

    def _new_target(self, index: int) -> _Target:
        return self._parts.view

    def part(self, start: int, stop: int) -> NDArray | None:
        """Return the buffer of the fetched part from `start` to `stop`, if there is such a part."""
        buffer = self._parts.buffers.get(start)
        return buffer if buffer is not None and len(buffer) == stop - start else None

    def release(self, start: int) -> None:
        """Drop the buffer of the fetched part at `start`, which must not be read again."""
        self._parts.buffers.pop(start, None)


class _Parts:
    """The buffers of a file's parts, each of which is allocated when its first byte arrives."""

    def __init__(self, checksums: Checksums) -> None:
        self.buffers: dict[int, NDArray] = {}  # by the part's offset in the file
        self._starts = [*accumulate((size for _, size in checksums.parts if size), initial=0)]
        self._lock = threading.Lock()

    def view(self, start: int, stop: int) -> memoryview:
        """Return the memory for the bytes from `start` to `stop`, or to the end of their part."""
        after = bisect_right(self._starts, start)
        first, end = self._starts[after - 1 : after + 1]
        with self._lock:
            if (buffer := self.buffers.get(first)) is None:
                buffer = self.buffers[first] = allocate((end - first,), np.dtype(np.uint8))
        return buffer.data[start - first : stop - first]

"""The contract of a file that can be read at any offset. All formats read through it."""

import errno
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import Any

from float_array.base.dtypes import NDArray


def _no_sibling(name: str) -> "RandomAccessFile":
    raise FileNotFoundError(errno.ENOENT, "The data is not in a folder, so there is no file", name)


class RandomAccessFile:
    """An open file that any thread can read at any offset.

    Reads return only the content that the file had when it was opened, even if it is later replaced
    or removed. A subclass sets `size` and defines `read_into`. It overrides other methods only if
    it has a faster way.
    """

    size: int
    path = ""  # its path in a store, if it has one
    name = "the data"  # for error messages
    version: Hashable = None  # equals `Store.version(path)` until the file is replaced
    is_remote = False  # True if each read waits for a server, so that prefetching helps
    # Opens another file in the same folder, by name.
    open_sibling: Callable[[str], "RandomAccessFile"] = staticmethod(_no_sibling)

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        """Fill `out` with the bytes at `offset`. The caller has checked that the range exists.

        If the bytes are no longer available, raise a FormatError that names the tensor `what`.
        """
        raise NotImplementedError

    def read_runs(
        self, offset: int, starts: Iterable[int], run: int, out: memoryview, what: str
    ) -> None:
        """Read several byte ranges of `run` bytes each, and store them one after another in `out`.

        The ranges begin at `offset + start` for each of the increasing `starts`. `what` is the name
        of the tensor, for error messages.
        """
        for at, start in zip(range(0, len(out), run), starts, strict=True):
            self.read_into(offset + start, out[at : at + run], what)

    def read(self, offset: int, count: int) -> bytearray:
        """Return exactly `count` bytes, starting at `offset`."""
        buffer = bytearray(count)
        if count:
            self.read_into(offset, memoryview(buffer))
        return buffer

    def will_read(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Announce short byte ranges that are about to be read, so that they can be prefetched."""

    def head(self, count: int) -> bytes:
        """Return the first `count` bytes, or the whole file if it is shorter."""
        return bytes(self.read(0, min(count, self.size)))

    def mapped(self, start: int, stop: int) -> NDArray | None:
        """Return the whole file as a read-only memory map, or None if it is not to be mapped.

        The caller uses only the bytes from `start` to `stop`, so only their checksums are verified.
        """
        return None

    def allow_mapping(self) -> None:
        """Turn on memory-mapping for this file, unless the user passed `mmap=False`."""

    def use_checksums(self, checksums: Any) -> None:
        """Make sure that no read returns bytes that fail the given `Checksums`.

        The default verifies the whole file now. A subclass may verify each block when it is read.
        """
        for start, stop in pairwise(checksums.edges):
            checksums.read(self, self.read_into, start, memoryview(bytearray(stop - start)))

    def pickles_by_reference(self) -> bool:
        """Return whether the file can be pickled as a path or URL that another process reopens."""
        return False

    def unwrap(self, offset: int) -> tuple["RandomAccessFile", int]:
        """Return the underlying file that holds the byte at `offset`, and the byte's offset there.

        For a member of a zip archive, that is the archive. An ordinary file returns itself.
        """
        return self, offset


class FileSlice(RandomAccessFile):
    """A byte range of another file, such as an uncompressed member of a zip archive."""

    def __init__(self, file: RandomAccessFile, start: int, size: int) -> None:
        self._file, self._start = file.unwrap(start)
        self.size, self.name = size, file.name

    def will_read(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._file.will_read((self._start + start, self._start + stop) for start, stop in ranges)

    def read(self, offset: int, count: int) -> bytearray:
        file, start = self.unwrap(offset)
        return file.read(start, count)  # a remote file caches `read`, and not `read_into`

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        self._file.read_into(self._start + offset, out, what)

    def pickles_by_reference(self) -> bool:
        return self._file.pickles_by_reference()

    def unwrap(self, offset: int) -> tuple[RandomAccessFile, int]:
        return self._file, self._start + offset


class MemoryFile(RandomAccessFile):
    """A file whose content is a `bytes` object."""

    def __init__(self, content: bytes) -> None:
        self.content, self.size = content, len(content)

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        out[:] = memoryview(self.content)[offset : offset + len(out)]

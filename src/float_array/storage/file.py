"""Bytes that can be read at any offset. Formats and stored tensors read nothing else."""

import errno
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import Any

from float_array.base.dtypes import NDArray


def _alone(name: str) -> "RandomAccessFile":
    raise FileNotFoundError(errno.ENOENT, "These bytes lie in no folder, so there is no", name)


class RandomAccessFile:
    """One version of some content, readable from any thread, whatever happens to its name.

    A kind defines `read_into`. The rest has defaults, to override where it has a better way.
    """

    size: int
    path = ""  # where a store has it
    name = "the data"  # for messages
    version: Hashable = None  # what its store's `version` gives, until it is replaced
    is_remote = False  # each read waits for a server, so it pays to ask early and for much at once
    open_sibling: Callable[[str], "RandomAccessFile"] = staticmethod(
        _alone
    )  # opens another name in its folder

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        """Fill `out`, which the caller has seen to fit. If `what` is gone, raise FormatError."""
        raise NotImplementedError

    def read_runs(
        self, offset: int, starts: Iterable[int], run: int, out: memoryview, what: str
    ) -> None:
        """Fill `out` with `run` bytes from each of `starts`, which rise and count from `offset`."""
        for at, start in zip(range(0, len(out), run), starts, strict=True):
            self.read_into(offset + start, out[at : at + run], what)

    def read(self, offset: int, count: int) -> bytearray:
        """Exactly `count` bytes."""
        buffer = bytearray(count)
        if count:
            self.read_into(offset, memoryview(buffer))
        return buffer

    def fetch(self, start: int, out: NDArray) -> None:
        """Fill `out` by one request, for a plan. Only a `far` kind needs it."""
        raise NotImplementedError

    def will_read(self, spans: Iterable[tuple[int, int]]) -> None:
        """A hint from a format: it is about to read these short stretches, one by one."""

    def head(self, count: int) -> bytes:
        """The first `count` bytes, or all if there are fewer."""
        return bytes(self.read(0, min(count, self.size)))

    def mapped(self, start: int, stop: int) -> NDArray | None:
        """All of it as sealed bytes, for use of this span, if it can be mapped and should be."""
        return None

    def allow_mapping(self) -> None:
        """Map it, unless its user has said whether to."""

    def use_checksums(self, checksums: Any) -> None:
        """Hand out no bytes that fail these `Checksums`. By default, all are tested now."""
        for start, stop in pairwise(checksums.edges):
            checksums.read(self, self.read_into, start, memoryview(bytearray(stop - start)))

    def pickles_by_reference(self) -> bool:
        """Whether its pickle lets another process read this version. If not, values are sent."""
        return False

    def unwrap(self, offset: int) -> tuple["RandomAccessFile", int]:
        """Where the byte at `offset` really lies."""
        return self, offset


class FileSlice(RandomAccessFile):
    """A stretch of other bytes, such as a stored member of a zip archive."""

    def __init__(self, whole: RandomAccessFile, start: int, size: int) -> None:
        self._whole, self._start = whole.unwrap(start)
        self.size, self.name = size, whole.name

    def will_read(self, spans: Iterable[tuple[int, int]]) -> None:
        self._whole.will_read((self._start + start, self._start + stop) for start, stop in spans)

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        self._whole.read_into(self._start + offset, out, what)

    def pickles_by_reference(self) -> bool:
        return self._whole.pickles_by_reference()

    def unwrap(self, offset: int) -> tuple[RandomAccessFile, int]:
        return self._whole, self._start + offset


class MemoryFile(RandomAccessFile):
    """Bytes in memory."""

    def __init__(self, content: bytes) -> None:
        self.content, self.size = content, len(content)

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        out[:] = memoryview(self.content)[offset : offset + len(out)]

"""A header of unknown length, read a few bytes at a time."""

import os

from float_array.formats.validation import over_limit, truncated
from float_array.storage.file import RandomAccessFile

_BUFFER_BYTES = 1 << 16


class Cursor:
    """An open file as a stream that allocates only what the file holds, and `limit` in all."""

    def __init__(self, file: RandomAccessFile, what: str, limit: int) -> None:
        self.file = file
        self._what, self._limit = what, limit
        self._position = self._count = 0
        self._buffer, self._start = b"", 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError("a position lies before the start of the file")  # as zipfile expects
        self._position = position
        return position

    def read(self, count: int = -1) -> bytes:
        """Up to `count` bytes."""
        at = self._position - self._start
        if not 0 <= at <= at + count <= len(self._buffer):
            there = max(0, self.file.size - self._position)
            count = there if count < 0 else min(count, there)
            if self._count + count > self._limit:
                raise over_limit(self.file, f"bytes in {self._what}", self._limit)
            size = min(there, max(count, _BUFFER_BYTES), self._limit - self._count)
            self._buffer = bytes(self.file.read(self._position, size))
            self._start, at = self._position, 0
        self._position += count
        self._count += count
        return self._buffer[at : at + count]

    def take(self, count: int) -> bytes:
        """Exactly `count` bytes."""
        if self._position + count > self.file.size:
            raise truncated(self.file, self._what, self._position + count)
        return self.read(count)

    def readline(self) -> bytes:
        """A line, or as much of it as a name could need."""
        ahead = self.read(min(1024, self.file.size - self._position))
        line = ahead[: ahead.find(b"\n") + 1] or ahead
        self._position -= len(ahead) - len(line)
        self._count -= len(ahead) - len(line)
        return line

"""`Cursor` reads a header of unknown length as a stream, up to a size limit."""

import os

from float_array.formats.validation import over_limit, truncated
from float_array.storage.file import RandomAccessFile

_BUFFER_BYTES = 1 << 16


class Cursor:
    """A buffered, seekable stream over a file, for parsing a header that cannot be trusted.

    A read never allocates more than the file holds. Reading more than `limit` bytes in total raises
    FormatError, whose message calls the header `what`.
    """

    def __init__(self, file: RandomAccessFile, what: str, limit: int) -> None:
        self.file = file
        self._what, self._limit = what, limit
        self._position = self._total_read = 0
        self._buffer, self._buffer_start = b"", 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError("the position is before the start of the file")  # zipfile expects this
        self._position = position
        return position

    def read(self, count: int = -1) -> bytes:
        """Read up to `count` bytes, or to the end of the file if `count` is negative."""
        at = self._position - self._buffer_start
        if not 0 <= at <= at + count <= len(self._buffer):
            remaining = max(0, self.file.size - self._position)
            count = remaining if count < 0 else min(count, remaining)
            if self._total_read + count > self._limit:
                raise over_limit(self.file, f"bytes in {self._what}", self._limit)
            size = min(remaining, max(count, _BUFFER_BYTES), self._limit - self._total_read)
            self._buffer = bytes(self.file.read(self._position, size))
            self._buffer_start, at = self._position, 0
        self._position += count
        self._total_read += count
        return self._buffer[at : at + count]

    def take(self, count: int) -> bytes:
        """Read exactly `count` bytes. Raise FormatError if the file ends before them."""
        if self._position + count > self.file.size:
            raise truncated(self.file, self._what, self._position + count)
        return self.read(count)

    def readline(self) -> bytes:
        """Read one line, but at most 1,024 bytes, which is enough for any name in a pickle."""
        ahead = self.read(min(1024, self.file.size - self._position))
        line = ahead[: ahead.find(b"\n") + 1] or ahead
        self._position -= len(ahead) - len(line)
        self._total_read -= len(ahead) - len(line)
        return line

"""The contract of a file that is about to be written. Formats produce it, and stores consume it."""

from collections.abc import Callable, Sequence
from typing import IO

from float_array._runtime.cancel_scope import check_cancelled
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.prefetch import Prefetcher, RangeRequest

# Is called, from any thread, with each further count of tensor bytes written. It may raise.
ProgressCallback = Callable[[int], object]
# Is called with the offset and length of each byte range of the file, once it is fully written.
WriteCallback = Callable[[int, int], object]

# The name and length of each consecutive part of a file. The name is "" except for a tensor.
Parts = Sequence[tuple[str, int]]

_COPY_BYTES = 1 << 20


class FileWriter:
    """The content of a new file, which has been checked and laid out but not yet written.

    A subclass sets `size` and defines `write`.
    """

    size: int  # in bytes. For some formats it is only a close estimate

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        """Write the whole file in order. The stream may have only `write` and `flush` methods."""
        raise NotImplementedError

    def fill(self, fd: int, advance: ProgressCallback, wrote: WriteCallback | None = None) -> None:
        """Write the content into an empty local file. A subclass may write in any order."""
        with open(fd, "wb", closefd=False) as stream:
            self.write(stream, advance)
        if wrote is not None:
            wrote(0, self.size)

    def parts(self) -> Parts:
        """Return the name and length of each part of the file, such as the header and each tensor.

        Each part gets separate checksums. This requires `size` to be exact.
        """
        return [("", self.size)]


class CopyWriter(FileWriter):
    """Writes a copy of an existing file."""

    def __init__(self, content: RandomAccessFile) -> None:
        self._content, self.size = content, content.size

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        content = self._content
        with Prefetcher([[RangeRequest(content, 0, self.size)]] if self.size > _COPY_BYTES else []):
            for at in range(0, self.size, _COPY_BYTES):
                check_cancelled()
                stream.write(content.read(at, min(_COPY_BYTES, self.size - at)))

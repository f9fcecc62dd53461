"""What goes into one new file."""

from collections.abc import Callable, Sequence
from typing import IO

from float_array._runtime.cancel_scope import check_cancelled
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.prefetch import Prefetcher, RangeRequest

# Hears of each count of the tensors' bytes that is written, from any thread. It may raise.
ProgressCallback = Callable[[int], object]
# Hears of the offset and length of each span of the file, once all of the span is written.
WriteCallback = Callable[[int, int], object]

# The name and length of each consecutive part of a file. Only a tensor has a name.
Parts = Sequence[tuple[str, int]]

_STEP_BYTES = 1 << 20


class FileWriter:
    """A file that is checked and laid out now, and written later. A kind defines `write`."""

    size: int  # in bytes, or nearly

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        """All of it, in order. The stream may have nothing but `write` and `flush`."""
        raise NotImplementedError

    def fill(self, fd: int, advance: ProgressCallback, wrote: WriteCallback | None = None) -> None:
        """The same into an empty local file, where it may be written in any order."""
        with open(fd, "wb", closefd=False) as stream:
            self.write(stream, advance)
        if wrote is not None:
            wrote(0, self.size)

    def parts(self) -> Parts:
        """For checksums, which only a content whose `size` is exact can have."""
        return [("", self.size)]


class CopyWriter(FileWriter):
    def __init__(self, content: RandomAccessFile) -> None:
        self._content, self.size = content, content.size

    def write(self, stream: IO[bytes], advance: ProgressCallback) -> None:
        content = self._content
        long = content.is_remote and self.size > _STEP_BYTES
        with Prefetcher([[RangeRequest(content, 0, self.size)]] if long else []):
            for at in range(0, self.size, _STEP_BYTES):
                check_cancelled()
                stream.write(content.read(at, min(_STEP_BYTES, self.size - at)))

"""What goes into one new file."""

from collections.abc import Callable, Sequence
from typing import IO

from float_array._runtime.cancel_scope import stop_if_asked
from float_array.storage.file import Bytes
from float_array.storage.remote.prefetch import Need, ReadAhead

# Hears of each count of the tensors' bytes that is written, from any thread. It may raise.
Advance = Callable[[int], object]
# Hears of the offset and length of each span of the file, once all of the span is written.
Wrote = Callable[[int, int], object]

# The name and length of each consecutive part of a file. Only a tensor has a name.
Parts = Sequence[tuple[str, int]]

_STEP_BYTES = 1 << 20


class Content:
    """A file that is checked and laid out now, and written later. A kind defines `write`."""

    size: int  # in bytes, or nearly

    def write(self, stream: IO[bytes], advance: Advance) -> None:
        """All of it, in order. The stream may have nothing but `write` and `flush`."""
        raise NotImplementedError

    def fill(self, fd: int, advance: Advance, wrote: Wrote | None = None) -> None:
        """The same into an empty local file, where it may be written in any order."""
        with open(fd, "wb", closefd=False) as stream:
            self.write(stream, advance)
        if wrote is not None:
            wrote(0, self.size)

    def parts(self) -> Parts:
        """For checksums, which only a content whose `size` is exact can have."""
        return [("", self.size)]


class Verbatim(Content):
    def __init__(self, content: Bytes) -> None:
        self._content, self.size = content, content.size

    def write(self, stream: IO[bytes], advance: Advance) -> None:
        content = self._content
        long = content.far and self.size > _STEP_BYTES
        with ReadAhead([[Need(content, 0, self.size)]] if long else []):
            for at in range(0, self.size, _STEP_BYTES):
                stop_if_asked()
                stream.write(content.read(at, min(_STEP_BYTES, self.size - at)))

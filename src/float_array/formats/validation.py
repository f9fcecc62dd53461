"""The limits, checks and error messages that the readers of all file formats share.

The limits keep a corrupt or malicious file from using unbounded time or memory.

`Cursor` reads a header of unknown length as a stream, up to a size limit.
"""

import os
from collections.abc import Sequence

from float_array._runtime.messages import printable, quoted, warn
from float_array.base.dtypes import Shape
from float_array.base.spec import MAX_RANK, as_shape
from float_array.errors import FormatError, ShapeError
from float_array.storage.file import RandomAccessFile
from float_array.weights.description import format_skipped
from float_array.weights.weight_map import WeightMap

MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors, applied to every format's header
MAX_TENSORS = 1_000_000  # in one file
_MAX_PADDING_BYTES = 1 << 16

# A pickle may hold whole NumPy arrays, so its bytes and its opcodes have separate limits.
MAX_PICKLE_BYTES = 1 << 30
MAX_PICKLE_STEPS = 5_000_000  # opcodes; a tensor takes about 30

# The metadata of a distributed checkpoint lists each rank's shard of each tensor.
MAX_DCP_METADATA_BYTES = 200_000_000
MAX_DCP_METADATA_STEPS = 60_000_000


def max_tensor_bytes(stored: int) -> int:
    """Return the most bytes of tensors that a file of `stored` bytes is allowed to describe.

    Deflate compresses by at most 1,032 to 1. The extra 256 MiB allow for broadcast tensors, which
    can be much larger than their file.
    """
    return 1100 * stored + (256 << 20)


def corrupt(file: RandomAccessFile, cause: str) -> FormatError:
    """Return the error for a file whose content is invalid."""
    return FormatError(
        f"{file.name} is damaged: {printable(cause[:1000])}. Download or save it again."
    )


def truncated(file: RandomAccessFile, what: str, end: int) -> FormatError:
    """Return the error for a file that is too short to hold `what`, such as "its header".

    `end` is the byte offset at which `what` should end, which is past the end of the file.
    """
    return FormatError(
        f"{file.name} is truncated: {what} ends at byte {end}, the file at {file.size}. "
        "Download it again."
    )


def over_limit(file: RandomAccessFile, what: str, limit: int) -> FormatError:
    """Return the error for a file that has more than `limit` of `what`, such as "tensors"."""
    return FormatError(
        f"{file.name} is over the limit of {limit:,} {what}. "
        "If it is not damaged, save it again in smaller parts."
    )


def trailing_data(file: RandomAccessFile, end: int) -> list[tuple[str, str]]:
    """Check for unexpected bytes after offset `end`, where the checkpoint in `file` ends.

    Returns a list with one (name, description) pair for the warning about skipped data, or an empty
    list if there are no such bytes. Up to 64 KiB of zeros count as padding, and are ignored.
    """
    count = file.size - end
    if count <= 0 or (count <= _MAX_PADDING_BYTES and not any(file.read(end, count))):
        return []
    return [("", f"{count:,} bytes after its end at byte {end:,}, which may be another checkpoint")]


def checked_shape(file: RandomAccessFile, name: str, sizes: object) -> Shape:
    """Return `sizes`, an untrusted value from a file, as a shape. Raise FormatError if invalid."""
    if not isinstance(sizes, list | tuple) or len(sizes) > MAX_RANK:
        raise corrupt(file, f"the shape of {quoted(name)} is not a list of up to {MAX_RANK} sizes")
    if not all(map(is_count, sizes)):
        raise corrupt(file, f"the shape of {quoted(name)} is not all whole numbers")
    try:
        return as_shape(sizes)
    except ShapeError:
        raise corrupt(file, f"{quoted(name)} has more elements than can be addressed") from None


def is_count(value: object) -> bool:
    """Return whether `value` is a non-negative int that fits in an int64. A bool is not."""
    return type(value) is int and 0 <= value < 1 << 63


def finish_read(
    weights: WeightMap,
    file: RandomAccessFile,
    skipped: Sequence[tuple[str, str]],
    other_bytes: int = 0,
) -> WeightMap:
    """Finish reading a file: check the size of `weights`, record what was skipped, and return them.

    Args:
        skipped: The name and kind of each item that could not be read. A warning lists them.
        other_bytes: The total size of the other files that hold the tensors' values.

    Raises:
        FormatError: If the tensors are implausibly large for the size of their files.
    """
    if weights.nbytes > (limit := max_tensor_bytes(file.size + other_bytes)):
        raise over_limit(file, f"bytes of tensors for a file of {file.size:,}", limit)
    if not skipped:
        return weights
    description = weights.description
    weights.description = description._replace(skipped=(*description.skipped, *skipped))
    warn(
        f"{file.name} holds items that cannot be read as arrays or plain values, so they were "
        f"skipped: {format_skipped(tuple(skipped))}."
    )
    return weights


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

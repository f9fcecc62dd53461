"""The limits, checks and error messages that the readers of all file formats share.

The limits keep a corrupt or malicious file from using unbounded time or memory.
"""

from collections.abc import Sequence

from float_array._runtime.messages import printable, quoted, warn
from float_array.base.dtypes import Shape
from float_array.base.spec import MAX_RANK, as_shape
from float_array.errors import FormatError, ShapeError
from float_array.storage.file import RandomAccessFile
from float_array.weights.description import described
from float_array.weights.weight_map import WeightMap

MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors, applied to every format's header
MAX_TENSORS = 1_000_000  # in one file
_MAX_PADDING_BYTES = 1 << 16

# A pickle may hold whole NumPy arrays, so its bytes and its opcodes have separate limits.
MAX_PICKLE_BYTES = 1 << 30
MAX_PICKLE_STEPS = 5_000_000  # opcodes; a tensor takes about 30

# The metadata of a distributed checkpoint lists each rank's shard of each tensor.
MAX_PIECE_LIST_BYTES = 200_000_000
MAX_PIECE_LIST_STEPS = 60_000_000


def most_unpacked(stored: int) -> int:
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
    """Return the error for a file that ends before `what` does, at byte `end`."""
    return FormatError(
        f"{file.name} is cut short: {what} ends at byte {end}, the file at {file.size}. "
        "Download it again."
    )


def over_limit(file: RandomAccessFile, what: str, limit: int) -> FormatError:
    """Return the error for a file that has more than `limit` of `what`, such as "tensors"."""
    return FormatError(
        f"{file.name} is over the limit of {limit:,} {what}. "
        "If it is not damaged, save it again in smaller parts."
    )


def trailing(file: RandomAccessFile, end: int) -> list[tuple[str, str]]:
    """Return an entry for the list of skipped items, if the file has data after byte `end`.

    Up to 64 KiB of zeros count as padding. If there is no other data, the list is empty.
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
    if weights.nbytes > (limit := most_unpacked(file.size + other_bytes)):
        raise over_limit(file, f"bytes of tensors for a file of {file.size:,}", limit)
    if not skipped:
        return weights
    weights.description = weights.description._replace(
        skipped=(*weights.description.skipped, *skipped)
    )
    warn(
        f"{file.name} holds items that cannot be read as arrays or plain values, so they were "
        f"skipped: {described(tuple(skipped))}."
    )
    return weights

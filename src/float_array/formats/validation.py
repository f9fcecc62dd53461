"""How much a file may ask of its reader.

What the readers say about a file.
"""

from collections.abc import Sequence

from float_array._runtime.messages import printable, quoted, warn
from float_array.base.dtypes import Shape
from float_array.base.spec import MAX_RANK, as_shape
from float_array.errors import FormatError, ShapeError
from float_array.storage.file import RandomAccessFile
from float_array.weights.description import described
from float_array.weights.weight_map import WeightMap

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit, and ours for every format's header
MAX_TENSORS = 1_000_000  # in one file

# A pickle may hold whole NumPy arrays, so its bytes say little of the work that it asks for.
MAX_PICKLE_BYTES = 1 << 30
MAX_PICKLE_STEPS = 5_000_000  # a tensor takes about 30

# The metadata of a distributed checkpoint lists each rank's piece of each tensor.
MAX_PIECE_LIST_BYTES = 200_000_000
MAX_PIECE_LIST_STEPS = 60_000_000


def most_unpacked(stored: int) -> int:
    """The bytes of values that a file of `stored` bytes may stand for.

    Deflate reaches 1,032 to 1. The rest is room for the expanded tensors of a small file.
    """
    return 1100 * stored + (256 << 20)


_MOST_PADDING = 1 << 16


def corrupt(file: RandomAccessFile, cause: str) -> FormatError:
    return FormatError(
        f"{file.name} is damaged: {printable(cause[:1000])}. Download or save it again."
    )


def truncated(file: RandomAccessFile, what: str, end: int) -> FormatError:
    return FormatError(
        f"{file.name} is cut short: {what} ends at byte {end}, the file at {file.size}. "
        "Download it again."
    )


def over_limit(file: RandomAccessFile, what: str, limit: int) -> FormatError:
    return FormatError(
        f"{file.name} is over the limit of {limit:,} {what}. "
        "If it is not damaged, save it again in smaller parts."
    )


def trailing(file: RandomAccessFile, end: int) -> list[tuple[str, str]]:
    """What is skipped if the content ends at `end`. A few zeros are only padding."""
    count = file.size - end
    if count <= 0 or (count <= _MOST_PADDING and not any(file.read(end, count))):
        return []
    return [("", f"{count:,} bytes after its end at byte {end:,}, which may be another checkpoint")]


def checked_shape(file: RandomAccessFile, name: str, sizes: object) -> Shape:
    """A shape that a file gives. It may be anything at all."""
    if not isinstance(sizes, list | tuple) or len(sizes) > MAX_RANK:
        raise corrupt(file, f"the shape of {quoted(name)} is not up to {MAX_RANK} sizes")
    if not all(map(is_count, sizes)):
        raise corrupt(file, f"the shape of {quoted(name)} is not all whole numbers")
    try:
        return as_shape(sizes)
    except ShapeError:
        raise corrupt(file, f"{quoted(name)} has more elements than can be addressed") from None


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def finish_read(
    weights: WeightMap, file: RandomAccessFile, skipped: Sequence[tuple[str, str]], beside: int = 0
) -> WeightMap:
    """A reader's last step: `weights`, which now knows the name and kind of what it lacks.

    Warns of that at the user's call, and refuses a file that stands for too much. `beside` counts
    the bytes of the other files that it needs.
    """
    if weights.nbytes > (limit := most_unpacked(file.size + beside)):
        raise over_limit(file, f"bytes of tensors for a file of {file.size:,}", limit)
    if not skipped:
        return weights
    weights.description = weights.description._replace(
        skipped=(*weights.description.skipped, *skipped)
    )
    warn(
        f"{file.name} holds things that cannot be read as arrays or plain values, so they were "
        f"skipped: {described(tuple(skipped))}."
    )
    return weights

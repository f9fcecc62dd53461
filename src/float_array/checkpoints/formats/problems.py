"""What the readers say about a file."""

import sys
import warnings
from collections.abc import Sequence
from types import FrameType

from float_array._runtime.text import printable, quoted
from float_array.arrays.spec import MAX_RANK, as_shape
from float_array.chunks.files import OpenFile
from float_array.errors import FormatError, ShapeError
from float_array.kernels.dtypes import Shape

_MOST_NAMED = 50


def corrupt(file: OpenFile, cause: str) -> FormatError:
    return FormatError(
        f"{file.name} is damaged: {printable(cause[:1000])}. Download or save it again."
    )


def cut_short(file: OpenFile, what: str, end: int) -> FormatError:
    return FormatError(
        f"{file.name} is cut short: {what} ends at byte {end}, the file at {file.size}. "
        "Download it again."
    )


def over_limit(file: OpenFile, what: str, limit: int) -> FormatError:
    return FormatError(
        f"{file.name} is over the limit of {limit:,} {what}. "
        "If it is not damaged, save it again in smaller parts."
    )


def checked_shape(file: OpenFile, name: str, sizes: object) -> Shape:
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


def warn_skipped(file: OpenFile, skipped: Sequence[tuple[str, str]]) -> None:
    """One warning, at the user's call, with the name and kind of each thing that is left out."""
    if not skipped:
        return
    named = [f"{quoted(name)} ({printable(kind[:200])})" for name, kind in skipped[:_MOST_NAMED]]
    if len(skipped) > _MOST_NAMED:
        named.append(f"and {len(skipped) - _MOST_NAMED:,} more")
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("float_array."):
        level, frame = level + 1, frame.f_back
    warnings.warn(
        f"{file.name} holds things that cannot be read as arrays or plain values, so they were "
        f"skipped: {', '.join(named)}.",
        stacklevel=level,
    )

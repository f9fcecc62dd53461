"""Users' text and sizes, as they appear in messages and tables.

Warnings that point at the user's own line.

Errors that say which tensor they are about.
"""

import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from float_array.errors import DTypeError, ShapeError


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a terminal shows them and obeys none."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(name: object) -> str:
    """A name in quotes, cut to a length that suits a message."""
    text = str(name)
    return f'"{printable(text[:200])}{"..." if len(text) > 200 else ""}"'


def format_list(names: Collection[object], most: int = 20) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(quoted(name) for name, _ in zip(names, range(most), strict=False))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def format_size(nbytes: int) -> str:
    """A number of bytes in the largest binary unit that keeps it above 1."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes} B"


def format_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Rows in aligned columns; the columns numbered in `right` align to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    # One very long name must not pad every other row to its length.
    widths = [min(100, max(map(len, column))) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def warn(text: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("float_array."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, stacklevel=level)


T = TypeVar("T")


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """For our own checks of an array: puts its name before the message."""
    try:
        yield
    except (DTypeError, ShapeError) as error:
        if not name or quoted(name) in str(error):
            raise
        raise type(error)(f"{quoted(name)}: {error}") from None


def add_tensor_note(error: BaseException, names: Collection[str]) -> None:
    """For an error of reading, which may be anybody's and arrives as itself: adds a note."""
    note = f"Raised for {format_list(names, 5)}."
    said = [str(error), *getattr(error, "__notes__", ())]
    # One error may reach a great many readers.
    if any(names) and len(said) < 10 and not any(format_list(names, 5) in text for text in said):
        error.add_note(note)


def call_with_tensor_note(name: str, read: Callable[..., T], *args: Any) -> T:
    """`read(*args)`, of the tensor `name`."""
    try:
        return read(*args)
    except Exception as error:
        add_tensor_note(error, [name])
        raise

"""Text for users: the logger, warnings, tables, and the tensor's name in an error."""

import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from float_array.errors import DTypeError, ShapeError

T = TypeVar("T")

log = logging.getLogger("float_array")


def printable(text: str) -> str:
    """Return `text` with control characters escaped, so that a terminal does not act on them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(name: object) -> str:
    """Return a name in double quotes for a message, escaped and cut to 200 characters."""
    text = str(name)
    return f'"{printable(text[:200])}{"..." if len(text) > 200 else ""}"'


def format_list(names: Collection[object], limit: int = 20) -> str:
    """Return up to `limit` quoted names separated by commas, and a count of the remaining ones."""
    shown = ", ".join(quoted(name) for name, _ in zip(names, range(limit), strict=False))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def format_size(nbytes: int) -> str:
    """Return a byte count in the largest binary unit that fits, such as "1.5 GiB"."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes} B"


def format_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Return rows as text in aligned columns. `right` lists the columns that are right-aligned."""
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
    """Issue a warning that points at the user's line: the nearest caller outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("float_array."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, stacklevel=level)


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Put the tensor name `name` in front of any DTypeError or ShapeError raised in the `with`."""
    try:
        yield
    except (DTypeError, ShapeError) as error:
        if not name or quoted(name) in str(error):
            raise
        raise type(error)(f"{quoted(name)}: {error}") from None


def add_tensor_note(error: BaseException, names: Collection[str]) -> None:
    """Add a note to an exception that names the tensors that were being read.

    A read can raise any exception, including one from the user's code. A note keeps its type and
    identity, which wrapping it would not.
    """
    listed, texts = format_list(names, 5), [str(error), *getattr(error, "__notes__", ())]
    # One error can reach very many readers, so limit the number of notes.
    if any(names) and len(texts) < 10 and not any(listed in text for text in texts):
        error.add_note(f"Raised for {listed}.")


def call_with_tensor_note(name: str, read: Callable[..., T], *args: Any) -> T:
    """Return `read(*args)`. If it raises, add a note to the error that names the tensor."""
    try:
        return read(*args)
    except Exception as error:
        add_tensor_note(error, [name])
        raise

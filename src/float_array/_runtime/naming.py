"""Errors that say which tensor they are about."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from float_array._runtime.text import listed, quoted
from float_array.errors import DTypeError, ShapeError

T = TypeVar("T")


@contextmanager
def naming(name: str) -> Iterator[None]:
    """For our own checks of an array: puts its name before the message."""
    try:
        yield
    except (DTypeError, ShapeError) as error:
        if not name or quoted(name) in str(error):
            raise
        raise type(error)(f"{quoted(name)}: {error}") from None


def note_names(error: BaseException, names: Collection[str]) -> None:
    """For an error of reading, which may be anybody's and arrives as itself: adds a note."""
    note = f"Raised for {listed(names, 5)}."
    said = [str(error), *getattr(error, "__notes__", ())]
    # One error may reach a great many readers.
    if any(names) and len(said) < 10 and not any(listed(names, 5) in text for text in said):
        error.add_note(note)


def noting(name: str, read: Callable[..., T], *args: Any) -> T:
    """`read(*args)`, of the tensor `name`."""
    try:
        return read(*args)
    except Exception as error:
        note_names(error, [name])
        raise

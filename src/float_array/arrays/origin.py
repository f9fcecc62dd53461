"""What a weight map knows of where it came from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from float_array._runtime.text import printable, quoted
from float_array.storage.bytes import Bytes

_MOST_NAMED = 50

# The dotted name of each thing, and what it is. The name is empty for a part of the file itself.
Omissions = tuple[tuple[str, str], ...]


class Origin(NamedTuple):
    """Goes with every map that is derived from another, but is not saved."""

    replaced: Callable[[], bool] | None = None  # whether the checkpoint has changed since
    skipped: Omissions = ()  # what the file holds, and the map lacks
    long_metadata: Omissions = ()  # entries that were too long to keep, such as a vocabulary
    unselected: frozenset[str] = frozenset()  # plain values that select() did not ask for
    unverified: Callable[[], Bytes] | None = None  # opens a file whose checksums were left untested
    config: Any = None  # of the model folder


def described(omissions: Omissions) -> str:
    """The first few, for a message."""
    named = [
        f"{quoted(name)} ({printable(kind[:200])})" if name else printable(kind[:200])
        for name, kind in omissions[:_MOST_NAMED]
    ]
    if len(omissions) > _MOST_NAMED:
        named.append(f"and {len(omissions) - _MOST_NAMED:,} more")
    return ", ".join(named)

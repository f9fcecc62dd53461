"""What a weight map knows of where it came from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from float_array._runtime.text import printable, quoted
from float_array.errors import FormatError
from float_array.storage.bytes import Bytes

_MOST_NAMED = 50

TEXT_PARTS = ("text_config", "llm_config")  # where a config of several parts has its vocabulary

# The dotted name of each thing, and what it is. The name is empty for a part of the file itself.
Omissions = tuple[tuple[str, str], ...]
Corrections = tuple[tuple[str, Any], ...]


class Damage(NamedTuple):
    """A span of a file that fails its checksum."""

    file: Bytes
    start: int
    stop: int
    error: FormatError


class Origin(NamedTuple):
    """Goes with every map that is derived from another, but is not saved."""

    replaced: Callable[[], bool] | None = None  # whether the checkpoint has changed since
    skipped: Omissions = ()  # what the file holds, and the map lacks
    long_metadata: Omissions = ()  # entries that were too long to keep, such as a vocabulary
    unselected: frozenset[str] = frozenset()  # plain values that select() did not ask for
    unverified: tuple[Callable[[], Damage | None], ...] = ()  # each tests a checksum of a file
    rank_state: str | None = None  # the file beside it that has what differed by rank
    config: Any = None  # of the model folder, or the FormatError that kept it from being read
    corrections: Corrections = ()  # entries that any config of it must now have
    adapter_config: Any = None  # if it is a PEFT adapter
    adapted: frozenset[str] = frozenset()  # the tensors that an adapter has changed

    def read_config(self) -> Any:
        """The config. One that is there but cannot be read is not taken for an absent one."""
        if isinstance(self.config, FormatError):
            raise FormatError(*self.config.args)
        return self.config


def with_corrections(config: Any, corrections: Corrections) -> Any:
    """A config with those entries, at its top and for its language model. None removes one."""
    if not isinstance(config, dict):
        return config
    result = {key: dict(x) if isinstance(x, dict) else x for key, x in config.items()}
    parts = {key: part for key, part in result.items() if isinstance(part, dict)}
    for key, value in corrections:
        for name, part in [*parts.items(), (None, result)]:
            if value is None and part.get(key):
                del part[key]
            elif value is not None and name in (None, *TEXT_PARTS):
                part[key] = value
    return result


def described(omissions: Omissions) -> str:
    """The first few, for a message."""
    named = [
        f"{quoted(name)} ({printable(kind[:200])})" if name else printable(kind[:200])
        for name, kind in omissions[:_MOST_NAMED]
    ]
    if len(omissions) > _MOST_NAMED:
        named.append(f"and {len(omissions) - _MOST_NAMED:,} more")
    return ", ".join(named)

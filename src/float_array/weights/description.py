"""What a weight map knows of its model, and of the files that it came from."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from float_array._runtime.messages import printable, quoted
from float_array.base.dtypes import Shape
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile

_MOST_NAMED = 50

# The dotted name of each thing, and what it is. The name is empty for a part of the file itself.
SkippedEntries = tuple[tuple[str, str], ...]


class Description(NamedTuple):
    """A model, apart from its tensors. It stays with every derived map, and is pickled with it.

    Maps share its values, so nothing changes them in place.
    """

    config: Any = None  # config.json, or the FormatError that kept it from being read
    loaded_config: Any = None  # the same before any change, so that a save can tell what changed
    adapter_config: Any = None  # if it is a PEFT adapter
    skipped: SkippedEntries = ()  # what the file holds, and the map lacks
    long_metadata: SkippedEntries = ()  # entries that were too long to keep, such as a vocabulary
    unselected: frozenset[str] = frozenset()  # plain values that select() did not ask for
    former_names: Mapping[str, str] = MappingProxyType(
        {}
    )  # of renamed tensors, as they were loaded
    adapted: frozenset[str] = frozenset()  # the tensors that an adapter has changed
    trained_files: Mapping[str, bytes] = MappingProxyType({})  # an adapter's tokenizer and the like

    def read_config(self) -> Any:
        """The config. One that is there but cannot be read is not taken for an absent one."""
        if isinstance(self.config, FormatError):
            raise FormatError(*self.config.args)
        return self.config

    def joined(self, other: "Description") -> "Description":
        """Of a map that has the tensors of both. The config is this one's, if it has one."""
        return (other if self.config is None else self)._replace(
            adapter_config=self.adapter_config or other.adapter_config,
            skipped=tuple(dict.fromkeys(self.skipped + other.skipped)),
            long_metadata=tuple(dict.fromkeys(self.long_metadata + other.long_metadata)),
            unselected=self.unselected | other.unselected,
            former_names={**self.former_names, **other.former_names},
            adapted=self.adapted | other.adapted,
            trained_files=self.trained_files or other.trained_files,
        )

    def to_state(self) -> dict[str, Any]:
        """For a pickle, which names no class of ours."""
        fields = self._asdict().items()
        return {key: x for key, x in fields if x != self._field_defaults[key]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Description":
        """Version 2 of pickles also has "corrections", which a save now finds from the tensors."""
        return cls(**{key: x for key, x in state.items() if key != "corrections"})


class Damage(NamedTuple):
    """A span of a file that fails its checksum."""

    file: RandomAccessFile
    start: int
    stop: int
    error: FormatError


class Provenance(NamedTuple):
    """The files behind a loaded map. It stays with derived maps, but only in this process."""

    label: str | None = None  # the path that was loaded, for messages
    folder: str | None = None  # that its checkpoint is in, as its store spells it
    replaced: Callable[[], bool] | None = None  # whether the checkpoint has changed since
    unverified: tuple[Callable[[], Damage | None], ...] = ()  # each tests a checksum of a file
    rank_state: str | None = None  # the file beside it that has what differed by rank
    shapes: Mapping[str, Shape] = MappingProxyType({})  # of the tensors that its config came with


def described(entries: SkippedEntries) -> str:
    """The first few, for a message."""
    named = [
        f"{quoted(name)} ({printable(kind[:200])})" if name else printable(kind[:200])
        for name, kind in entries[:_MOST_NAMED]
    ]
    if len(entries) > _MOST_NAMED:
        named.append(f"and {len(entries) - _MOST_NAMED:,} more")
    return ", ".join(named)

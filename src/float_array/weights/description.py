"""What a weight map knows about its model, and about the files that it was loaded from."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from float_array._runtime.messages import printable, quoted
from float_array.base.dtypes import Shape
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile

_MAX_LISTED = 50

# The entries of a file that were not loaded, as (dotted name, what kind of entry it is). The name
# is empty if the entry is part of the file's own structure.
SkippedEntries = tuple[tuple[str, str], ...]


class Description(NamedTuple):
    """An immutable record of what is known about a model apart from its tensors.

    Get it from `WeightMap.description`. Derived maps inherit it, and it is pickled with the map.
    Several maps share its values, so do not modify them in place.

    Attributes:
        config: The contents of config.json, or None. If the file could not be read, this is the
            FormatError that says why.
        loaded_config: The config as it was loaded, so that `save` can tell what has changed.
        adapter_config: The contents of adapter_config.json, if the model is a PEFT adapter.
        skipped: The `(name, kind)` of each entry that is in the file but was not loaded.
        long_metadata: The `(name, kind)` of each metadata entry that was too long to load, such as
            a vocabulary.
        unselected: The names of the tree's non-array values that `select` excluded.
        former_names: For a renamed map, the name that each tensor was loaded under, by current
            name.
        adapted: The names of the tensors that an adapter has changed.
        trained_files: Side files that came with an applied adapter, such as its tokenizer, by name.
        quantization_file: The name and the contents of the side file that has the quantization
            settings, if config.json has none. If that file could not be read, the contents are the
            FormatError that says why.
    """

    config: Any = None
    loaded_config: Any = None
    adapter_config: Any = None
    skipped: SkippedEntries = ()
    long_metadata: SkippedEntries = ()
    unselected: frozenset[str] = frozenset()
    former_names: Mapping[str, str] = MappingProxyType({})
    adapted: frozenset[str] = frozenset()
    trained_files: Mapping[str, bytes] = MappingProxyType({})
    quantization_file: tuple[str, Any] | None = None

    def read_config(self) -> Any:
        """Return the config, or None if the model has none. Reads no file.

        Raises:
            FormatError: The model has a config.json that could not be read.
        """
        if isinstance(self.config, FormatError):
            raise FormatError(*self.config.args)
        return self.config

    def joined(self, other: "Description") -> "Description":
        """Return the description for the union of two weight maps, as made by `a | b`.

        Args:
            other: The second map's description. Its configs and side files are used only where this
                description has none.
        """
        return (other if self.config is None else self)._replace(
            adapter_config=self.adapter_config or other.adapter_config,
            skipped=tuple(dict.fromkeys(self.skipped + other.skipped)),
            long_metadata=tuple(dict.fromkeys(self.long_metadata + other.long_metadata)),
            unselected=self.unselected | other.unselected,
            former_names={**self.former_names, **other.former_names},
            adapted=self.adapted | other.adapted,
            trained_files=self.trained_files or other.trained_files,
            quantization_file=self.quantization_file or other.quantization_file,
        )

    def to_state(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as a dict for a pickle.

        A plain dict keeps the name of this class out of stored pickles.
        """
        fields = self._asdict().items()
        return {key: x for key, x in fields if x != self._field_defaults[key]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Description":
        """Return the description that a pickled dict represents.

        Args:
            state: A result of `to_state`. Older pickles also have the key "corrections", which is
                ignored, because `save` derives those corrections from the tensors.
        """
        return cls(**{key: x for key, x in state.items() if key != "corrections"})


class Damage(NamedTuple):
    """A byte range of a file that does not match its checksum."""

    file: RandomAccessFile
    start: int
    stop: int
    error: FormatError


class Provenance(NamedTuple):
    """Where a weight map was loaded from. Derived maps inherit this record, but pickles omit it."""

    label: str | None = None  # the path that was loaded, for messages
    folder: str | None = None  # the checkpoint's folder, in the store's own spelling
    replaced: Callable[[], bool] | None = None  # checks whether the checkpoint has changed since
    unverified: tuple[Callable[[], Damage | None], ...] = ()  # checksum checks not yet run
    rank_state: str | None = None  # the sibling file with the state that differed between ranks
    shapes: Mapping[str, Shape] = MappingProxyType({})  # as loaded, to compare with the config


def format_skipped(entries: SkippedEntries) -> str:
    """Format the first few skipped entries as a list for a message."""
    texts = [
        f"{quoted(name)} ({printable(kind[:200])})" if name else printable(kind[:200])
        for name, kind in entries[:_MAX_LISTED]
    ]
    if len(entries) > _MAX_LISTED:
        texts.append(f"and {len(entries) - _MAX_LISTED:,} more")
    return ", ".join(texts)

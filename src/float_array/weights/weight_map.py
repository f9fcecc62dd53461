"""A dict of name to array."""

import re
from collections.abc import (
    Callable,
    Generator,
    ItemsView,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    ValuesView,
)
from contextlib import ExitStack
from copy import deepcopy
from queue import SimpleQueue
from typing import Any, Self

from float_array._runtime.cell import Cell, join
from float_array._runtime.imports import stable_path
from float_array._runtime.messages import call_with_tensor_note, quoted
from float_array.arrays.base import BaseFloatArray, asarray
from float_array.base.dtypes import NDArray
from float_array.errors import DTypeError, ShapeError
from float_array.sources.foreign.protocol import is_array
from float_array.sources.scan import prefetch_whole
from float_array.storage.local_file import checking_each_file_once
from float_array.weights import display
from float_array.weights.description import Description, Provenance
from float_array.weights.name_patterns import matcher
from float_array.weights.rename import renamed_entries
from float_array.weights.scales import holds_codes, scales_by_codes, scales_following
from float_array.weights.ties import all_of, check_alike, map_distinct
from float_array.weights.tree import Keys, dotted
from float_array.weights.treedef import (
    TREE_KEY,
    build_tree,
    split_tree,
    values_in,
    versions_entry,
    versions_in,
)


@stable_path
class WeightMap(MutableMapping[str, BaseFloatArray]):
    """A dict of name to array, in insertion order. Values go through `asarray`.

    Building one never waits and reads no data. Maps compare and hash by identity. A map that is
    derived from another has its `metadata`, its `config` and the rest of its `description`.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        mapping: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self._arrays: dict[str, BaseFloatArray] = {}
        self._description, self._provenance = Description(), Provenance()
        self._config: dict[str, Any] | None = None  # the copy that `config` has handed out
        self.metadata: dict[str, str] = dict(metadata or {})
        if isinstance(mapping, WeightMap):
            self._description, self._provenance = mapping.description, mapping._provenance
            self.metadata.update(mapping.metadata if metadata is None else {})
        else:
            self.metadata.update(versions_entry({(): mapping}))
        self.update(mapping)

    def __getitem__(self, name: str) -> BaseFloatArray:
        return self._arrays[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise DTypeError(
                f"A name is a string, not {name!r}. For a tree, use WeightMap.from_nested()."
            )
        if isinstance(value, BaseFloatArray):
            self._arrays[name] = value
            return
        if isinstance(value, Mapping):
            raise DTypeError(
                f"{quoted(name)} is a mapping. For a tree, use WeightMap.from_nested()."
            )
        try:
            self._arrays[name] = asarray(value)
        except (DTypeError, ShapeError) as error:
            raise type(error)(f"{quoted(name)}: {error}") from None

    def __delitem__(self, name: str) -> None:
        del self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def clear(self) -> None:
        self._arrays.clear()

    def items(self) -> ItemsView[str, BaseFloatArray]:
        return self._arrays.items()

    def values(self) -> ValuesView[BaseFloatArray]:
        return self._arrays.values()

    def copy(self) -> "WeightMap":
        """A new map of the same arrays."""
        return WeightMap(self)

    def __or__(self, other: Mapping[str, Any]) -> "WeightMap":
        return self.copy().__ior__(other) if isinstance(other, Mapping) else NotImplemented

    def __ror__(self, other: Mapping[str, Any]) -> "WeightMap":
        return WeightMap(other).__ior__(self) if isinstance(other, Mapping) else NotImplemented

    def __ior__(self, other: Mapping[str, Any]) -> Self:
        """The arrays and metadata of `other` win. A config or a tree of this map's stays."""
        added = WeightMap(other)
        for codes, scales in scales_by_codes(self).items():  # they go when plain weights come
            if codes in added and holds_codes(self[codes]) and not holds_codes(added[codes]):
                for name in scales:
                    self._arrays.pop(name, None)
        self._arrays.update(added._arrays)
        tree = {TREE_KEY: self.metadata[TREE_KEY]} if TREE_KEY in self.metadata else {}
        self.metadata.update(added.metadata | tree)
        self.description = self.description.joined(added.description)
        unverified = tuple(
            dict.fromkeys(self._provenance.unverified + added._provenance.unverified)
        )
        own = self._provenance if self._provenance.label else added._provenance
        self._provenance = own._replace(unverified=unverified)
        return self

    @property
    def config(self) -> dict[str, Any] | None:
        """The model's config.json, or None. Change it or set it, and `save` writes it.

        Raises FormatError if the file is there, but could not be read.
        """
        if self._config is None:
            self._config = deepcopy(self._description.read_config())
        return self._config

    @config.setter
    def config(self, config: Mapping[str, Any] | None) -> None:
        if not isinstance(config, Mapping | None):
            raise DTypeError(
                f"A config is a dict or None, not {type(config).__name__}. "
                "For one of transformers, use its to_dict()."
            )
        self._config = None if config is None else deepcopy(dict(config))
        self._description = self._description._replace(config=None)

    @property
    def description(self) -> Description:
        """What it knows of its model now: `config`, `adapter_config` and what `load` `skipped`."""
        if self._config is not None and self._config != self._description.config:
            self._description = self._description._replace(config=deepcopy(self._config))
        return self._description

    @description.setter
    def description(self, description: Description) -> None:
        if description.config is not self._description.config:
            self._config = None
        self._description = description

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.values())

    def done(self) -> bool:
        """Whether every array has ended, with a value or with an error. Never waits."""
        return all(array.done() for array in self.values())

    def wait(self, timeout: float | None = None) -> Self:
        """Wait for every array, `timeout` seconds in all. Raises the first error to arrive."""
        with all_of(self) as cell:
            cell.result(timeout)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        with all_of(self) as cell:
            yield from cell.__await__()
        return self

    def data(self) -> dict[str, NDArray]:
        """Every array's `data()`, by name. Waits."""
        sources = (array._fa_source for array in self.wait().values())
        with prefetch_whole(sources), checking_each_file_once():
            return {name: call_with_tensor_note(name, array.data) for name, array in self.items()}

    def as_completed(self) -> Iterator[tuple[str, BaseFloatArray]]:
        """Each name and array as it ends. One that failed raises when it is read."""
        waiting: dict[Cell[Any] | None, list[tuple[str, BaseFloatArray]]] = {}
        for name, array in self.items():
            waiting.setdefault(array._fa_source.pending, []).append((name, array))
        ready = waiting.pop(None, [])
        ended: SimpleQueue[Cell[Any]] = SimpleQueue()
        news: list[Cell[None]] = [Cell()]

        def note(cell: Cell[Any]) -> None:
            ended.put(cell)
            news[0].resolve(None)

        for cell in waiting:
            assert cell is not None
            cell.subscribe(note)
        yield from ready
        while waiting:
            news[0] = signal = Cell[None]()
            if ended.empty():
                # Naming one input lets the wait refuse to block the loop that would end it.
                signal.inputs = tuple(filter(None, [next(iter(waiting))]))
                signal.block()
            while not ended.empty():
                yield from waiting.pop(ended.get())

    def snapshot(self) -> "WeightMap":
        """A frozen map of the values of now. Copies only what is not frozen; ties stay tied."""
        return self._derive(map_distinct(lambda _, array: array.snapshot(), self).items())

    def materialize(self) -> "WeightMap":
        """A pending map in memory that we own, read in order on all cores. Never waits."""
        plan = prefetch_whole(array._fa_source for array in self.values())
        with ExitStack() as stack:
            stack.enter_context(plan)
            copies = map_distinct(lambda _, array: array.materialize(), self)
            if plan and (cell := join(x._fa_source.pending for x in copies.values())):
                end = stack.pop_all().close
                cell.subscribe(lambda _: end())
        return self._derive(copies.items())

    def select(self, *globs: str) -> "WeightMap":
        """A new map of the names that match any of the globs, or are one of them.

        A glob may have ranges of numbers, such as {0..3,7}. Quantized weights bring their scales.
        """
        wanted = matcher(globs, self)
        names = set(filter(wanted, self))
        for codes, scales in scales_by_codes(self).items():
            names.update(scales if codes in names else ())

        def may_hold_some(name: str) -> bool:
            inside = f"{name}." if name else ""
            starts = (re.split(r"[*?[{]", glob) for glob in globs)
            return any(
                start.startswith(inside) or (rest and inside.startswith(start))
                for start, *rest in starts
            )

        chosen = self._derive((name, array) for name, array in self.items() if name in names)
        known = self.description
        chosen.description = known._replace(
            skipped=tuple(s for s in known.skipped if wanted(s[0]) or may_hold_some(s[0])),
            unselected=known.unselected | {n for n in plain_values(self) if not wanted(n)},
        )
        return chosen

    def rename(self, fn_or_mapping: Callable[[str], str] | Mapping[str, str]) -> "WeightMap":
        """A new map under other names. Raises ShapeError if two would be the same.

        The structure and the plain values of a tree move with its arrays, and scales with their
        quantized weights.
        """
        if isinstance(fn_or_mapping, Mapping):
            names = [fn_or_mapping.get(name, name) for name in self]
        else:
            names = [fn_or_mapping(name) for name in self]
        if moved := scales_following(self, dict(zip(self, names, strict=True))):
            names = [moved.get(old, new) for old, new in zip(self, names, strict=True)]
        old_names: dict[str, str] = {}
        for old, new in zip(self, names, strict=True):
            if old_names.setdefault(new, old) != old:
                raise ShapeError(
                    f"{quoted(old_names[new])} and {quoted(old)} would both be renamed to "
                    f"{quoted(new)}. Give them different names, or drop one with select()."
                )
        renamed = self._derive(zip(names, self.values(), strict=True))
        if names != list(self):
            new_names = dict(zip(self, names, strict=True))
            entries, unselected = renamed_entries(self.metadata, new_names, plain_values(self))
            renamed.metadata.update(entries)
            known = self.description
            former = {new: known.former_names.get(old, old) for old, new in new_names.items()}
            renamed.description = known._replace(
                unselected=unselected, former_names={} if known.config is None else former
            )
        return renamed

    def map(self, fn: Callable[[str, BaseFloatArray], Any]) -> "WeightMap":
        """A new map of `fn(name, array)`."""
        return self._derive((name, fn(name, array)) for name, array in self.items())

    def update_checked(self, other: Mapping[str, Any], strict: bool = True) -> None:
        """Replace arrays by those of `other`, all or none. Never waits.

        Shapes and dtypes must agree. So must the names, unless `strict` is False: then only the
        names that both have are replaced. One ShapeError or DTypeError lists every mismatch.
        """
        new = WeightMap(other)
        check_alike(self, new, "The new weights do not fit, so nothing was changed", names=strict)
        self._arrays.update({name: array for name, array in new.items() if name in self._arrays})

    @classmethod
    def from_nested(cls, tree: Any) -> Self:
        """The arrays in nested dicts, lists and tuples, under dotted names.

        The structure, its keys, and its plain values and settings are kept in the metadata.
        """
        if isinstance(tree, WeightMap):
            return cls(tree)
        skipped: list[tuple[str, str]] = []

        def opened(node: Any, keys: Keys) -> Any:
            if not isinstance(node, WeightMap):
                return node
            skipped.extend((dotted((*keys, name)), kind) for name, kind in node.description.skipped)
            return node.to_nested() if plain_values(node) else node

        weights = cls(*split_tree(tree, opened))
        weights.description = Description(skipped=tuple(skipped))
        return weights

    def to_nested(self) -> Any:
        """The tree that `from_nested` was given; for any other map, dicts nested by the dots."""
        return build_tree(self._arrays, self.metadata)

    def is_stale(self) -> bool:
        """Whether the checkpoint that this came from has since been replaced or removed."""
        return self._provenance.replaced is not None and self._provenance.replaced()

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightMap, (self._arrays, self.metadata), self.description.to_state() or None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.description = Description.from_state(state)

    @property
    def _metadata(self) -> dict[str, Any] | None:
        """The versions of its modules, under the name that torch's state dicts have for them."""
        return versions_in(self.metadata)

    def _derive(self, items: Iterable[tuple[str, Any]]) -> "WeightMap":
        """A map of `items` that has this one's metadata, description and provenance."""
        derived = WeightMap(items, self.metadata)
        derived._description, derived._provenance = self.description, self._provenance
        return derived


def as_weights(weights: Any) -> WeightMap:
    """A map of arrays as it is, and any other tree through `from_nested`."""
    if not isinstance(weights, Mapping | list | tuple):
        raise DTypeError(
            f"Expected a map of name to array, or a nested tree, not {type(weights).__name__}. "
            'For one array, write {"name": array}; for a torch module, pass its state_dict().'
        )
    flat = isinstance(weights, Mapping) and all(
        isinstance(name, str) and is_array(value) for name, value in weights.items()
    )
    return WeightMap(weights) if flat else WeightMap.from_nested(weights)


def plain_values(weights: WeightMap) -> dict[str, Any]:
    """What a tree holds beside its arrays, by dotted name, less what `select` left out."""
    values = values_in(weights.metadata)
    return {name: x for name, x in values.items() if name not in weights.description.unselected}

"""`WeightMap` is the mapping of names to arrays that holds a model's weights."""

import html
import re
import time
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
from typing import TYPE_CHECKING, Any, Self

from float_array._runtime.cell import Cell, join
from float_array._runtime.imports import stable_path
from float_array._runtime.messages import (
    call_with_tensor_note,
    format_size,
    format_table,
    printable,
    quoted,
)
from float_array.arrays.base import BaseFloatArray, asarray, state_of
from float_array.arrays.deferred import DeferredFloatArray
from float_array.base.dtypes import NDArray
from float_array.errors import DTypeError, ShapeError
from float_array.sources.foreign.protocol import is_array
from float_array.sources.scan import prefetch_whole
from float_array.storage.local_file import checking_each_file_once
from float_array.weights.description import Description, Provenance
from float_array.weights.name_patterns import compile_globs
from float_array.weights.scales import holds_codes, renamed_scales, scales_by_codes
from float_array.weights.ties import check_same_specs, map_distinct, waiting_for_all
from float_array.weights.tree import Keys, dotted
from float_array.weights.treedef import (
    TREE_KEY,
    build_tree,
    read_versions,
    renamed_metadata,
    split_tree,
    values_in,
    versions_entry,
)

_HEADINGS = ("name", "shape", "dtype", "size", "state")
_MAX_ROWS = 40
_USE_FROM_NESTED = "For a tree, use WeightMap.from_nested()."


@stable_path
class WeightMap(MutableMapping[str, BaseFloatArray]):
    """A model's weights: a dict of names to arrays, in insertion order, with metadata.

    The arrays may be pending or lazy. Building a map never blocks and reads no data. Each value
    goes through `asarray`, so ndarrays and tensors are borrowed zero-copy. Maps compare and hash by
    identity. A map derived from another, for example by `select`, inherits its `metadata`, its
    `config` and the rest of its `description`.

    Args:
        mapping: A mapping, or pairs, of string names and arrays. For nested dicts and lists, use
            `WeightMap.from_nested`.
        metadata: String keys and values to save with the weights. If it is None and `mapping` is a
            WeightMap, that map's metadata is copied.

    Attributes:
        metadata: A dict of strings, which `save` writes to the checkpoint.

    Raises:
        DTypeError: A name is not a string, or a value cannot be converted to an array.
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
        self._config: dict[str, Any] | None = None  # the mutable copy that `config` returns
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
            raise DTypeError(f"A name is a string, not {name!r}. {_USE_FROM_NESTED}")
        if isinstance(value, BaseFloatArray):
            self._arrays[name] = value
            return
        if isinstance(value, Mapping):
            raise DTypeError(f"{quoted(name)} is a mapping. {_USE_FROM_NESTED}")
        try:
            self._arrays[name] = asarray(value)
        except (DTypeError, ShapeError) as error:
            raise type(error)(f"{quoted(name)}: {error}") from None

    if TYPE_CHECKING:  # like __setitem__, the inherited methods take an array of any library

        def update(self, other: Any = (), /, **arrays: Any) -> None: ...

        def setdefault(self, name: str, default: Any = None, /) -> BaseFloatArray: ...

    def __delitem__(self, name: str) -> None:
        del self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def clear(self) -> None:
        """Remove all arrays from the map. Its metadata and config stay."""
        self._arrays.clear()

    def items(self) -> ItemsView[str, BaseFloatArray]:
        """Return a view of the (name, array) pairs, in insertion order. Reads no data."""
        return self._arrays.items()

    def values(self) -> ValuesView[BaseFloatArray]:
        """Return a view of the arrays, in insertion order. Reads no data."""
        return self._arrays.values()

    def copy(self) -> "WeightMap":
        """Return a new map that holds the same arrays. No values are copied."""
        return WeightMap(self)

    def __or__(self, other: Mapping[str, Any]) -> "WeightMap":
        return self.copy().__ior__(other) if isinstance(other, Mapping) else NotImplemented

    def __ror__(self, other: Mapping[str, Any]) -> "WeightMap":
        return WeightMap(other).__ior__(self) if isinstance(other, Mapping) else NotImplemented

    def __ior__(self, other: Mapping[str, Any]) -> Self:
        """Add the arrays and metadata of `other`, replacing entries that have the same name.

        If this map has a config or a stored tree structure, it keeps them. No values are copied.
        """
        added = WeightMap(other)
        # A quantized tensor that is replaced by ordinary weights loses its scales.
        for codes, scales in scales_by_codes(self).items():
            if codes in added and holds_codes(self[codes]) and not holds_codes(added[codes]):
                for name in scales:
                    self._arrays.pop(name, None)
        self._arrays.update(added._arrays)
        tree = {TREE_KEY: self.metadata[TREE_KEY]} if TREE_KEY in self.metadata else {}
        self.metadata.update(added.metadata | tree)
        self.description = self.description.joined(added.description)
        checks = dict.fromkeys(self._provenance.unverified + added._provenance.unverified)
        provenance = self._provenance if self._provenance.label else added._provenance
        self._provenance = provenance._replace(unverified=tuple(checks))
        return self

    @property
    def config(self) -> dict[str, Any] | None:
        """The model's config.json as a dict, or None. `save` writes any changes that you make.

        You can modify the dict in place, or assign another dict or None.

        Raises:
            FormatError: The model folder has a config.json that could not be read.
            DTypeError: The assigned value is not a mapping or None.
        """
        if self._config is None:
            self._config = deepcopy(self._description.read_config())
        return self._config

    @config.setter
    def config(self, config: Mapping[str, Any] | None) -> None:
        if not isinstance(config, Mapping | None):
            raise DTypeError(
                f"A config is a dict or None, not {type(config).__name__}. "
                "For a transformers config, pass its to_dict()."
            )
        self._config = None if config is None else deepcopy(dict(config))
        self._description = self._description._replace(config=None)

    @property
    def description(self) -> Description:
        """What is known about the model apart from its tensors, as an immutable `Description`.

        It includes the current `config`, the `adapter_config`, and the entries that `load` skipped.
        """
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
        """The total size of all arrays in bytes. Tied weights count once for each name."""
        return sum(array.nbytes for array in self.values())

    def done(self) -> bool:
        """Return whether every array is ready or has failed. Never blocks."""
        return all(array.done() for array in self.values())

    def wait(self, timeout: float | None = None) -> Self:
        """Block until every array is ready, or until one fails, and then raise its error.

        Nothing is read or copied, so lazy arrays stay lazy. In a coroutine, use `await weights`.

        Args:
            timeout: The most seconds to wait in total, or None for no limit.

        Returns:
            This map.

        Raises:
            TimeoutError: Some arrays were still pending after `timeout` seconds.
        """
        with waiting_for_all(self) as cell:
            cell.result(timeout)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        with waiting_for_all(self) as cell:
            yield from cell.__await__()
        return self

    def cancel(self) -> bool:
        """Cancel the producer of each pending array, if it has not started. Never blocks.

        This affects every reader of those arrays: reading them raises CancelledError.

        Returns:
            Whether some array is now cancelled, and none is still pending.
        """
        cancelled = [x.cancel() for x in self.values() if isinstance(x, DeferredFloatArray)]
        return any(cancelled) and self.done()

    def data(self, *, timeout: float | None = None) -> dict[str, NDArray]:
        """Return a dict of each array's values as a read-only ndarray. Blocks until all are read.

        Arrays in memory are not copied. Lazy arrays are read or computed. If an array has failed,
        its error is raised, with a note that names the array.

        Args:
            timeout: The most seconds to spend waiting, reading and computing in total, or None for
                no limit.

        Raises:
            TimeoutError: Some values were not available within `timeout` seconds.
        """
        start = time.monotonic()

        def read(array: BaseFloatArray) -> NDArray:
            if timeout is None:
                return array.data()
            return array.data(timeout=max(start + timeout - time.monotonic(), 0))

        sources = (array._fa_source for array in self.wait(timeout).values())
        with prefetch_whole(sources), checking_each_file_once():
            return {name: call_with_tensor_note(name, read, array) for name, array in self.items()}

    def as_completed(self) -> Iterator[tuple[str, BaseFloatArray]]:
        """Yield each `(name, array)` when the array stops being pending. Blocks between items.

        Arrays that are not pending come first. An array that failed is yielded too, and raises its
        error when you read it. Nothing is copied.
        """
        waiting: dict[Cell[Any] | None, list[tuple[str, BaseFloatArray]]] = {}
        for name, array in self.items():
            waiting.setdefault(array._fa_source.pending, []).append((name, array))
        ready = waiting.pop(None, [])
        completed: SimpleQueue[Cell[Any]] = SimpleQueue()
        wakeup: list[Cell[None]] = [Cell()]

        def on_done(cell: Cell[Any]) -> None:
            completed.put(cell)
            wakeup[0].resolve(None)

        for cell in waiting:
            assert cell is not None
            cell.subscribe(on_done)
        yield from ready
        while waiting:
            wakeup[0] = signal = Cell[None]()
            if completed.empty():
                # With an input named, `block` raises if it would deadlock that input's event loop.
                signal.inputs = tuple(filter(None, [next(iter(waiting))]))
                signal.block()
            while not completed.empty():
                yield from waiting.pop(completed.get())

    def snapshot(self) -> "WeightMap":
        """Return a map of frozen arrays with the current values, which later writes cannot change.

        Only arrays that are not frozen are copied, and tied weights stay tied. The call does not
        block for pending values.
        """
        return self._derive(map_distinct(lambda _, array: array.snapshot(), self).items())

    def materialize(self) -> "WeightMap":
        """Start loading every array into memory that the library owns, and return the new map.

        Arrays that are not frozen are copied during the call. The others are read in the
        background, in order and on all cores. The call does not block for pending values.

        Returns:
            A map of frozen arrays, which may be pending. Tied weights stay tied.
        """
        prefetch = prefetch_whole(array._fa_source for array in self.values())
        with ExitStack() as stack:
            stack.enter_context(prefetch)
            copies = map_distinct(lambda _, array: array.materialize(), self)
            if prefetch and (cell := join(x._fa_source.pending for x in copies.values())):
                stop_prefetch = stack.pop_all().close
                cell.subscribe(lambda _: stop_prefetch())
        return self._derive(copies.items())

    def select(self, *globs: str) -> "WeightMap":
        """Return a new map with only the arrays whose names match. Never blocks or copies values.

        Selecting a quantized tensor also selects its scales.

        Args:
            *globs: Exact names, or shell-style patterns such as "*.bias". A pattern may contain
                ranges of numbers, as in "layers.{0..3,7}.*".

        Returns:
            A map of the arrays that match at least one pattern, in their original order.
        """
        matches = compile_globs(globs, self)
        names = set(filter(matches, self))
        for codes, scales in scales_by_codes(self).items():
            names.update(scales if codes in names else ())

        def may_contain_match(name: str) -> bool:
            inside = f"{name}." if name else ""
            starts = (re.split(r"[*?[{]", glob) for glob in globs)
            return any(
                start.startswith(inside) or (rest and inside.startswith(start))
                for start, *rest in starts
            )

        selected = self._derive((name, array) for name, array in self.items() if name in names)
        model = self.description
        selected.description = model._replace(
            skipped=tuple(s for s in model.skipped if matches(s[0]) or may_contain_match(s[0])),
            unselected=model.unselected | {n for n in plain_values(self) if not matches(n)},
        )
        return selected

    def rename(self, fn_or_mapping: Callable[[str], str] | Mapping[str, str]) -> "WeightMap":
        """Return a new map with the arrays under other names. Never blocks or copies values.

        The scales of a quantized tensor are renamed with it. If the map holds a nested tree, the
        structure and the plain values move with the arrays.

        Args:
            fn_or_mapping: A function from old name to new name, or a mapping of old names to new
                names. A name that is not in the mapping stays the same.

        Raises:
            ShapeError: Two arrays would get the same name, or an array and a plain value would.
        """
        if isinstance(fn_or_mapping, Mapping):
            new_names = {name: fn_or_mapping.get(name, name) for name in self}
        else:
            new_names = {name: fn_or_mapping(name) for name in self}
        new_names |= renamed_scales(self, new_names)
        old_names: dict[str, str] = {}
        for old, new in new_names.items():
            if old_names.setdefault(new, old) != old:
                raise ShapeError(
                    f"{quoted(old_names[new])} and {quoted(old)} would both be renamed to "
                    f"{quoted(new)}. Give them different names, or drop one with select()."
                )
        renamed = self._derive((new_names[name], array) for name, array in self.items())
        if list(renamed) != list(self):
            entries, unselected = renamed_metadata(self.metadata, new_names, plain_values(self))
            renamed.metadata.update(entries)
            model = self.description
            former = {new: model.former_names.get(old, old) for old, new in new_names.items()}
            renamed.description = model._replace(
                unselected=unselected, former_names={} if model.config is None else former
            )
        return renamed

    def map(self, fn: Callable[[str, BaseFloatArray], Any]) -> "WeightMap":
        """Return a new map that has `fn(name, array)` under each name.

        The method itself does not block or copy, but `fn` may.

        Args:
            fn: A function that returns an array, or anything that `asarray` accepts. It is called
                immediately, once for each name, even for names whose weights are tied.

        Raises:
            DTypeError: `fn` returned something that is not an array.
        """
        return self._derive((name, fn(name, array)) for name, array in self.items())

    def update_checked(self, other: Mapping[str, Any], strict: bool = True) -> None:
        """Replace this map's arrays with those of `other`, if all their shapes and dtypes match.

        If anything does not match, nothing is changed, and one error lists every mismatch. The call
        never blocks, and does not copy the new arrays.

        Args:
            other: A mapping of names to the new arrays.
            strict: Whether both maps must have the same names. If False, only the names that both
                have are replaced.

        Raises:
            ShapeError: A shape differs, or with `strict` a name is missing or unexpected.
            DTypeError: Only dtypes differ.
        """
        new, subject = WeightMap(other), "The new weights do not fit, so nothing was changed"
        check_same_specs(self, new, subject, names=strict)
        self._arrays.update({name: array for name, array in new.items() if name in self._arrays})

    @classmethod
    def from_nested(cls, tree: Any) -> Self:
        """Flatten nested dicts, lists and tuples into a map with dotted names. Never blocks.

        The arrays are borrowed zero-copy. The nesting, the keys, and values that are not arrays,
        such as a step count, are stored in the metadata, so `to_nested` can rebuild the tree.

        Args:
            tree: The nested containers, such as `{"model": state_dict, "step": 100}`. Settings such
                as paths, enums and dataclasses are converted to strings, numbers and dicts.

        Raises:
            ShapeError: Two arrays would get the same name, or the tree is nested too deeply.
            DTypeError: A key or a value cannot be stored.
        """
        if isinstance(tree, WeightMap):
            return cls(tree)
        skipped: list[tuple[str, str]] = []

        def expand(node: Any, keys: Keys) -> Any:
            if not isinstance(node, WeightMap):
                return node
            skipped.extend((dotted((*keys, name)), kind) for name, kind in node.description.skipped)
            return node.to_nested() if plain_values(node) else node

        weights = cls(*split_tree(tree, expand))
        weights.description = Description(skipped=tuple(skipped))
        return weights

    def to_nested(self) -> Any:
        """Return the arrays as a tree of nested containers. Never blocks or copies values.

        Returns:
            The tree that `from_nested` or `save` was given, with this map's current arrays. If no
            structure is stored, the result is nested dicts, made by splitting names at the dots.

        Raises:
            ShapeError: Two names conflict, such as "a" and "a.b".
            FormatError: The structure that is stored in the metadata is corrupt.
        """
        return build_tree(self._arrays, self.metadata)

    def is_stale(self) -> bool:
        """Return whether the checkpoint that this map was loaded from was replaced or removed.

        The call blocks while it checks the file system or the store. A map that was not loaded from
        a checkpoint is never stale.
        """
        return self._provenance.replaced is not None and self._provenance.replaced()

    def __repr__(self) -> str:
        if not self:
            return _table_title(self)
        return f"{_table_title(self)}\n{format_table([_HEADINGS, *_table_rows(self)], right={3})}"

    def _repr_html_(self) -> str:
        body = "".join(_html_row("td", row) for row in _table_rows(self))
        return (
            f"<table><caption>{_table_title(self)}</caption>"
            f"<thead>{_html_row('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightMap, (self._arrays, self.metadata), self.description.to_state() or None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.description = Description.from_state(state)

    @property
    def _metadata(self) -> dict[str, Any] | None:
        """The version number of each torch module, which `load_state_dict` looks for here."""
        return read_versions(self.metadata)

    def _derive(self, items: Iterable[tuple[str, Any]]) -> "WeightMap":
        """Return a new map of `items` that inherits this map's metadata, config and origin."""
        derived = WeightMap(items, self.metadata)
        derived._description, derived._provenance = self.description, self._provenance
        return derived


def as_weights(weights: Any) -> WeightMap:
    """Convert a user's flat mapping of arrays, or nested tree, to a WeightMap."""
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
    """Return the non-array values of a nested checkpoint, such as a step count, by dotted name.

    Values that `WeightMap.select` has excluded are omitted.
    """
    values = values_in(weights.metadata)
    return {name: x for name, x in values.items() if name not in weights.description.unselected}


def _table_title(arrays: WeightMap) -> str:
    values = sum(array.size for array in arrays.values())
    count = f"{len(arrays):,} array{'' if len(arrays) == 1 else 's'}"
    return f"WeightMap: {count}, {values:,} values, {format_size(arrays.nbytes)}"


def _table_rows(arrays: WeightMap) -> list[tuple[str, ...]]:
    """Return a row for each array, or for only the first and last arrays if there are many."""

    def row(name: str) -> tuple[str, ...]:
        x = arrays[name]
        return name, str(x.shape), str(x.dtype), format_size(x.nbytes), state_of(x)

    names, half = list(arrays), _MAX_ROWS // 2
    if len(names) <= _MAX_ROWS:
        return [row(name) for name in names]
    gap = (f"... {len(names) - _MAX_ROWS:,} more", "", "", "", "")
    return [*map(row, names[:half]), gap, *map(row, names[-half:])]


def _html_row(tag: str, cells: tuple[str, ...]) -> str:
    texts = (html.escape(printable(cell)) for cell in cells)
    # <code> stops a notebook from rendering a name with dollar signs as mathematics.
    inner = "".join(f'<{tag} style="text-align:left"><code>{t}</code></{tag}>' for t in texts)
    return f"<tr>{inner}</tr>"

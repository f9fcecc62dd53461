"""`to_torch(out=)`, which loads a tree into existing tensors, such as a model's `state_dict()`.

Every check runs before the first write. Plain values, such as a step count or a learning rate, are
assigned too.
"""

import copy
import enum
import os
import warnings
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from float_array._runtime.messages import format_list, prefix_errors, quoted
from float_array.arrays.base import BaseFloatArray, source_of
from float_array.base.regions import Region
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.frameworks.torch.tensors import fill
from float_array.frameworks.trees import Leaf, as_tree
from float_array.kernels.memory import bytes_of
from float_array.sources.base import Source, wait_resolved
from float_array.sources.foreign.dtensors import is_dtensor, local_shard
from float_array.sources.foreign.torch_tensors import (
    TensorSource,
    byte_range,
    require_plain,
    tensor_identity,
)
from float_array.sources.foreign.zero_copy import may_overlap_itself
from float_array.sources.materialize import snapshot
from float_array.sources.scan import all_blocks
from float_array.weights.ties import check_same_specs
from float_array.weights.tree import Flattened, Keys, container_like, dotted, is_plain, tree_map
from float_array.weights.treedef import simplify_setting
from float_array.weights.weight_map import WeightMap, plain_values

_MISMATCH = "The weights do not fit out=, so nothing was written"


def fill_out(tree: Any, out: Any) -> None:
    """Load `tree`, an array or nested containers of arrays, into the torch tensors in `out`.

    Entries are matched by dotted name. Non-array values, such as a step count, are assigned too.
    Nothing is written unless all names, shapes and dtypes match.
    """
    given, wanted = Flattened(as_tree(tree), simplify_setting), Flattened(out, simplify_setting)
    arrays, tensors = WeightMap(given.arrays()), wanted.arrays()
    ties: dict[Hashable, list[str]] = {}
    regions: dict[str, Region] = {}  # this rank's region of each DTensor
    local = dict(tensors)
    for name, tensor in tensors.items():
        with prefix_errors(name):
            if is_dtensor(tensor):
                regions[name], local[name] = local_shard(tensor)
            _require_writable(local[name])
        ties.setdefault(_tie_group(name, tensor, local[name]), []).append(name)
    # A checkpoint may hold a tied weight under just one of its names.
    groups = [[name for name in names if name in arrays] or names for names in ties.values()]
    specs: Any = {n: Spec(tensors[n].shape, tensors[n].dtype) for names in groups for n in names}
    check_same_specs(specs, arrays, _MISMATCH)
    assignments, unplaced = plan_assignments(as_tree(tree), out)
    if unplaced:
        warnings.warn(
            f"out= has no place for the plain values {format_list(unplaced)}. Add those keys to "
            "out=, or read the values from the source tree (for a weight map, to_nested()).",
            stacklevel=3,
        )
    arrays.wait()
    groups = [names for names in groups if local[names[0]].numel()]
    for name in (name for names in groups for name in names if name in regions):
        arrays[name] = arrays[name][(*regions[name], ...)]
    for first, *others in groups:
        for other in others:
            if not _same_bits(arrays[first], arrays[other]):
                raise ShapeError(
                    f"{_MISMATCH}: {quoted(first)} and {quoted(other)} are tied there, but their "
                    "new values differ. Untie them, or drop one."
                )
    targets = {names[0]: local[names[0]].detach() for names in groups}
    written = _AddressRanges([byte_range(tensor) for tensor in targets.values()])
    leaves = [Leaf(n, _snapshot_if_overwritten(source_of(arrays[n]), written)) for n in targets]
    try:
        fill(zip(leaves, targets.values(), strict=True))
    finally:  # so that autograd refuses a backward pass through the old values
        for tensor in (*tensors.values(), *[local[name] for name in regions]):
            torch.autograd.graph.increment_version(tensor)
    for assign in assignments:
        assign()


def _tie_group(name: str, tensor: Any, local: Any) -> Hashable:
    """Return a key that tied tensors share, even on a rank whose shard of them is empty.

    `local` is this rank's shard if `tensor` is a DTensor, and otherwise `tensor` itself.
    """
    if local.numel():
        return tensor_identity(local)
    return (local.untyped_storage()._cdata, tensor.shape) if tensor.numel() else name


def _require_writable(tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        kind = type(tensor).__name__
        raise DTypeError(f"out= takes torch tensors, such as a module's state_dict(), not {kind}.")
    require_plain(tensor)
    if tensor.is_conj() or tensor.is_neg():
        raise DTypeError("out= cannot fill a conjugated or negated view. Pass a plain tensor.")
    if tensor.numel() and may_overlap_itself(tensor.shape, tensor.stride(), 1):
        raise ShapeError("out= cannot fill a tensor whose elements overlap, as after expand().")


def _same_bits(a: BaseFloatArray, b: BaseFloatArray) -> bool:
    left, right = source_of(a), source_of(b)
    return left.identity() == right.identity() or all_blocks(
        [left, right], lambda x, y: np.array_equal(bytes_of(x), bytes_of(y))
    )


class _AddressRanges:
    """A set of memory address ranges that can be searched quickly for an overlap."""

    def __init__(self, ranges: list[tuple[int, int]]) -> None:
        ranges = sorted(ranges)
        self._starts = [start for start, _ in ranges]
        self._max_stops = list(accumulate((stop for _, stop in ranges), max))

    def overlaps(self, start: int, stop: int) -> bool:
        before = bisect_left(self._starts, stop)
        return before > 0 and self._max_stops[before - 1] > start


def _snapshot_if_overwritten(source: Source, written: _AddressRanges) -> Source:
    """Return `source`, or a copy of it if loading into `out=` could overwrite it before it is read.

    `written` has the memory address ranges of the destination tensors.
    """
    if source.frozen or 0 in source.shape:
        return source
    if isinstance(source, TensorSource):
        safe = not written.overlaps(*byte_range(source.tensor))
    else:
        values = source.peek()
        safe = values is not None and not written.overlaps(*np.lib.array_utils.byte_bounds(values))
    return source if safe else wait_resolved(snapshot(source))


Assignment = Callable[[], object]


class _TreeIndex:
    """The items of nested dicts, lists and tuples, by the tuple of keys that leads to each.

    Attributes:
        nodes: Every container and leaf.
        leaves: The key path and the simplified value of each leaf.
        with_arrays: The key paths of the arrays, and of every container above an array.
    """

    def __init__(self, tree: Any) -> None:
        self.nodes: dict[Keys, Any] = {}
        flat = Flattened(tree, lambda x, keys: simplify_setting(self.nodes.setdefault(keys, x)))
        self.leaves = flat.leaves
        self.with_arrays = _with_ancestors(keys for keys, x in self.leaves if not is_plain(x))


def _with_ancestors(leaves: Iterable[Keys]) -> set[Keys]:
    """Return every prefix of the given tuples of keys, including `()` and the tuples themselves."""
    return {keys[:count] for keys in leaves for count in range(len(keys) + 1)}


def plan_assignments(source: Any, out: Any) -> tuple[list[Assignment], list[str]]:
    """Plan how to copy non-array values, such as a step count, from `source` into `out`.

    Both are nested containers or weight maps, and nothing is changed yet. Returns the functions
    that do the assignments, and the names of the values that `out` has no place for. Raises
    DTypeError for a value that cannot be assigned.
    """
    wanted = plain_values(source) if isinstance(source, WeightMap) else None
    if wanted == {}:
        return [], []
    new, old = _TreeIndex(source if wanted is None else source.to_nested()), _TreeIndex(out)
    values = {keys: leaf for keys, leaf in new.leaves if keys and is_plain(leaf)}
    unselected = {keys for keys in values if wanted is not None and dotted(keys) not in wanted}
    # A container may be assigned whole only if it has no arrays and no unselected values.
    irreplaceable = new.with_arrays | _with_ancestors(unselected) | {()}
    out_keys = {dotted(keys): keys for keys in old.nodes}
    # Add keys only to dicts that have plain values. A dict of only tensors is a module's state, and
    # `load_state_dict` would reject an extra key.
    extensible = {keys[:-1] for keys, leaf in old.leaves if keys and is_plain(leaf)}
    assignments, unplaced, done = [], [], set[Keys]()
    for keys in (keys for keys in values if keys not in unselected):
        path = [keys[:count] for count in range(len(keys) + 1)]
        if done.intersection(path):
            continue
        known = [prefix for prefix in path if dotted(prefix) in out_keys]
        for prefix in known:
            target, value = out_keys[dotted(prefix)], new.nodes[prefix]
            if prefix in irreplaceable or target in old.with_arrays:
                continue
            current = old.nodes[target]
            if prefix == keys or not _has_same_keys(value, current):
                value = _plain_copy(value)
                is_empty_leaf = prefix == keys and value == {}
                if repr(value) != repr(_plain_copy(current)) and not is_empty_leaf:
                    value = _as_type_of(current, value, dotted(prefix))
                    assignments.append(_assignment(old.nodes, target, value))
                done.add(prefix)
                break
        else:
            target = out_keys[dotted(known[-1])]
            node, rest = old.nodes[target], keys[len(known[-1]) :]
            if rest and isinstance(node, MutableMapping) and (target in extensible or not node):
                whole = next(x for x in path[len(known[-1]) + 1 :] if x not in irreplaceable)
                rest = whole[len(known[-1]) :]
                assignments.append(partial(_insert, node, rest, _plain_copy(new.nodes[whole])))
                done.add(whole)
            elif rest or values[keys] != {}:
                unplaced.append(dotted(keys))
    return assignments, unplaced


def _has_same_keys(new: Any, old: Any) -> bool:
    """Return whether the items of `new` should be assigned one by one into the container `old`.

    A dict with string keys holds settings, so it keeps any keys that `new` lacks. A dict with other
    keys holds data, so it is replaced whole if its keys differ.
    """
    new, old = simplify_setting(new), simplify_setting(old)
    if isinstance(new, Mapping) and isinstance(old, Mapping):
        return all(isinstance(key, str) for key in (*new, *old)) or new.keys() == old.keys()
    return isinstance(new, list | tuple) and isinstance(old, list | tuple) and len(new) == len(old)


def _plain_copy(node: Any) -> Any:
    """Copy nested containers, turning objects such as enums and paths into numbers and strings."""
    return tree_map(lambda _, leaf: copy.copy(leaf), node, simplify_setting)


def _insert(node: Any, keys: Keys, value: Any) -> None:
    for key in keys[:-1]:
        node = node.setdefault(key, {})
    node[keys[-1]] = value


def _as_type_of(old: Any, value: Any, name: str) -> Any:
    """Convert `value`, loaded from a checkpoint, to the type of `old`, which it will replace.

    This restores types that a checkpoint does not store, such as enums, paths and sets. If that is
    impossible, DTypeError names the entry `name`.
    """
    if isinstance(old, enum.Enum | os.PathLike | set | frozenset):
        return type(old)(value)  # type: ignore[call-arg]
    if isinstance(old, deque):
        return deque(value, old.maxlen)
    if isinstance(old, dict) and isinstance(value, dict):  # such as a Counter
        (new := copy.copy(old)).clear()
        for key, item in value.items():
            new[key] = item
        return new
    if simplify_setting(old) is not old:
        raise DTypeError(
            f"out= has {old!r} for {quoted(name)}, and the stored {value!r} cannot be converted "
            "to that type. Set that value in out= first, or remove that name from the source."
        )
    return value


def _assignment(nodes: dict[Keys, Any], keys: Keys, value: Any) -> Assignment:
    """Return a function that does `out[keys[0]][keys[1]]... = value` on nested containers.

    `nodes` has every container of `out`, by the keys that lead to it. Tuples are immutable, so any
    on the path are rebuilt and replaced in their container.
    """
    start = len(keys) - 1
    while isinstance(nodes[keys[:start]], tuple) and start:
        start -= 1
    holder = nodes[keys[:start]]
    is_keyed = isinstance(holder, MutableMapping | list | deque)
    if not is_keyed and isinstance(holder, tuple | Mapping):
        raise DTypeError(
            f"out= holds {quoted(dotted(keys))} in a {type(holder).__name__}, which cannot take "
            "its stored value. Use a dict or a list."
        )

    def rebuilt(node: Any, rest: Keys) -> Any:
        if not rest:
            return value
        items = dict(enumerate(node)) | {rest[0]: rebuilt(node[rest[0]], rest[1:])}
        return container_like(node, list(items.items()))

    def assign() -> None:
        key, rest = keys[start], keys[start + 1 :]
        if is_keyed:
            holder[key] = rebuilt(holder[key], rest)
        else:
            object.__setattr__(holder, key, rebuilt(getattr(holder, key), rest))

    return assign

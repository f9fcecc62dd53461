"""`to_torch(out=)`: every check, and only then the writes.

`to_torch(out=)`: the plain values of a tree, such as a step or a learning rate.
"""

import warnings
from bisect import bisect_left
from collections.abc import Hashable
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
from float_array.sources.foreign.dtensors import is_dtensor, local_part
from float_array.sources.foreign.zero_copy import may_overlap_itself
from float_array.sources.foreign.torch_tensors import (
    TensorSource,
    byte_range,
    place_of,
    require_plain,
)
from float_array.sources.materialize import snapshot
from float_array.sources.scan import all_blocks
from float_array.weights.ties import check_alike
from float_array.weights.tree import Flattened
from float_array.weights.treedef import simplified
from float_array.weights.weight_map import WeightMap
import copy
import enum
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from float_array._runtime.messages import quoted
from float_array.errors import DTypeError
from float_array.weights.tree import Flattened, Keys, dotted, is_plain, like
from float_array.weights.weight_map import WeightMap, plain_values

_REFUSAL = "The weights do not fit out=, so nothing was written"


def fill_out(tree: Any, out: Any) -> None:
    """Write the arrays and plain values of `tree` into `out`, by their dotted names."""
    given, wanted = Flattened(as_tree(tree), simplified), Flattened(out, simplified)
    arrays, tensors = WeightMap(given.arrays()), wanted.arrays()
    ties: dict[Hashable, list[str]] = {}
    boxes: dict[str, Region] = {}  # of the DTensors
    local = dict(tensors)
    for name, tensor in tensors.items():
        with prefix_errors(name):
            if is_dtensor(tensor):
                boxes[name], local[name] = local_part(tensor)
            _require_writable(local[name])
        ties.setdefault(_tie(name, tensor, local[name]), []).append(name)
    # A checkpoint may hold a tied weight under just one of its names.
    groups = [[name for name in names if name in arrays] or names for names in ties.values()]
    specs: Any = {n: Spec(tensors[n].shape, tensors[n].dtype) for names in groups for n in names}
    check_alike(specs, arrays, _REFUSAL)
    assignments, lost = plan_assignments(as_tree(tree), out)
    if lost:
        warnings.warn(
            f"out= has no place for the plain values {format_list(lost)}. Add those keys to "
            "out=, or read the values from the source tree (for a weight map, to_nested()).",
            stacklevel=3,
        )
    arrays.wait()
    groups = [names for names in groups if local[names[0]].numel()]
    for name in (name for names in groups for name in names if name in boxes):
        arrays[name] = arrays[name][(*boxes[name], ...)]
    for first, *others in groups:
        for other in others:
            if not _same_bits(arrays[first], arrays[other]):
                raise ShapeError(
                    f"{_REFUSAL}: {quoted(first)} and {quoted(other)} are tied there, but their "
                    "new values differ. Untie them, or drop one."
                )
    targets = {names[0]: local[names[0]].detach() for names in groups}
    written = _Ranges([byte_range(tensor) for tensor in targets.values()])
    leaves = [Leaf(name, _out_of_the_way(source_of(arrays[name]), written)) for name in targets]
    try:
        fill(zip(leaves, targets.values(), strict=True))
    finally:  # so that autograd refuses a backward pass through the old values
        for tensor in (*tensors.values(), *[local[name] for name in boxes]):
            torch.autograd.graph.increment_version(tensor)
    for assign in assignments:
        assign()


def _tie(name: str, tensor: Any, local: Any) -> Hashable:
    """Equal for tied tensors. A rank whose part of them is empty must see the tie too."""
    if local.numel():
        return place_of(local)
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


class _Ranges:
    """Ranges of addresses."""

    def __init__(self, ranges: list[tuple[int, int]]) -> None:
        ranges = sorted(ranges)
        self._starts = [start for start, _ in ranges]
        self._reach = list(accumulate((stop for _, stop in ranges), max))

    def touch(self, start: int, stop: int) -> bool:
        before = bisect_left(self._starts, stop)
        return before > 0 and self._reach[before - 1] > start


def _out_of_the_way(source: Source, written: _Ranges) -> Source:
    """The source, or a snapshot if the writes might change it before it has been read."""
    if source.frozen or 0 in source.shape:
        return source
    if isinstance(source, TensorSource):
        safe = not written.touch(*byte_range(source.tensor))
    else:
        values = source.peek()
        safe = values is not None and not written.touch(*np.lib.array_utils.byte_bounds(values))
    return source if safe else wait_resolved(snapshot(source))


Assignment = Callable[[], object]


class _Tree:
    """Each node of a tree, by its keys."""

    def __init__(self, tree: Any) -> None:
        self.nodes: dict[Keys, Any] = {}
        flat = Flattened(tree, lambda x, keys: simplified(self.nodes.setdefault(keys, x)))
        self.leaves = flat.leaves
        self.with_arrays = _above([keys for keys, leaf in self.leaves if not is_plain(leaf)])


def _above(leaves: Iterable[Keys]) -> set[Keys]:
    """The leaves, and the containers that they are in."""
    return {keys[:count] for keys in leaves for count in range(len(keys) + 1)}


def plan_assignments(source: Any, out: Any) -> tuple[list[Assignment], list[str]]:
    """The assignments that give `out` the plain values of `source`, and the names without a place.

    Raises DTypeError for a value that cannot be assigned. Changes nothing itself.
    """
    wanted = plain_values(source) if isinstance(source, WeightMap) else None
    if wanted == {}:
        return [], []
    new, old = _Tree(source if wanted is None else source.to_nested()), _Tree(out)
    values = {keys: leaf for keys, leaf in new.leaves if keys and is_plain(leaf)}
    unselected = {keys for keys in values if wanted is not None and dotted(keys) not in wanted}
    # Only a container that has all that was saved, and no array, may replace another whole.
    mixed = new.with_arrays | _above(unselected) | {()}
    places = {dotted(keys): keys for keys in old.nodes}
    # A dict of tensors alone is a module's state, which would refuse to load with another key.
    open_dicts = {keys[:-1] for keys, leaf in old.leaves if keys and is_plain(leaf)}
    assignments, lost, done = [], [], set[Keys]()
    for keys in (keys for keys in values if keys not in unselected):
        path = [keys[:count] for count in range(len(keys) + 1)]
        if done.intersection(path):
            continue
        known = [at for at in path if dotted(at) in places]
        for at in known:
            place, value = places[dotted(at)], new.nodes[at]
            if at in mixed or place in old.with_arrays:
                continue
            if at == keys or not _has_same_keys(simplified(value), simplified(old.nodes[place])):
                value = _plain(value)
                is_empty_leaf = at == keys and value == {}
                if repr(value) != repr(_plain(old.nodes[place])) and not is_empty_leaf:
                    value = _like(old.nodes[place], value, dotted(at))
                    assignments.append(_assignment(old.nodes, place, value))
                done.add(at)
                break
        else:
            place = places[dotted(known[-1])]
            node, rest = old.nodes[place], keys[len(known[-1]) :]
            if rest and isinstance(node, MutableMapping) and (place in open_dicts or not node):
                whole = next(at for at in path[len(known[-1]) + 1 :] if at not in mixed)
                rest = whole[len(known[-1]) :]
                assignments.append(partial(_insert, node, rest, _plain(new.nodes[whole])))
                done.add(whole)
            elif rest or values[keys] != {}:
                lost.append(dotted(keys))
    return assignments, lost


def _has_same_keys(new: Any, old: Any) -> bool:
    """Whether the items of one container can be set in the other, one by one.

    A dict of settings keeps those that the source lacks. One keyed by numbers is data.
    """
    if isinstance(new, Mapping) and isinstance(old, Mapping):
        return all(isinstance(key, str) for key in (*new, *old)) or new.keys() == old.keys()
    return isinstance(new, list | tuple) and isinstance(old, list | tuple) and len(new) == len(old)


def _plain(node: Any) -> Any:
    """A copy, with its settings as plain values."""
    flat = Flattened(node, simplified)
    return flat.rebuild(copy.copy(leaf) for _, leaf in flat.leaves)


def _insert(node: Any, keys: Keys, value: Any) -> None:
    for key in keys[:-1]:
        node = node.setdefault(key, {})
    node[keys[-1]] = value


def _like(old: Any, value: Any, name: str) -> Any:
    """A stored value as the type of the setting that it replaces."""
    if isinstance(old, enum.Enum | os.PathLike | set | frozenset):
        return type(old)(value)  # type: ignore[call-arg]
    if isinstance(old, deque):
        return deque(value, old.maxlen)
    if isinstance(old, dict) and isinstance(value, dict):  # such as a Counter
        (new := copy.copy(old)).clear()
        for key, item in value.items():
            new[key] = item
        return new
    if simplified(old) is not old:
        raise DTypeError(
            f"out= has {old!r} for {quoted(name)}, and the stored {value!r} cannot be made into "
            "one. Give it that value first, or leave that name out."
        )
    return value


def _assignment(nodes: dict[Keys, Any], keys: Keys, value: Any) -> Assignment:
    """A tuple cannot change, so it is replaced in the container that holds it."""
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
        return like(node, list(items.items()))

    def assign() -> None:
        key, rest = keys[start], keys[start + 1 :]
        if is_keyed:
            holder[key] = rebuilt(holder[key], rest)
        else:
            object.__setattr__(holder, key, rebuilt(getattr(holder, key), rest))

    return assign

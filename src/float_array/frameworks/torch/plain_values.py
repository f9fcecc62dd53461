"""`to_torch(out=)`: the plain values of a tree, such as a step or a learning rate."""

import copy
import enum
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

from float_array._runtime.messages import quoted
from float_array.errors import DTypeError
from float_array.weights.tree import Flattened, Keys, dotted, is_plain
from float_array.weights.treedef import simplified
from float_array.weights.weight_map import WeightMap, plain_values
from float_array.workers.containers import replaced

Assignment = Callable[[], object]


class _Tree:
    """Each node of a tree, by its keys."""

    def __init__(self, tree: Any) -> None:
        self.nodes: dict[Keys, Any] = {}
        self.leaves = Flattened(
            tree, lambda x, keys: simplified(self.nodes.setdefault(keys, x))
        ).leaves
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
                if repr(value) != repr(_plain(old.nodes[place])) and not (
                    value == {} and at == keys
                ):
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
        return replaced(node, [(rest[0], rebuilt(node[rest[0]], rest[1:]))]) if rest else value

    def assign() -> None:
        key, rest = keys[start], keys[start + 1 :]
        if is_keyed:
            holder[key] = rebuilt(holder[key], rest)
        else:
            object.__setattr__(holder, key, rebuilt(getattr(holder, key), rest))

    return assign

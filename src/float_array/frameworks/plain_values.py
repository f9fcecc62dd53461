"""`to_torch(out=)`: the plain values of a tree, such as a step or a learning rate."""

import enum
import os
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

from float_array._runtime.text import quoted
from float_array.arrays.nested import Flattened, Keys, dotted, is_plain
from float_array.arrays.structure import simplified
from float_array.errors import DTypeError
from float_array.workers.containers import replaced

Assignment = Callable[[], object]


def values_by_name(tree: Flattened) -> dict[str, Any]:
    return {dotted(keys): leaf for keys, leaf in tree.leaves if keys and is_plain(leaf)}


def plan_assignments(new: Mapping[str, Any], out: Any) -> tuple[list[Assignment], list[str]]:
    """The assignments that give `out` these values, and the names that have no place in it.

    Raises DTypeError for a value that cannot be assigned. Changes nothing itself.
    """
    nodes: dict[Keys, Any] = {}

    def noted(node: Any, keys: Keys) -> Any:
        return simplified(nodes.setdefault(keys, node))

    old = values_by_name(flat := Flattened(out, noted))
    places = {dotted(keys): keys for keys in nodes}
    # A dict of tensors alone is a module's state, which would refuse to load with another key.
    open_dicts = {keys[:-1] for keys, leaf in flat.leaves if keys and is_plain(leaf)}
    assignments, lost = [], []
    for name, value in new.items():
        if name in old:
            if repr(value) != repr(old[name]) and value != {}:
                keys = places[name]
                assignments.append(_assignment(nodes, keys, _like(nodes[keys], value, name)))
        elif (keys := _new_place(name, places, nodes, open_dicts)) and name not in places:
            assignments.append(partial(_insert, nodes[keys[:-1]], keys[-1].split("."), value))
        elif value != {} or name not in places:
            lost.append(name)
    return assignments, lost


def _new_place(
    name: str, places: dict[str, Keys], nodes: dict[Keys, Any], open_dicts: set[Keys]
) -> Keys:
    """The nearest dict above a name that `out` lacks, and the rest of the name. Empty if none."""
    parts = name.split(".")
    for count in reversed(range(len(parts))):
        if (keys := places.get(".".join(parts[:count]))) is not None:
            node = nodes[keys]
            is_open = isinstance(node, MutableMapping) and (keys in open_dicts or not node)
            return (*keys, ".".join(parts[count:])) if is_open else ()
    return ()


def _insert(node: Any, keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        node = node.setdefault(key, {})
    node[keys[-1]] = value


def _like(old: Any, value: Any, name: str) -> Any:
    """A stored value as the type of the setting that it replaces."""
    if isinstance(old, enum.Enum | os.PathLike | set | frozenset):
        return type(old)(value)  # type: ignore[call-arg]
    if isinstance(old, deque):
        return deque(value, old.maxlen)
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

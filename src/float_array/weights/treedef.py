"""Stores the nesting and the non-array values of a nested checkpoint as JSON in its metadata.

A checkpoint file holds only a flat map of names to arrays. Two metadata entries hold the rest.
`float_array.tree` has the nested dicts, lists and tuples (the tree) and their plain values, such as
a step count. `float_array.versions` has the version number that torch records for each module. Both
are released formats, which docs/formats.md defines. This module writes and reads them, and updates
them when arrays are renamed.
"""

import base64
import dataclasses
import enum
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from float_array._runtime.messages import quoted
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.sources.foreign.protocol import is_array
from float_array.weights.tree import (
    MAX_DEPTH,
    Expand,
    Flattened,
    Keys,
    dotted,
    insert_leaf,
    is_plain,
    is_scalar,
    tree_map,
    with_versions,
)

TREE_KEY = "float_array.tree"
VERSIONS_KEY = "float_array.versions"

_JSON_TYPES = (str, int, float, type(None))
_MISSING: Any = object()  # an array that the stored tree names, but the weight map lacks

# Classes that often appear among the settings in a training checkpoint, by module and class name.
# Each has the function that converts an instance to something that can be stored.
_SETTING_TYPES: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("argparse", "Namespace"): vars,
    ("types", "SimpleNamespace"): vars,
    ("datetime", "date"): str,
    ("datetime", "timedelta"): str,
    ("numpy", "dtype"): str,
    ("torch", "dtype"): str,
    ("torch", "device"): str,
}


def simplify_setting(node: Any, keys: Keys = ()) -> Any:
    """Convert a path, enum, set, dataclass or the like to a number, string, list or dict.

    Such objects appear among the settings in a training checkpoint, and cannot be stored as they
    are. Any other node is returned unchanged. `keys` is unused: it lets `tree_map` call this
    function.
    """
    if isinstance(node, (*_JSON_TYPES, dict, list, tuple)) or is_array(node):
        return node
    for (module, name), simplify in _SETTING_TYPES.items():
        if isinstance(node, getattr(sys.modules.get(module), name, ())):
            return simplify(node)
    match node:
        case os.PathLike():
            return os.fspath(node)
        case enum.Enum():
            return simplify_setting(node.value)
        case set() | frozenset():
            return sorted_members(map(simplify_setting, node))
        case deque():
            return list(node)
        case type() if issubclass(node, np.generic) or hasattr(node, "dtype"):  # e.g. jnp.float32
            return node.__name__
        case _ if dataclasses.is_dataclass(node) and not isinstance(node, type):
            return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return node


def sorted_members(members: Any) -> list[Any]:
    """Return the members of a set as a list, in an order that is the same in every process."""
    return sorted(members, key=lambda x: (0, x) if isinstance(x, int | float) else (1, repr(x)))


def split_tree(tree: Any, expand: Expand) -> tuple[dict[str, Any], dict[str, str]]:
    """Split nested dicts, lists and tuples into arrays by dotted name, and checkpoint metadata.

    The metadata records the nesting and the non-array values, so that `build_tree` can restore
    them. `expand(node, keys)` may replace any node before it is examined.
    """
    states: dict[Keys, Any] = {}

    def storable(node: Any, keys: Keys) -> Any:
        node = simplify_setting(expand(node, keys))
        if not isinstance(node, Mapping):
            return node
        states[keys] = node
        if all(isinstance(key, _JSON_TYPES) for key in node):
            return node
        rekeyed = {_storable_key(key, keys): value for key, value in node.items()}
        if len(rekeyed) < len(node):
            raise ShapeError(f"Two keys in {quoted(dotted(keys))} would be the same. Rename one.")
        return rekeyed

    flat = Flattened(tree, storable)
    nodes = (_encode_plain(x) if is_plain(x) else {"array": dotted(k)} for k, x in flat.leaves)
    structure = json.dumps(flat.rebuild(nodes, _encode_container), separators=(",", ":"))
    return flat.arrays(), {TREE_KEY: structure, **versions_entry(states)}


def _storable_key(key: Any, keys: Keys) -> Any:
    """Return a dict key as a scalar or a tuple of scalars, or raise DTypeError."""
    if isinstance(key, tuple):
        return tuple([_storable_key(part, keys) for part in key])
    plain = key.item() if isinstance(key, np.generic) else simplify_setting(key)
    if not is_scalar(plain):
        raise DTypeError(
            f"The key {key!r} in {quoted(dotted(keys))} is a {type(key).__name__}. "
            "Keys must be strings, numbers or tuples of those."
        )
    return plain


def _encode_plain(plain: Any) -> Any:
    if isinstance(plain, _JSON_TYPES):
        return plain
    if isinstance(plain, bytes | bytearray):
        return {"bytes": base64.b64encode(plain).decode()}
    if isinstance(plain, Mapping):
        return {"dict": []}
    return {"list" if isinstance(plain, list) else "tuple": list(map(_encode_plain, plain))}


def _encode_container(container: Any, items: list[tuple[Any, Any]]) -> Any:
    if isinstance(container, Mapping):
        return {"dict": [[_encode_plain(key), node] for key, node in items]}
    return {"list" if isinstance(container, list) else "tuple": [node for _, node in items]}


def versions_entry(states: Mapping[Keys, Any]) -> dict[str, str]:
    """Return the checkpoint metadata that stores the `_metadata` of torch state dicts.

    torch keeps the version number of each module's class in that attribute. `states` has each state
    dict by the keys that lead to it in the checkpoint. The result is empty if every module would
    load the same way without its version.
    """
    versions, needed = {}, False
    for keys, state in states.items():
        modules = getattr(state, "_metadata", None)
        for module, info in modules.items() if isinstance(modules, dict) else ():
            if isinstance(info, dict):
                # load_state_dict(assign=True) adds this key to the state dict that it is given.
                info = {k: v for k, v in info.items() if k != "assign_to_params_buffers"}
                versions[dotted((*keys, module) if module else keys)] = info
                # Version 2 of a batch norm only means that it has the tensor num_batches_tracked.
                has_counter = f"{module}.num_batches_tracked".removeprefix(".") in state
                needed |= info not in ({}, {"version": 1 + has_counter})
    if not needed:
        return {}
    return {VERSIONS_KEY: json.dumps(versions, separators=(",", ":"), skipkeys=True, default=str)}


def read_versions(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    """Return the `_metadata` of a torch state dict from checkpoint metadata, or None if absent.

    It maps each module's dotted name to a record such as `{"version": 2}`.
    """
    if VERSIONS_KEY not in metadata:
        return None
    try:
        return {name: {**info} for name, info in json.loads(metadata[VERSIONS_KEY]).items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise FormatError(
            f'The metadata "{VERSIONS_KEY}" does not describe modules. Delete that entry.'
        ) from None


def _read_tree(metadata: Mapping[str, str], array_of: Callable[[str], Any]) -> Any:
    """Rebuild the nested containers that checkpoint metadata describes.

    `array_of(name)` supplies each array. If it returns `_MISSING`, the array is omitted from its
    dict, or becomes None in its list. A container whose items are all missing counts as missing
    too.
    """
    try:
        tree = _decode(json.loads(metadata.get(TREE_KEY, '{"dict":[]}')), array_of, 0)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(
            f'The metadata "{TREE_KEY}" does not describe a tree ({error}). '
            "Delete that entry to nest the arrays by their dots."
        ) from None
    return {} if tree is _MISSING else tree


def _decode(node: Any, array_of: Callable[[str], Any], depth: int) -> Any:
    if isinstance(node, _JSON_TYPES):
        return node
    if depth > MAX_DEPTH + 1:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    ((kind, content),) = node.items()
    if kind == "bytes":
        return base64.b64decode(content, validate=True)
    if kind == "array":
        return array_of(content)
    if kind == "dict":
        pairs = [[_decode(part, array_of, depth + 1) for part in pair] for pair in content]
        present = {key: value for key, value in pairs if value is not _MISSING}
        return _MISSING if pairs and not present else present
    items = [_decode(item, array_of, depth + 1) for item in content]
    if items and all(item is _MISSING for item in items):
        return _MISSING
    return {"list": list, "tuple": tuple}[kind](None if i is _MISSING else i for i in items)


def values_in(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return the non-array values in checkpoint metadata, such as a step count, by dotted name.

    A list of scalars is one value.
    """
    values: dict[str, Any] = {}
    # Limit the total length of the names. One long key is repeated in every name below it, so a
    # small file could otherwise use up all memory.
    remaining = 64 * len(metadata.get(TREE_KEY, "")) + (4 << 20)
    for keys, leaf in Flattened(_read_tree(metadata, lambda _: ...)).leaves:
        if is_plain(leaf) and (keys or leaf):
            name = dotted(keys)
            while name in values:  # the keys 0 and "0", for example, give the same name
                name, remaining = name + "'", remaining - len(name)
            if (remaining := remaining - len(name)) < 0:
                raise FormatError(f'The names in the metadata "{TREE_KEY}" are too long.')
            values[name] = leaf
    return values


def build_tree(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> Any:
    """Rebuild a checkpoint's nested dicts, lists and tuples from its flat arrays and metadata.

    This reverses `split_tree`. An array that the metadata does not mention is inserted by splitting
    its name at the dots.
    """
    uninserted = dict(arrays)
    tree = _read_tree(metadata, lambda name: uninserted.pop(name, arrays.get(name, _MISSING)))
    for name, array in uninserted.items():
        insert_leaf(tree, tuple(name.split(".", MAX_DEPTH - 1)), array, _child_by_name)
    if not (versions := read_versions(metadata)):
        return tree
    by_prefix: dict[str, dict[str, Any]] = {module: {} for module in versions}
    for module, info in versions.items():
        parts = module.split(".", MAX_DEPTH)
        for i in range(len(parts) + 1):
            by_prefix.get(dotted(tuple(parts[:i])), {})[dotted(tuple(parts[i:]))] = info

    def attach_versions(node: Any, keys: Keys) -> Any:
        return with_versions(node, by_prefix.get(dotted(keys))) if type(node) is dict else node

    return tree_map(lambda _, leaf: leaf, tree, attach_versions)


def _child_by_name(node: Any, part: str) -> Any:
    """Return the container that one part of a dotted name leads to, adding a dict if needed."""
    if isinstance(node, dict):
        # "0" also finds the integer key 0, as in the state of a torch optimizer.
        is_int = part.isdecimal() and len(part) < 20 and part not in node and int(part) in node
        return node.setdefault(int(part) if is_int else part, {})
    if isinstance(node, list | tuple) and part.isdecimal() and int(part) < len(node):
        return node[int(part)]
    return None


class _Moves:
    """Where each container and value of a nested checkpoint goes when its arrays are renamed.

    A location is a key path: the tuple of keys that leads to it. `arrays` has the old key path and
    the new dotted name of each array. A container moves if all the arrays in it move in the same
    way, and its non-array values then move with it.
    """

    def __init__(self, arrays: Iterable[tuple[Keys, str]]) -> None:
        candidates: dict[Keys, set[Keys]] = {}
        for old, name in arrays:
            new, head, tail = _keys_for_name(old, name)
            for i in range(len(old) + 1):
                if i >= len(old) - tail:
                    candidates.setdefault(old[:i], set()).add(new[: i + len(new) - len(old)])
                elif i <= head or len(new) == len(old):
                    candidates.setdefault(old[:i], set()).add(new[:i])
        self.targets = {old: new.pop() for old, new in candidates.items() if len(new) == 1}

    def apply(self, keys: Keys) -> Keys:
        """Return where the item at the key path `keys` is after the arrays have been renamed.

        An item without a new location of its own moves with the nearest container that has one.
        """
        for i in range(len(keys), -1, -1):
            if keys[:i] in self.targets:
                return self.targets[keys[:i]] + keys[i:]
        return keys


def _split_name(name: str) -> Keys:
    return tuple(name.split(".", MAX_DEPTH - 1)) if name else ()


def _keys_for_name(old: Keys, name: str) -> tuple[Keys, int, int]:
    """Split an array's new dotted `name` into nested keys, reusing its `old` keys where possible.

    This preserves integer keys and keys that contain dots. Also returns how many keys of `old` were
    reused at the start, and how many at the end.
    """
    head, tail, rest = 0, 0, f".{name}."
    while tail < len(old) and rest.endswith(end := f".{old[-1 - tail]!s}."):
        tail, rest = tail + 1, rest[: 1 - len(end)]
    max_head = len(old) - max(tail, 1)  # the array's own key cannot become a container's key
    while head < max_head and rest.startswith(start := f".{old[head]!s}."):
        if not tail and rest == start:
            break
        head, rest = head + 1, rest[len(start) - 1 :]
    replaced = old[head : len(old) - tail]
    # A key that contains dots, as the keys of a state dict do, is not split into several keys.
    dots = len(replaced) - 1 if any("." in str(key) for key in replaced) else MAX_DEPTH - len(old)
    middle: list[Any] = rest[1:-1].split(".", max(dots, 0)) if rest != "." else []
    for i, key in enumerate(replaced if len(replaced) == len(middle) else ()):
        if type(key) is int and middle[i].isdecimal() and str(int(middle[i])) == middle[i]:
            middle[i] = int(middle[i])
    return (*old[:head], *middle, *old[len(old) - tail :]), head, tail


def renamed_metadata(
    metadata: Mapping[str, str], names: Mapping[str, str], selected: Container[str]
) -> tuple[dict[str, str], frozenset[str]]:
    """Update the metadata of a nested checkpoint for renamed arrays.

    `names` maps each array's old name to its new name. A non-array value, such as a step count, is
    renamed like the arrays that are stored next to it, and so are torch's module versions.
    `selected` names the non-array values that `WeightMap.select` has kept. Returns the changed
    metadata entries, and the new names of the other non-array values, so that those stay excluded.
    """
    entries = {}
    if versions := read_versions(metadata):
        moves = _Moves((_split_name(old), new) for old, new in names.items())
        # If two modules get the same name, as when a wrapper is removed, the inner module wins.
        moved = {dotted(moves.apply(_split_name(name))): info for name, info in versions.items()}
        entries[VERSIONS_KEY] = json.dumps(moved, separators=(",", ":"))
    if TREE_KEY not in metadata:
        return entries, frozenset()
    tree = _read_tree(metadata, lambda name: ... if name in names else _MISSING)
    leaves = Flattened(tree).leaves
    arrays = {keys: dotted(keys) for keys, leaf in leaves if not is_plain(leaf)}
    moves = _Moves((keys, names.get(name, name)) for keys, name in arrays.items())
    root: dict[Any, Any] = {}
    excluded, sequence_types = {}, {}
    for keys, leaf in leaves:
        # A list of values and arrays becomes a single plain value once its arrays are removed.
        items = ((*keys, i) for i in range(len(leaf) if isinstance(leaf, list | tuple) else 0))
        if keys in arrays or dotted(keys) in selected or any(dotted(k) in selected for k in items):
            insert_leaf(root, moves.apply(keys), leaf)
        elif keys:
            excluded[moves.apply(keys)] = leaf
        for i in range(len(keys)):
            if (kind := type(reduce(getitem, keys[:i], tree))) is not dict:
                sequence_types[moves.apply(keys[:i])] = kind
    unselected = set()
    for keys, leaf in excluded.items():
        with suppress(ShapeError):  # an excluded value is dropped if its new name is in use
            insert_leaf(root, keys, leaf)
            unselected.add(dotted(keys))

    def restore_sequence(node: Any, keys: Keys) -> Any:
        """Turn a dict back into the list or tuple that it was, if its keys are still 0, 1, ..."""
        is_branch = isinstance(node, dict) and (node or not keys)
        if is_branch and keys in sequence_types and node.keys() == set(range(len(node))):
            return sequence_types[keys](node[i] for i in range(len(node)))
        return node

    entries[TREE_KEY] = split_tree(root, restore_sequence)[1][TREE_KEY]
    return entries, frozenset(unselected)

"""All of a tree but its arrays, as it is stored in the metadata, and so in users' files.

docs/formats.md defines both entries.
"""

import base64
import dataclasses
import enum
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from float_array._runtime.messages import quoted
from float_array.errors import DTypeError, FormatError, ShapeError
from float_array.sources.foreign.protocol import is_array
from float_array.weights.tree import (
    MAX_DEPTH,
    Flattened,
    Keys,
    dotted,
    is_plain,
    is_scalar,
    with_versions,
)

TREE_KEY = "float_array.tree"
VERSIONS_KEY = "float_array.versions"

_JSON = (str, int, float, type(None))
GONE: Any = object()

# The usual settings of a run, by module and class, and what is stored for each.
_SETTINGS: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("argparse", "Namespace"): vars,
    ("types", "SimpleNamespace"): vars,
    ("datetime", "date"): str,
    ("datetime", "timedelta"): str,
    ("numpy", "dtype"): str,
    ("torch", "dtype"): str,
    ("torch", "device"): str,
}


def simplified(node: Any, keys: Keys = ()) -> Any:
    """A setting as a plain value or a container, and anything else as it is."""
    if isinstance(node, (*_JSON, dict, list, tuple)) or is_array(node):
        return node
    for (module, name), simplify in _SETTINGS.items():
        if isinstance(node, getattr(sys.modules.get(module), name, ())):
            return simplify(node)
    match node:
        case os.PathLike():
            return os.fspath(node)
        case enum.Enum():
            return simplified(node.value)
        case set() | frozenset():
            return in_order(map(simplified, node))
        case deque():
            return list(node)
        case type() if issubclass(node, np.generic) or hasattr(node, "dtype"):  # JAX's have one
            return node.__name__
        case _ if dataclasses.is_dataclass(node) and not isinstance(node, type):
            return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return node


def in_order(members: Any) -> list[Any]:
    """The members of a set, in an order that is the same in every process."""
    return sorted(members, key=lambda x: (0, x) if isinstance(x, int | float) else (1, repr(x)))


def split_tree(
    tree: Any, opened: Callable[[Any, Keys], Any] = lambda node, _: node
) -> tuple[dict[str, Any], dict[str, str]]:
    """The tree's arrays by dotted name, and the metadata that holds all the rest."""
    states: dict[Keys, Any] = {}

    def stored(node: Any, keys: Keys) -> Any:
        node = simplified(opened(node, keys))
        if not isinstance(node, Mapping):
            return node
        states[keys] = node
        if all(isinstance(key, _JSON) for key in node):
            return node
        rekeyed = {_key(key, keys): value for key, value in node.items()}
        if len(rekeyed) < len(node):
            raise ShapeError(f"Two keys in {quoted(dotted(keys))} would be the same. Rename one.")
        return rekeyed

    flat = Flattened(tree, stored)
    nodes = (_node(x) if is_plain(x) else {"array": dotted(keys)} for keys, x in flat.leaves)
    structure = json.dumps(flat.rebuild(nodes, _container), separators=(",", ":"))
    return flat.arrays(), {TREE_KEY: structure, **versions_entry(states)}


def _key(key: Any, keys: Keys) -> Any:
    if isinstance(key, tuple):
        return tuple([_key(part, keys) for part in key])
    plain = key.item() if isinstance(key, np.generic) else simplified(key)
    if not is_scalar(plain):
        raise DTypeError(
            f"The key {key!r} in {quoted(dotted(keys))} is a {type(key).__name__}. "
            "Keys must be strings, numbers or tuples of those."
        )
    return plain


def _node(plain: Any) -> Any:
    if isinstance(plain, _JSON):
        return plain
    if isinstance(plain, bytes | bytearray):
        return {"bytes": base64.b64encode(plain).decode()}
    if isinstance(plain, Mapping):
        return {"dict": []}
    return {"list" if isinstance(plain, list) else "tuple": list(map(_node, plain))}


def _container(container: Any, items: list[tuple[Any, Any]]) -> Any:
    if isinstance(container, Mapping):
        return {"dict": [[_node(key), node] for key, node in items]}
    return {"list" if isinstance(container, list) else "tuple": [node for _, node in items]}


def versions_entry(states: Mapping[Keys, Any]) -> dict[str, str]:
    """The `_metadata` of torch's state dicts, unless every module loads the same without it."""
    versions, needed = {}, False
    for keys, state in states.items():
        noted = getattr(state, "_metadata", None)
        for module, notes in noted.items() if isinstance(noted, dict) else ():
            if isinstance(notes, dict):
                # load_state_dict(assign=True) leaves this in the dict that it was given.
                notes = {k: v for k, v in notes.items() if k != "assign_to_params_buffers"}
                versions[dotted((*keys, module) if module else keys)] = notes
                # All that version 2 of a batch norm says is that it has this tensor.
                counts = f"{module}.num_batches_tracked".removeprefix(".") in state
                needed |= notes not in ({}, {"version": 1 + counts})
    if not needed:
        return {}
    return {VERSIONS_KEY: json.dumps(versions, separators=(",", ":"), skipkeys=True, default=str)}


def versions_in(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    """What torch noted of each module, by its dotted name in the whole tree."""
    if VERSIONS_KEY not in metadata:
        return None
    try:
        return {name: {**notes} for name, notes in json.loads(metadata[VERSIONS_KEY]).items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise FormatError(
            f'The metadata "{VERSIONS_KEY}" does not describe modules. Delete that entry.'
        ) from None


def read_structure(metadata: Mapping[str, str], array_of: Callable[[str], Any]) -> Any:
    """The tree that the metadata describes, with `array_of(name)` for each array.

    One for which that gives GONE is left out of its dict, or leaves None in its list.
    """
    try:
        tree = _decoded(json.loads(metadata.get(TREE_KEY, '{"dict":[]}')), array_of, 0)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(
            f'The metadata "{TREE_KEY}" does not describe a tree ({error}). '
            "Delete that entry to nest the arrays by their dots."
        ) from None
    return {} if tree is GONE else tree


def _decoded(node: Any, array_of: Callable[[str], Any], depth: int) -> Any:
    if isinstance(node, _JSON):
        return node
    if depth > MAX_DEPTH + 1:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    ((kind, content),) = node.items()
    if kind == "bytes":
        return base64.b64decode(content, validate=True)
    if kind == "array":
        return array_of(content)
    if kind == "dict":
        pairs = [[_decoded(part, array_of, depth + 1) for part in pair] for pair in content]
        kept = {key: value for key, value in pairs if value is not GONE}
        return GONE if pairs and not kept else kept
    items = [_decoded(item, array_of, depth + 1) for item in content]
    if items and all(item is GONE for item in items):
        return GONE
    return {"list": list, "tuple": tuple}[kind](None if i is GONE else i for i in items)


def values_in(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The plain values of a stored tree by dotted name. A list of them is one value."""
    values: dict[str, Any] = {}
    room = 64 * len(metadata.get(TREE_KEY, "")) + (4 << 20)  # one long key starts many names
    for keys, leaf in Flattened(read_structure(metadata, lambda _: ...)).leaves:
        if is_plain(leaf) and (keys or leaf):
            name = dotted(keys)
            while name in values:  # as with the keys 0 and "0"
                name, room = name + "'", room - len(name)
            if (room := room - len(name)) < 0:
                raise FormatError(f'The names in the metadata "{TREE_KEY}" are too long.')
            values[name] = leaf
    return values


def build_tree(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> Any:
    """The inverse of `split_tree`. An array that the metadata lacks is placed by its dots."""
    unplaced = dict(arrays)
    tree = read_structure(metadata, lambda name: unplaced.pop(name, arrays.get(name, GONE)))
    for name, array in unplaced.items():
        _place(tree, name, array)
    if not (versions := versions_in(metadata)):
        return tree
    inside: dict[str, dict[str, Any]] = {module: {} for module in versions}
    for module, notes in versions.items():
        parts = module.split(".", MAX_DEPTH)
        for i in range(len(parts) + 1):
            inside.get(dotted(tuple(parts[:i])), {})[dotted(tuple(parts[i:]))] = notes

    def noted(node: Any, keys: Keys) -> Any:
        return with_versions(node, inside.get(dotted(keys))) if type(node) is dict else node

    flat = Flattened(tree, noted)
    return flat.rebuild(leaf for _, leaf in flat.leaves)


def _place(tree: Any, name: str, array: Any) -> None:
    *parents, last = name.split(".", MAX_DEPTH - 1)
    for part in parents:
        if isinstance(tree, dict):
            # A number that is a key already stays one.
            number = part.isdecimal() and len(part) < 20 and part not in tree and int(part) in tree
            tree = tree.setdefault(int(part) if number else part, {})
        elif isinstance(tree, list | tuple) and part.isdecimal() and int(part) < len(tree):
            tree = tree[int(part)]
        else:
            tree = None
    if not isinstance(tree, dict) or last in tree:
        raise no_place(name)
    tree[last] = array


def no_place(name: str) -> ShapeError:
    return ShapeError(
        f"{quoted(name)} has no place in the tree: its name, or the start of it, is taken by "
        "something else. Rename it."
    )

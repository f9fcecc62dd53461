"""Nested trees to and from dotted names.

The structure is stored as JSON under `TREE_KEY` in the metadata, and so in users' files. A node is
a number, string, boolean or null, or an object with one key: {"array": name}, {"list": [node]},
{"tuple": [node]} or {"dict": [[key, node]]}.
"""

import copy
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from float_array._runtime.text import quoted
from float_array.errors import DTypeError, FormatError, ShapeError

TREE_KEY = "float_array.tree"
MAX_DEPTH = 100

_PLAIN = (str, int, float, type(None))
_GONE: Any = object()


def _is_plain(node: Any) -> bool:
    # NumPy's float64 is a float too, and keeps its dtype only as an array.
    return isinstance(node, _PLAIN) and not isinstance(node, np.number)


def _dotted(path: tuple[str, ...]) -> str:
    name = ".".join(path)
    if len(path) > MAX_DEPTH:
        raise ShapeError(
            f"The tree is nested more than {MAX_DEPTH} deep at {quoted(name)}. "
            "Does it contain itself?"
        )
    return name


def map_arrays(node: Any, fn: Callable[[str, Any], Any], path: tuple[str, ...] = ()) -> Any:
    """A tree like `node`, with `fn(dotted name, leaf)` for each leaf that is not a plain value.

    Dicts, lists and tuples keep their classes. Any other mapping becomes a dict.
    """
    if _is_plain(node):
        return node
    name = _dotted(path)
    if isinstance(node, Mapping):
        # A copy keeps attributes too, such as the versions that torch notes on a state dict.
        mapped = copy.copy(node) if isinstance(node, dict) else {}
        for key, value in node.items():
            mapped[key] = map_arrays(value, fn, (*path, str(key)))
        return mapped
    if isinstance(node, list | tuple):
        items = [map_arrays(item, fn, (*path, str(i))) for i, item in enumerate(node)]
        return getattr(node, "_make", type(node))(items)
    return fn(name, node)


def flatten_tree(tree: Any) -> tuple[dict[str, Any], str]:
    """The tree's arrays by dotted name, and the JSON that holds all the rest."""
    arrays: dict[str, Any] = {}

    def encode(node: Any, path: tuple[str, ...]) -> Any:
        if _is_plain(node):
            return node
        name = _dotted(path)
        if isinstance(node, Mapping):
            for key in node:
                if not isinstance(key, _PLAIN):
                    raise DTypeError(
                        f"The key {key!r} in {quoted(name)} is a {type(key).__name__}. "
                        "Keys must be strings or numbers."
                    )
            return {"dict": [[k, encode(v, (*path, str(k)))] for k, v in node.items()]}
        if isinstance(node, list | tuple):
            items = [encode(item, (*path, str(i))) for i, item in enumerate(node)]
            return {"list" if isinstance(node, list) else "tuple": items}
        if name in arrays:
            raise ShapeError(f"Two arrays of the tree would both be {quoted(name)}. Rename one.")
        arrays[name] = node
        return {"array": name}

    return arrays, json.dumps(encode(tree, ()), separators=(",", ":"))


def build_tree(arrays: Mapping[str, Any], structure: str | None) -> Any:
    """The inverse of `flatten_tree`.

    An array that the structure does not name is placed by its dots. One that it names, but that
    is gone, is left out of its dict, or leaves None in its list.
    """
    unplaced = dict(arrays)

    def decode(node: Any, depth: int) -> Any:
        if isinstance(node, _PLAIN):
            return node
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        ((kind, content),) = node.items()
        if kind == "array":
            unplaced.pop(content, None)
            return arrays.get(content, _GONE)
        if kind == "dict":
            pairs = [(key, decode(value, depth + 1)) for key, value in content]
            kept = {key: value for key, value in pairs if value is not _GONE}
            return _GONE if pairs and not kept else kept
        items = [decode(item, depth + 1) for item in content]
        if items and all(item is _GONE for item in items):
            return _GONE
        return {"list": list, "tuple": tuple}[kind](None if i is _GONE else i for i in items)

    try:
        tree = _GONE if structure is None else decode(json.loads(structure), 0)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(
            f'The metadata "{TREE_KEY}" does not describe a tree ({error}). '
            "Delete that entry to nest the arrays by their dots."
        ) from None
    if tree is _GONE:
        tree = {}
    for name, array in unplaced.items():
        _place(tree, name, array)
    return tree


def _place(tree: Any, name: str, array: Any) -> None:
    *parents, last = name.split(".", MAX_DEPTH - 1)
    for part in parents:
        if isinstance(tree, dict):
            tree = tree.setdefault(part, {})
        elif isinstance(tree, list | tuple) and part.isdecimal() and int(part) < len(tree):
            tree = tree[int(part)]
        else:
            tree = None
    if not isinstance(tree, dict) or last in tree:
        raise ShapeError(
            f"{quoted(name)} has no place in the tree: its name, or the start of it, is taken by "
            "something else. Rename it."
        )
    tree[last] = array

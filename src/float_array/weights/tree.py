"""Trees of nested dicts, lists and tuples: mapping over leaves, and inserting by key path."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from float_array._runtime.messages import quoted
from float_array.errors import ShapeError

MAX_DEPTH = 100

Keys: TypeAlias = tuple[Any, ...]  # a key path: the keys and list indices that lead to a node
Expand: TypeAlias = Callable[[Any, Keys], Any]
Join: TypeAlias = Callable[[Any, list[tuple[Any, Any]]], Any]

_SCALARS = (str, int, float, bytes, bytearray, type(None))


def is_scalar(node: Any) -> bool:
    """Return whether `node` is a Python number, a string, bytes or None."""
    # np.float64 is a subclass of float, but it keeps its dtype only if it is treated as an array.
    return isinstance(node, _SCALARS) and not isinstance(node, np.number)


def is_plain(node: Any) -> bool:
    """Return whether `node` is a plain value: a scalar, a list or tuple of scalars, or `{}`.

    Plain values are stored in a checkpoint's metadata, and not as arrays.
    """
    if isinstance(node, list | tuple):
        return all(map(is_scalar, node))
    return not node if isinstance(node, Mapping) else is_scalar(node)


def dotted(keys: Keys) -> str:
    """Return the name for a key path, such as "layers.0.weight"."""
    return ".".join(map(str, keys))


def container_like(container: Any, items: list[tuple[Any, Any]]) -> Any:
    """Return a container of the same class with new items. A non-dict mapping becomes a dict."""
    if not isinstance(container, Mapping):
        return getattr(container, "_make", type(container))([item for _, item in items])
    if not isinstance(container, dict):
        # Only torch reads module versions. JAX would see their OrderedDict as a different pytree.
        for_torch = any(type(item).__module__ == "torch" for _, item in items)
        return with_versions(dict(items), for_torch and getattr(container, "_metadata", None))
    new = copy.copy(container)  # this also keeps attributes, such as torch's `_metadata`
    for key, item in items:
        new[key] = item
    return new


def with_versions(state: dict[Any, Any], versions: Any) -> dict[Any, Any]:
    """Attach module versions to a state dict, as the `_metadata` attribute that torch reads.

    If `versions` is not a dict, `state` is returned unchanged.
    """
    if not isinstance(versions, dict):
        return state
    state_dict = OrderedDict(state)
    vars(state_dict)["_metadata"] = versions
    return state_dict


def tree_map(
    fn: Callable[[Keys, Any], Any],
    tree: Any,
    expand: Expand | None = None,
    join: Join = container_like,
    keys: Keys = (),
) -> Any:
    """Return a tree like `tree`, with each leaf replaced by `fn(keys, leaf)`.

    A leaf is a plain value (see `is_plain`), or anything that is not a mapping, list or tuple.
    `expand(node, keys)` may replace any node before it is examined, for example to turn a dataclass
    into a dict. `join(container, items)` builds each new container from its (key, value) pairs.
    """
    node = tree if expand is None else expand(tree, keys)
    if not isinstance(node, Mapping | list | tuple) or is_plain(node):
        return fn(keys, node)
    if len(keys) > MAX_DEPTH:
        raise ShapeError(
            f"The tree is nested more than {MAX_DEPTH} deep at {quoted(dotted(keys))}. "
            "Does it contain itself?"
        )
    items = node.items() if isinstance(node, Mapping) else enumerate(node)
    return join(node, [(key, tree_map(fn, x, expand, join, (*keys, key))) for key, x in items])


class Flattened:
    """The leaves of a tree with their key paths, for code that needs all of them before it maps.

    `expand` is passed to `tree_map`.
    """

    def __init__(self, tree: Any, expand: Expand | None = None) -> None:
        self.leaves: list[tuple[Keys, Any]] = []
        # In the skeleton, a leaf is None, and a container is the pair (container, items).
        self._skeleton = tree_map(lambda *x: self.leaves.append(x), tree, expand, lambda *x: x)

    def arrays(self) -> dict[str, Any]:
        """Return the leaves that are not plain values, by dotted name."""
        arrays = {}
        for keys, leaf in self.leaves:
            if is_plain(leaf):
                continue
            if (name := dotted(keys)) in arrays:
                raise ShapeError(f"Two arrays of the tree are named {quoted(name)}. Rename one.")
            arrays[name] = leaf
        return arrays

    def rebuild(self, leaves: Iterable[Any], join: Join = container_like) -> Any:
        """Return the tree with new leaves, in order. `join` is as for `tree_map`."""
        return _fill(self._skeleton, iter(leaves).__next__, join)


def _fill(skeleton: Any, next_leaf: Callable[[], Any], join: Join) -> Any:
    if skeleton is None:
        return next_leaf()
    container, items = skeleton
    return join(container, [(key, _fill(child, next_leaf, join)) for key, child in items])


def _child_dict(node: Any, key: Any) -> Any:
    """Return `node[key]`, adding a dict there if it is missing, or None if a leaf is in the way."""
    if not isinstance(node, dict) or (key in node and is_plain(node[key])):
        return None
    return node.setdefault(key, {})


def insert_leaf(
    tree: Any, keys: Keys, leaf: Any, descend: Callable[[Any, Any], Any] = _child_dict
) -> None:
    """Add a leaf to a tree at the key path `keys`, creating the dicts that lead to it.

    `descend(node, key)` returns the next container on the path, or None if there can be none.
    Raises ShapeError if the path, or a prefix of it, already leads to something else.
    """
    parent = reduce(descend, keys[:-1], tree)
    if not keys or not isinstance(parent, dict) or keys[-1] in parent:
        raise ShapeError(
            f"{quoted(dotted(keys))} has no place in the tree: that name, or a prefix of it, is "
            "already used by something else. Rename it."
        )
    parent[keys[-1]] = leaf

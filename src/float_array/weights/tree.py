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
    """Return a dict, list or tuple of the class of `container`, with the (key, value) `items`.

    A mapping that is not a dict becomes a dict.
    """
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
    """Return a state dict with `versions` attached as its `_metadata` attribute.

    torch keeps the version number of each module's class there, and `load_state_dict` uses it to
    upgrade old checkpoints. If `versions` is not a dict, `state` is returned unchanged.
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
    """Return a copy of nested dicts, lists and tuples, with each leaf replaced by `fn(keys, leaf)`.

    `keys` is the tuple of keys and indices that leads to the leaf. A list or tuple of only scalars
    counts as one leaf, and so does an empty dict. `expand(node, keys)` may replace any node before
    it is examined, for example to turn a dataclass into a dict. `join(container, items)` builds
    each new container from its (key, value) pairs.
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
    """Nested dicts, lists and tuples as a flat list of leaves, from which they can be rebuilt.

    `leaves` has each leaf after the tuple of keys that leads to it. `expand(node, keys)` may
    replace any node before it is examined, for example to turn a dataclass into a dict.
    """

    def __init__(self, tree: Any, expand: Expand | None = None) -> None:
        self.leaves: list[tuple[Keys, Any]] = []
        # In the skeleton, a leaf is None, and a container is the pair (container, items).
        self._skeleton = tree_map(lambda *x: self.leaves.append(x), tree, expand, lambda *x: x)

    def arrays(self) -> dict[str, Any]:
        """Return the array leaves by dotted name, skipping values such as numbers and strings."""
        arrays = {}
        for keys, leaf in self.leaves:
            if is_plain(leaf):
                continue
            if (name := dotted(keys)) in arrays:
                raise ShapeError(f"Two arrays of the tree are named {quoted(name)}. Rename one.")
            arrays[name] = leaf
        return arrays

    def rebuild(self, leaves: Iterable[Any], join: Join = container_like) -> Any:
        """Return the original nested containers, with `leaves` in place of the old leaves.

        `join(container, items)` builds each new container from its (key, value) pairs.
        """
        return _fill(self._skeleton, iter(leaves).__next__, join)


def _fill(skeleton: Any, next_leaf: Callable[[], Any], join: Join) -> Any:
    if skeleton is None:
        return next_leaf()
    container, items = skeleton
    return join(container, [(key, _fill(child, next_leaf, join)) for key, child in items])


def _child_dict(node: Any, key: Any) -> Any:
    """Return `node[key]`, first adding an empty dict there if the key is missing.

    Returns None if `node` is not a dict, or if the key holds a value such as a number or a string.
    """
    if not isinstance(node, dict) or (key in node and is_plain(node[key])):
        return None
    return node.setdefault(key, {})


def insert_leaf(
    tree: Any, keys: Keys, leaf: Any, descend: Callable[[Any, Any], Any] = _child_dict
) -> None:
    """Set `tree[keys[0]][keys[1]]...` to `leaf`, creating any missing dicts on the way.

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

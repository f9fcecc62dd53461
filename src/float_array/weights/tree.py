"""Trees of dicts, lists and tuples: their leaves, and the way back."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from float_array._runtime.messages import quoted
from float_array.errors import ShapeError

MAX_DEPTH = 100

Keys: TypeAlias = tuple[Any, ...]  # the way from the root to a node
Join: TypeAlias = Callable[[Any, list[tuple[Any, Any]]], Any]

_SCALARS = (str, int, float, bytes, bytearray, type(None))


def is_scalar(node: Any) -> bool:
    # NumPy's float64 is a float too, and keeps its dtype only as an array.
    return isinstance(node, _SCALARS) and not isinstance(node, np.number)


def is_plain(node: Any) -> bool:
    """Whether it is a number, text, bytes or None, a list or tuple of those, or an empty dict."""
    if isinstance(node, list | tuple):
        return all(map(is_scalar, node))
    return not node if isinstance(node, Mapping) else is_scalar(node)


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def like(container: Any, items: list[tuple[Any, Any]]) -> Any:
    """Dicts, lists and tuples keep their classes. Any other mapping becomes a dict."""
    if not isinstance(container, Mapping):
        return getattr(container, "_make", type(container))([item for _, item in items])
    if not isinstance(container, dict):
        # Only torch reads versions, and to JAX a dict that has them would be another kind of tree.
        for_torch = any(type(item).__module__ == "torch" for _, item in items)
        return with_versions(dict(items), for_torch and getattr(container, "_metadata", None))
    new = copy.copy(container)  # which keeps attributes too
    for key, item in items:
        new[key] = item
    return new


def with_versions(state: dict[Any, Any], versions: Any) -> dict[Any, Any]:
    """A state dict with its modules' versions, if it has any, where torch looks for them."""
    if not isinstance(versions, dict):
        return state
    noted = OrderedDict(state)
    vars(noted)["_metadata"] = versions
    return noted


class Flattened:
    """The leaves of a tree, in order: its plain values, and all else that is no container."""

    def __init__(self, tree: Any, opened: Callable[[Any, Keys], Any] | None = None) -> None:
        """`opened(node, keys)` may put something else in a node's place."""
        self.leaves: list[tuple[Keys, Any]] = []
        self._opened = opened
        self._outline = self._walk(tree, ())

    def _walk(self, node: Any, keys: Keys) -> Any:
        if self._opened is not None:
            node = self._opened(node, keys)
        if not isinstance(node, Mapping | list | tuple) or is_plain(node):
            self.leaves.append((keys, node))
            return None
        if len(keys) > MAX_DEPTH:
            raise ShapeError(
                f"The tree is nested more than {MAX_DEPTH} deep at {quoted(dotted(keys))}. "
                "Does it contain itself?"
            )
        items = node.items() if isinstance(node, Mapping) else enumerate(node)
        return node, [(key, self._walk(item, (*keys, key))) for key, item in items]

    def arrays(self) -> dict[str, Any]:
        """The leaves that are not plain, by dotted name."""
        found = {}
        for keys, leaf in self.leaves:
            if not is_plain(leaf):
                if (name := dotted(keys)) in found:
                    raise ShapeError(
                        f"Two arrays of the tree would both be {quoted(name)}. Rename one."
                    )
                found[name] = leaf
        return found

    def rebuild(self, leaves: Iterable[Any], join: Join = like) -> Any:
        """The tree with other leaves. `join(container, items)` makes each container."""
        return _rebuilt(self._outline, iter(leaves).__next__, join)


def _rebuilt(outline: Any, take: Callable[[], Any], join: Join) -> Any:
    if outline is None:
        return take()
    return join(outline[0], [(key, _rebuilt(inner, take, join)) for key, inner in outline[1]])

"""The arrays of a tree, converted all at once, with tied ones converted once."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from float_array._runtime.messages import prefix_errors
from float_array.arrays.base import asarray, source_of
from float_array.sources.base import Source
from float_array.weights.ties import map_distinct
from float_array.weights.tree import Flattened, Keys, dotted, is_plain
from float_array.weights.treedef import simplified
from float_array.weights.weight_map import WeightMap


class Leaf(NamedTuple):
    name: str
    source: Source  # which has arrived


def as_tree(x: Any) -> Any:
    """`x`, unless it is a lone plain value, which stands for an array as it does elsewhere."""
    return asarray(x) if x is None or isinstance(x, int | float | str | bytes | bytearray) else x


def convert_tree(
    tree: Any,
    convert: Callable[[list[Leaf]], Iterable[Any]],
    keep: Callable[[Any], bool] = lambda _: False,
    finish: Callable[[str, Any], Any] = lambda _, result: result,
) -> Any:
    """A tree like `tree`, of what `convert` gives for its distinct arrays once they are ready.

    `finish(name, result)` is then called under each name of an array, a kept one too.
    """
    flat = Flattened(as_tree(tree))
    weights = WeightMap()
    names: dict[int, str] = {}  # by the id of a leaf, which `flat` holds
    for keys, leaf in flat.leaves:
        if id(leaf) not in names and not keep(leaf) and not _is_setting(leaf):
            name = dotted(keys)
            with prefix_errors(name):
                name += f" ({len(names)})" * (name in weights)  # as for "a.b" beside {"a": {"b"}}
                names[id(leaf)], weights[name] = name, asarray(leaf)
    firsts = map_distinct(lambda name, _: name, weights.wait())
    leaves = {name: Leaf(name, source_of(weights[name])) for name in firsts.values()}
    results = dict(zip(leaves, convert(list(leaves.values())), strict=True))

    def result(keys: Keys, leaf: Any) -> Any:
        if id(leaf) in names:
            return finish(dotted(keys), results[firsts[names[id(leaf)]]])
        return finish(dotted(keys), leaf) if keep(leaf) else _passed(leaf)

    return flat.rebuild(result(*pair) for pair in flat.leaves)


def _is_setting(leaf: Any) -> bool:
    return all(is_plain(part) for _, part in Flattened(leaf, simplified).leaves)


def _passed(leaf: Any) -> Any:
    """The new tree shares no container with the old."""
    if isinstance(leaf, Mapping) and not isinstance(leaf, dict):
        return {}
    return copy.copy(leaf) if isinstance(leaf, list | dict) else leaf

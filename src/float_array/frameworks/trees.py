"""Converts all the arrays of a tree in one batch, and converts tied arrays only once."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from float_array._runtime.messages import prefix_errors
from float_array.arrays.base import asarray, source_of
from float_array.sources.base import Source
from float_array.weights.ties import map_distinct
from float_array.weights.tree import Flattened, Keys, dotted, is_plain
from float_array.weights.treedef import simplify_setting
from float_array.weights.weight_map import WeightMap


class Leaf(NamedTuple):
    """One array to convert to torch or JAX: its dotted name, and its source, which is ready."""

    name: str
    source: Source


def as_tree(x: Any) -> Any:
    """Return `x` unchanged, unless it is a bare scalar or bytes, which `asarray` converts.

    Inside a container such values are not converted. A bare string or None raises DTypeError.
    """
    return asarray(x) if x is None or isinstance(x, int | float | str | bytes | bytearray) else x


def convert_tree(
    tree: Any,
    convert: Callable[[list[Leaf]], Iterable[Any]],
    keep: Callable[[Any], bool] = lambda _: False,
    finish: Callable[[str, Any], Any] = lambda _, result: result,
) -> Any:
    """Convert all the arrays in nested containers with one call, and keep the nesting.

    Blocks until all the arrays are ready.

    Args:
        tree: An array, a weight map, or nested containers of arrays and plain values.
        convert: Is given the distinct arrays, and returns a result for each.
        keep: Returns true for a leaf that must not be converted.
        finish: Is called as `finish(name, result)` under every name of a converted or unconverted
            array, and returns the leaf of the new tree.
    """
    flat = Flattened(as_tree(tree))
    weights = WeightMap()
    names: dict[int, str] = {}  # by the id of each leaf, which `flat` keeps alive
    for keys, leaf in flat.leaves:
        if id(leaf) not in names and not keep(leaf) and not _has_no_arrays(leaf):
            name = dotted(keys)
            with prefix_errors(name):
                # Names can collide, as in {"a.b": x, "a": {"b": y}}.
                name += f" ({len(names)})" * (name in weights)
                names[id(leaf)], weights[name] = name, asarray(leaf)
    first_names = map_distinct(lambda name, _: name, weights.wait())
    leaves = {name: Leaf(name, source_of(weights[name])) for name in first_names.values()}
    results = dict(zip(leaves, convert(list(leaves.values())), strict=True))

    def result(keys: Keys, leaf: Any) -> Any:
        if id(leaf) in names:
            return finish(dotted(keys), results[first_names[names[id(leaf)]]])
        return finish(dotted(keys), leaf) if keep(leaf) else _copy_container(leaf)

    return flat.rebuild(result(*pair) for pair in flat.leaves)


def _has_no_arrays(leaf: Any) -> bool:
    return all(is_plain(part) for _, part in Flattened(leaf, simplify_setting).leaves)


def _copy_container(leaf: Any) -> Any:
    """Return a shallow copy of a list or dict that holds no arrays, or any other value as it is.

    The result of `to_torch` or `to_jax` then shares no such container with its argument.
    """
    if isinstance(leaf, Mapping) and not isinstance(leaf, dict):
        return {}
    return copy.copy(leaf) if isinstance(leaf, list | dict) else leaf

"""The arrays of a tree, converted all at once, with tied ones converted once."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from float_array._runtime.cell import join
from float_array._runtime.text import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.convert import asarray
from float_array.arrays.nested import Flattened, dotted, is_plain
from float_array.arrays.structure import simplified
from float_array.errors import DTypeError, ShapeError


class Leaf(NamedTuple):
    name: str
    array: BaseFloatArray


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which array of a tree an error is about."""
    try:
        yield
    except (DTypeError, ShapeError) as error:
        if not name or quoted(name) in str(error):
            raise
        raise type(error)(f"{quoted(name)}: {error}") from None


def as_tree(x: Any) -> Any:
    """`x`, unless it is a lone plain value, which stands for an array as it does elsewhere."""
    return asarray(x) if x is None or isinstance(x, int | float | str | bytes | bytearray) else x


def wait_for(arrays: Iterable[BaseFloatArray]) -> None:
    """Raises the first error to arrive."""
    cell = join(array._pending() for array in arrays)
    if cell is not None:
        cell.result()


def convert_tree(
    tree: Any,
    convert: Callable[[list[Leaf]], Iterable[Any]],
    keep: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """A tree like `tree`, of what `convert` gives for its distinct arrays once they are ready."""
    flat = Flattened(as_tree(tree))
    ties: dict[int, Hashable] = {}  # by the id of a leaf, which `flat` holds
    arrays = []  # held, since an identity may be an address
    leaves: dict[Hashable, Leaf] = {}
    for keys, leaf in flat.leaves:
        if id(leaf) not in ties and not keep(leaf) and not _is_setting(leaf):
            with naming(name := dotted(keys)):
                arrays.append(array := asarray(leaf))
            ties[id(leaf)] = array._identity()
            leaves.setdefault(ties[id(leaf)], Leaf(name, array))
    wait_for(leaf.array for leaf in leaves.values())
    concrete = [Leaf(name, array._concrete()) for name, array in leaves.values()]
    results = dict(zip(leaves, convert(concrete), strict=True))
    return flat.rebuild(
        results[ties[id(leaf)]] if id(leaf) in ties else _passed(leaf) for _, leaf in flat.leaves
    )


def _is_setting(leaf: Any) -> bool:
    return all(is_plain(part) for _, part in Flattened(leaf, simplified).leaves)


def _passed(leaf: Any) -> Any:
    """The new tree shares no container with the old."""
    if isinstance(leaf, Mapping) and not isinstance(leaf, dict):
        return {}
    return copy.copy(leaf) if isinstance(leaf, list | dict) else leaf

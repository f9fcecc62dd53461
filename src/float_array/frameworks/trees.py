"""The arrays of a tree, converted all at once, with tied ones converted once."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from float_array._runtime.cell import join
from float_array._runtime.text import quoted
from float_array.arrays.base import BaseFloatArray
from float_array.arrays.convert import asarray
from float_array.arrays.nested import map_arrays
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
    return asarray(x) if x is None or isinstance(x, int | float | str) else x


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
    tree = as_tree(tree)
    arrays: dict[int, tuple[Any, BaseFloatArray]] = {}  # holds each leaf, so that its id stays its
    leaves: dict[Hashable, Leaf] = {}

    def note(name: str, leaf: Any) -> Any:
        if keep(leaf):
            return leaf
        if id(leaf) not in arrays:
            with naming(name):
                arrays[id(leaf)] = leaf, asarray(leaf)
        array = arrays[id(leaf)][1]
        key = array._identity()
        leaves.setdefault(key, Leaf(name, array))
        return _Slot(key)

    slots = map_arrays(tree, note)
    wait_for(leaf.array for leaf in leaves.values())
    concrete = [Leaf(name, array._concrete()) for name, array in leaves.values()]
    results = dict(zip(leaves, convert(concrete), strict=True))
    return map_arrays(slots, lambda _, x: results[x.key] if isinstance(x, _Slot) else x)


class _Slot:
    def __init__(self, key: Hashable) -> None:
        self.key = key

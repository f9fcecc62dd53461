"""The steps that make a view. They can be checked now, and applied when there are values."""

from collections.abc import Callable
from functools import lru_cache
from operator import getitem, index
from typing import Any, TypeAlias

import numpy as np

from float_array.base.dtypes import NDArray, Shape

ViewOp: TypeAlias = Callable[[NDArray, Any], NDArray]
INDEX: ViewOp = getitem
RESHAPE: ViewOp = np.ndarray.reshape
TRANSPOSE: ViewOp = np.ndarray.transpose


def basic_key(key: Any) -> Any:
    """`key` in a form for which NumPy gives a view, and which nobody can change afterwards.

    None if it picks values by arrays or lists.
    """
    parts = key if type(key) is tuple else (key,)
    rest: tuple[Any, ...] = (...,)
    for part in parts:
        if type(part) is slice:
            start, stop, step = part.start, part.stop, part.step
            if (
                (start is None or type(start) is int)
                and (stop is None or type(stop) is int)
                and (step is None or type(step) is int)
            ):
                continue
        elif type(part) is int or part is None:
            continue
        elif part is ...:
            rest = ()
            continue
        return None if any(map(picks, parts)) else basic_key(tuple(map(_fixed, parts)))
    return parts + rest


def picks(part: Any) -> bool:
    """Whether this part of a key is a list or an array. A 0-d one of ours may be pending, so is."""
    return (
        isinstance(part, list | tuple | range)
        or bool(getattr(part, "ndim", 0))
        or hasattr(type(part), "_fa_source")
    )


def _fixed(part: Any) -> Any:
    if type(part) is slice:
        return slice(*[x if x is None else index(x) for x in (part.start, part.stop, part.step)])
    return part if part is None or part is ... else _position(part)


def _position(part: Any) -> int:
    if not isinstance(part, bool | np.bool_):
        try:
            return index(part)
        except TypeError:
            pass
    raise IndexError(
        f"An index is made of integers, slices, None, ..., and arrays or lists of integers or "
        f"booleans, not of {type(part).__name__}."
    )


@lru_cache(maxsize=1024)
def shape_proxy(shape: Shape) -> NDArray:
    """An ndarray of that shape with no memory: NumPy checks a step on it, and gives the shape."""
    return np.ndarray(shape, np.uint8, b"\0", strides=(0,) * len(shape))


def whole_numbers(given: tuple[Any, ...]) -> Shape:
    """A shape or axes, from `f(2, 3)` or `f([2, 3])`, as nobody can change them afterwards."""
    several = len(given) == 1 and getattr(given[0], "ndim", hasattr(given[0], "__len__"))
    return tuple(map(index, given[0] if several else given))

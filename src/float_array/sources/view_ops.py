"""The operations that make a view. They can be validated before the values are available."""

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
    """Normalize an index of integers, slices, None and `...` to a tuple that contains `...`.

    With `...`, NumPy returns a view even for a single element. Returns None for advanced indexing,
    which selects values by arrays or lists.
    """
    parts = key if type(key) is tuple else (key,)
    ellipsis: tuple[Any, ...] = (...,)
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
            ellipsis = ()
            continue
        if any(map(is_advanced_index, parts)):
            return None
        return basic_key(tuple(map(_immutable_part, parts)))
    return parts + ellipsis


def is_advanced_index(part: Any) -> bool:
    """Return whether one item of an index is a list or an array, which means advanced indexing.

    Our 0-d arrays also count, because they may be pending and so cannot be used as integers.
    """
    is_sequence = isinstance(part, list | tuple | range) or bool(getattr(part, "ndim", 0))
    return is_sequence or hasattr(type(part), "_fa_source")


def _immutable_part(part: Any) -> Any:
    if type(part) is slice:
        return slice(*[x if x is None else index(x) for x in (part.start, part.stop, part.step)])
    return part if part is None or part is ... else _as_int(part)


def _as_int(part: Any) -> int:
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
    """Return an ndarray of `shape` that uses no memory, for NumPy to validate a view on."""
    return np.ndarray(shape, np.uint8, b"\0", strides=(0,) * len(shape))


def as_int_tuple(args: tuple[Any, ...]) -> Shape:
    """Return a shape or axes as a tuple of ints, whether given as `f(2, 3)` or as `f([2, 3])`."""
    is_sequence = len(args) == 1 and getattr(args[0], "ndim", hasattr(args[0], "__len__"))
    return tuple(map(index, args[0] if is_sequence else args))

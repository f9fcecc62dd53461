"""The shapes and dtypes of results: NumPy 2's rules, with our errors."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape, is_extended, is_floating
from float_array.errors import DTypeError, ShapeError

Kind = DType | type  # a Python number's type stands for a number with no width of its own

_FLOAT32 = np.dtype(np.float32)


def broadcast(name: str, shapes: Sequence[Shape]) -> Shape:
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[axis] == 1:
                sizes[axis] = size
            elif size not in (1, sizes[axis]):
                shown = " and ".join(map(str, shapes))
                raise ShapeError(f"{name}() got shapes {shown}, which do not broadcast.")
    return tuple(sizes)


@lru_cache(maxsize=4096, typed=True)
def resolve(ufunc: np.ufunc, *kinds: Kind) -> tuple[DType, ...]:
    """The dtypes that `ufunc` would take these inputs in, and then those of its outputs."""
    narrow = [k for k in kinds if isinstance(k, np.dtype) and is_extended(k) and is_floating(k)]
    if narrow and ufunc is not np.ldexp:  # not every version of ml_dtypes keeps numbers weak
        kinds = tuple(narrow[0] if kind is int or kind is float else kind for kind in kinds)
    try:
        found: tuple[DType, ...] = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    except TypeError:
        shown = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
        raise DTypeError(
            f"{ufunc.__name__}() is not defined for {shown}. Convert with astype() first."
        ) from None
    return found


def promote(kinds: Iterable[Kind]) -> DType:
    """The dtype that holds them all. The first is a dtype."""
    found = reduce(lambda a, b: resolve(np.multiply, a, b)[-1], kinds)
    assert isinstance(found, np.dtype)
    return found


def accumulator(dtype: DType) -> DType:
    """The dtype to work in: float32 for the floats that are narrower."""
    return _FLOAT32 if dtype.itemsize < 4 and is_floating(dtype) else dtype


def number_as(number: Any, dtype: DType) -> NDArray:
    """A Python number as a 0-d array. Raises OverflowError for an integer that does not fit."""
    return np.array(float(number) if is_floating(dtype) else number, dtype)

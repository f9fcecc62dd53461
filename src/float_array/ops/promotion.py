"""Broadcasting and type promotion by NumPy 2's rules, raising this library's errors."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape, is_extended, is_floating
from float_array.errors import DTypeError, ShapeError

OperandType = DType | type  # int, float or complex means a Python number, which has no width

_FLOAT32 = np.dtype(np.float32)


def broadcast_shapes(name: str, shapes: Sequence[Shape]) -> Shape:
    """Return the shape that `shapes` broadcast to, or raise a ShapeError for the op `name`."""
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
def resolve_dtypes(ufunc: np.ufunc, *kinds: OperandType) -> tuple[DType, ...]:
    """Return the dtypes that `ufunc` casts these inputs to, followed by its output dtypes."""
    narrow = [k for k in kinds if isinstance(k, np.dtype) and is_extended(k) and is_floating(k)]
    # A Python number must not widen a narrow float, but in some versions of ml_dtypes it does.
    if narrow and ufunc is not np.ldexp:
        kinds = tuple(narrow[0] if kind is int or kind is float else kind for kind in kinds)
    try:
        result: tuple[DType, ...] = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    except TypeError:
        shown = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
        raise DTypeError(
            f"{ufunc.__name__}() is not defined for {shown}. Convert with astype() first."
        ) from None
    return result


def promote(kinds: Iterable[OperandType]) -> DType:
    """Return the common dtype of the operands. The first must be a dtype, not a Python type."""
    result = reduce(lambda a, b: resolve_dtypes(np.multiply, a, b)[-1], kinds)
    assert isinstance(result, np.dtype)
    return result


def accumulator(dtype: DType) -> DType:
    """Return the dtype to compute in: float32 for a narrower float, and otherwise `dtype`."""
    return _FLOAT32 if dtype.itemsize < 4 and is_floating(dtype) else dtype


def number_as(number: Any, dtype: DType) -> NDArray:
    """Return a Python number as a 0-d array. Raises OverflowError if an integer does not fit."""
    return np.array(float(number) if is_floating(dtype) else number, dtype)

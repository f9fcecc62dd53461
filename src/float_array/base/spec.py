"""`Spec`: the shape and dtype of an array, which are known before its values are."""

import operator
import sys
from dataclasses import dataclass
from math import prod
from typing import Any

from float_array._runtime.imports import stable_path
from float_array.base.dtypes import DType, Shape, as_dtype
from float_array.errors import ShapeError

MAX_RANK = 64  # NumPy's own limit


def as_shape(shape: Any) -> Shape:
    """Return a validated shape tuple from a sequence of sizes or one size. Raises ShapeError."""
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
    except TypeError:
        raise ShapeError(f"A shape is a tuple of whole numbers, not {shape!r}.") from None
    if sizes and min(sizes) < 0:
        raise ShapeError(f"Shape {sizes} has a negative size. Give every size in full.")
    if len(sizes) > MAX_RANK:
        raise ShapeError(f"A shape has at most {MAX_RANK} dimensions, not {len(sizes)}.")
    if prod(filter(None, sizes)) > sys.maxsize // 32:
        raise ShapeError(f"Shape {sizes} has more elements than can be addressed.")
    return sizes


@stable_path
@dataclass(frozen=True, init=False, repr=False, slots=True)
class Spec:
    """The shape and dtype of an array, without any values.

    A Spec is immutable and hashable. Use it to describe a result that has not been computed yet,
    as in `submit(fn, returns=Spec((32, 384)))`.

    Args:
        shape: A sequence of sizes, or one size for a one-dimensional array.
        dtype: A NumPy, torch or JAX dtype, or a name such as "bfloat16". It is stored as a NumPy
            dtype.

    Raises:
        ShapeError: A size is negative or is not an integer, or the shape is too large.
        DTypeError: The dtype is unknown, or is neither numeric nor boolean.
    """

    shape: Shape
    dtype: DType

    def __init__(self, shape: Any, dtype: Any = "float32") -> None:
        object.__setattr__(self, "shape", as_shape(shape))
        object.__setattr__(self, "dtype", as_dtype(dtype))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"


def as_spec(like: Any) -> Spec:
    """Return the Spec of an array. If `like` is already a Spec, return it unchanged."""
    if isinstance(like, Spec):
        return like
    if not (hasattr(like, "shape") and hasattr(like, "dtype")):
        raise ShapeError(f"Expected a Spec or an array, not {like!r}. Write Spec(shape, dtype).")
    return Spec(like.shape, like.dtype)

"""What is known of an array before its values are."""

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
    """A tuple of sizes from a sequence of them, or from one. Raises ShapeError."""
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
    """A shape and a dtype, which may be given as torch's or JAX's."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Any, dtype: Any = "float32") -> None:
        object.__setattr__(self, "shape", as_shape(shape))
        object.__setattr__(self, "dtype", as_dtype(dtype))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"


def as_spec(like: Any) -> Spec:
    """`like` itself, or the Spec of the array that it is."""
    if isinstance(like, Spec):
        return like
    if not (hasattr(like, "shape") and hasattr(like, "dtype")):
        raise ShapeError(f"Expected a Spec or an array, not {like!r}. Write Spec(shape, dtype).")
    return Spec(like.shape, like.dtype)

"""Python's numbers and sequences as ndarrays."""

from typing import Any

import numpy as np

from float_array.base.dtypes import DType, NDArray, as_dtype
from float_array.errors import DTypeError, ShapeError
from float_array.sources.foreign.from_tensor import from_exporter
from float_array.sources.materialize import values_of


def is_python_value(x: object) -> bool:
    """Whether `x` is a Python number or a sequence, and so has no dtype of its own."""
    is_builtin = isinstance(x, int | float | complex | list | tuple | range)
    return is_builtin and not isinstance(x, np.generic)


def from_python(x: Any, dtype: DType | None, *, keep_integers: bool) -> NDArray:
    """A new ndarray of Python values. A sequence of arrays keeps their dtype."""
    try:
        try:
            values: NDArray = np.array(x)
        except (TypeError, RuntimeError):  # torch gives NumPy no bfloat16 and no parameter
            values = np.array(x := _as_ndarrays(x))
    except ValueError:
        raise ShapeError("The nested sequences differ in length, so they form no array.") from None
    if values.dtype.kind == "O" and isinstance(x, int):
        raise DTypeError(f"{x} does not fit a 64-bit integer. Pass it as a float.")
    found = as_dtype(values.dtype)
    if dtype is not None:
        return values if dtype == found else np.array(x, dtype)
    first = x
    while isinstance(first, list | tuple | range) and first:
        first = first[0]
    if not is_python_value(first) or (keep_integers and found.kind in "iub"):
        return values
    return values.astype(np.complex64 if found.kind == "c" else np.float32)


def _as_ndarrays(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_as_ndarrays(item) for item in x]
    return values_of(from_exporter(x)) if hasattr(x, "__dlpack__") else x

"""Python numbers and nested sequences are copied into new ndarrays."""

from typing import Any

import numpy as np

from float_array.base.dtypes import DType, NDArray, as_dtype
from float_array.errors import DTypeError, ShapeError
from float_array.sources.foreign.from_tensor import from_tensor
from float_array.sources.materialize import values_of


def is_python_value(x: object) -> bool:
    """Return whether `x` is a Python number, list, tuple or range, none of which has a dtype."""
    is_builtin = isinstance(x, int | float | complex | list | tuple | range)
    return is_builtin and not isinstance(x, np.generic)


def from_python(x: Any, dtype: DType | None, *, keep_integers: bool) -> NDArray:
    """Copy a Python number or a nested sequence into a new ndarray.

    Without a `dtype`, a sequence of arrays keeps their dtype, and Python numbers become float32 or
    complex64. With `keep_integers`, integers and booleans are not converted to floats.
    """
    try:
        try:
            values: NDArray = np.array(x)
        # NumPy cannot convert a bfloat16 tensor or a parameter.
        except (TypeError, RuntimeError):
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
    return values_of(from_tensor(x)) if hasattr(x, "__dlpack__") else x

"""From anything array-like to one of our arrays, by the cheapest faithful way."""

from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray, Handle, checked_values
from float_array.arrays.external import ExternalFloatArray, borrow
from float_array.arrays.owned import own
from float_array.arrays.protocol import FloatArray, is_float_array
from float_array.arrays.spec import as_shape
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.dtypes import DType, NDArray, as_dtype
from float_array.kernels.memory import copy_of, is_usable


class ProtocolArray(Handle):
    """A third party's array, which has the protocol and nothing else."""

    def __init__(self, source: FloatArray) -> None:
        self._source = source
        self._shape, self._dtype = as_shape(source.shape), as_dtype(source.dtype)

    def _read(self) -> NDArray:
        return checked_values(self._source, self._source.data())


def asarray(x: Any) -> BaseFloatArray:
    """`x` as one of our arrays. Never waits.

    Borrows the memory of ndarrays, buffers, torch tensors (on a GPU too), JAX and Arrow arrays,
    and whatever has DLPack or the array interface. Copies Python values, and memory that is
    misaligned or byte-swapped. Python floats become float32. Raises DTypeError for what has no
    faithful form: sparse, meta, quantized, masked, with nulls, or of objects.
    """
    if isinstance(x, BaseFloatArray):
        return x
    if isinstance(x, np.generic):
        as_dtype(x.dtype)
        return own(np.array(x))
    if is_python_value(x):
        return own(from_python(x, None, keep_integers=True))
    if is_float_array(x):
        return ProtocolArray(x)
    if isinstance(x, np.ndarray):
        return from_buffer(x)
    from float_array.arrays.foreign import from_foreign  # which builds on this module

    return from_foreign(x)


def from_buffer(source: Any) -> BaseFloatArray:
    """An ndarray or a buffer, borrowed if it is aligned and native-endian, and else copied."""
    values, frozen = borrow(source, None, None)
    return from_memory(values, frozen=frozen)


def from_memory(values: NDArray, *, frozen: bool) -> BaseFloatArray:
    """The same, for an ndarray whose owner has said whether it can change."""
    return ExternalFloatArray(values, frozen=frozen) if is_usable(values) else own(copy_of(values))


def is_array(x: object) -> bool:
    """Whether `x` is an array of some library, as against a container or a plain value."""
    kind = type(x)
    return (
        any(hasattr(kind, name) for name in ("__array__", "__dlpack__", "__array_interface__"))
        or is_float_array(x)
        or "__array_interface__" in getattr(x, "__dict__", ())
    )


def is_python_value(x: object) -> bool:
    """Whether `x` is a Python number or a sequence, and so has no dtype of its own."""
    return isinstance(x, int | float | complex | list | tuple | range) and not isinstance(
        x, np.generic
    )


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
    # Not data(), which would drop a gradient of ours without a word.
    return x if is_python_value(x) else np.asarray(asarray(x))

"""Converts anything array-like to a source, without a copy where that is possible.

Python numbers and nested sequences are copied into new ndarrays.
"""

from typing import Any

import numpy as np

from float_array.base.dtypes import DType, NDArray, as_dtype, is_supported
from float_array.base.spec import Spec
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import copy_of, is_aligned_native
from float_array.sources.base import Source, owned
from float_array.sources.callback import from_sliceable
from float_array.sources.foreign import dlpack, native
from float_array.sources.foreign.buffers import from_buffer
from float_array.sources.foreign.from_tensor import from_tensor, is_from, is_from_arrow
from float_array.sources.foreign.protocol import ProtocolSource, is_float_array
from float_array.sources.materialize import snapshot, values_of


def as_source(x: Any) -> Source:
    """Return a source for an array-like object, without blocking.

    Raises DTypeError if converting it would lose information, such as a mask or null values.
    """
    if isinstance(x, np.generic):
        as_dtype(x.dtype)
        return owned(np.array(x))
    if is_python_value(x):
        return owned(from_python(x, None, keep_integers=True))
    if hasattr(type(x), "_fa_source"):  # a BaseFloatArray, which this layer cannot import
        source: Source = x._fa_source
        return source
    if hasattr(type(x), native.METHOD):
        return native.import_capsule(x.__float_array__())
    if is_float_array(x):
        return ProtocolSource(x, frozen=False)
    if isinstance(x, np.ndarray):
        return from_buffer(x)
    if hasattr(type(x), "todense"):
        raise DTypeError(f"A sparse {type(x).__name__} is not supported. Pass x.todense().")
    if type(x).__name__ == "PyCapsule":
        if native.is_capsule(x):
            return native.import_capsule(x)
        return from_buffer(dlpack.import_array(dlpack.Capsule(x)))
    _check_no_nulls(x)
    if hasattr(x, "__dlpack__") or is_from_arrow(x) or is_from(x, "jax", "Array"):
        return from_tensor(x)
    if (interface := getattr(x, "__array_interface__", None)) is not None:
        if interface.get("mask") is not None:  # NumPy would ignore it
            raise DTypeError(f"A masked {type(x).__name__} is not supported. Fill the mask.")
    elif hasattr(x, "__array__") and hasattr(x, "chunks") and hasattr(x, "shape"):
        # Converting an array of h5py, zarr or Dask would read or compute it all.
        return from_sliceable(x, None, frozen=False)
    elif not (hasattr(x, "__array__") or hasattr(x, "__array_struct__")):
        return _from_bytes(x)
    return from_buffer(np.asanyarray(x))


def _check_no_nulls(x: Any) -> None:
    """Raise DTypeError if a pandas or polars object has nulls.

    Those libraries would silently convert a null to NaN, and a column of integers to floats.
    """
    library, count = str(type(x).__module__).partition(".")[0], 0
    if library in ("pandas", "polars"):
        columns = [x]
        if hasattr(type(x), "columns"):
            columns = [c for _, c in x.items()] if library == "pandas" else x
        for column in columns:
            if library == "polars":
                count += column.null_count()
            elif not isinstance(getattr(column, "dtype", np.dtype(int)), np.dtype):
                count += int(column.isna().sum())
    if count:
        raise DTypeError(
            f"The {type(x).__name__} has nulls ({count:,}), which are not supported. "
            "Fill them with a value, or drop them."
        )


def _from_bytes(x: Any) -> Source:
    if not str(type(x).__module__).startswith("_cffi_backend"):
        try:
            memoryview(x).release()
        except TypeError:
            is_module = hasattr(x, "state_dict")
            advice = "its state_dict()" if is_module else "an array, a buffer or numbers"
            raise DTypeError(f"{type(x).__name__} is not an array. Pass {advice}.") from None
    return from_buffer(x)


def accept_result(spec: Spec, prefix: str, promised_by: str, result: Any) -> Source:
    """Return `result` as a frozen source, after checking it against the shape and dtype in `spec`.

    `result` is what a user's function or a future produced. A mismatch raises ShapeError or
    DTypeError. `prefix` and `promised_by` are for that message, such as "embed() returned" and
    "submit()".
    """
    source: Source
    if type(result) is np.ndarray and is_supported(result.dtype):
        source = owned(result.view() if is_aligned_native(result) else copy_of(result))
    else:
        try:
            # Python numbers have no dtype, so they take the promised one.
            if is_python_value(result):
                values = from_python(result, None, keep_integers=True)
                if np.can_cast(values.dtype, spec.dtype, "same_kind"):
                    values = from_python(result, spec.dtype, keep_integers=True)
                source = owned(values)
            else:
                source = snapshot(as_source(result))
        except DTypeError as error:
            raise DTypeError(
                f"{prefix} {type(result).__name__}, but {promised_by} promised an array of shape "
                f"{spec.shape}. {error}"
            ) from None
    if source.shape != spec.shape:
        raise ShapeError(f"{prefix} shape {source.shape}, but {promised_by} promised {spec.shape}.")
    if source.dtype != spec.dtype:
        raise DTypeError(
            f"{prefix} dtype {source.dtype}, but {promised_by} promised {spec.dtype}. "
            "Values are not cast automatically, so make the two dtypes match."
        )
    return source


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
        except (TypeError, RuntimeError):  # NumPy cannot convert a bfloat16 tensor or a parameter
            values = np.array(x := _as_ndarrays(x))
        if values.dtype.kind == "O":  # NumPy does not know the C protocol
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
    if hasattr(type(x), native.METHOD) and not hasattr(x, "__dlpack__"):
        return values_of(as_source(x))
    return values_of(from_tensor(x)) if hasattr(x, "__dlpack__") else x

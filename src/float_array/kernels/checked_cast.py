"""Rounding to a narrower floating-point type, with no value silently lost."""

from functools import cache
from math import frexp, ldexp
from typing import Any

import numpy as np

from float_array._runtime.messages import quoted
from float_array.base.dtypes import DType, NDArray, as_dtype, is_extended, is_floating
from float_array.errors import DTypeError, RangeError
from float_array.kernels.casts import cast_block, cast_block_numpy
from float_array.kernels.copy import write_out
from float_array.kernels.native import bindings


def floating_dtype(dtype: Any, caller: str) -> DType:
    found = as_dtype(dtype)
    if not is_floating(found):
        raise DTypeError(
            f'{caller} rounds to a floating-point type, such as "bfloat16", and {found} is none.'
        )
    return found


def widen(values: NDArray) -> NDArray:
    """Floating-point values in at least float32, where NumPy is quick; any others as they are."""
    narrow = values.itemsize < 4 and is_floating(values.dtype)
    return cast_block(values, np.dtype(np.float32)) if narrow else values


def checked_cast(values: NDArray, dtype: DType, name: str, out: NDArray | None = None) -> NDArray:
    """A block of the tensor `name`, rounded once. Raises RangeError for what `dtype` lacks.

    The result is `out`, if that is given. It has the same shape, and does not overlap `values`.
    """
    if (result := bindings.cast(values, dtype, out)) is not None:
        return result
    return write_out(_rounded_in_numpy(values, dtype, name), out)


def _rounded_in_numpy(values: NDArray, dtype: DType, name: str) -> NDArray:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        if dtype.kind != "c" and np.can_cast(values.dtype, dtype) and dtype.itemsize >= 4:
            return cast_block_numpy(values, dtype)
        values = widen(values)
        result = cast_block_numpy(values, dtype)
        if dtype.kind == "c":
            lost = np.isfinite(values) & ~np.isfinite(result)
        else:
            least, most, limit = _range(dtype)
            if least <= values.min() and values.max() <= most:  # not so if any is NaN
                return result
            back = widen(result)
            # Without an infinity, a type gives NaN or its largest value for what is too large.
            lost = np.where(
                np.isfinite(values),
                ~np.isfinite(back) | (np.abs(values) > limit),
                (back != values) & ~(np.isnan(back) & np.isnan(values)),
            )
    if lost.any():
        raise out_of_range(name, f"holds {values[lost][0]:.9g}", dtype)
    return result


def out_of_range(name: str, what: str, dtype: DType) -> RangeError:
    least, most, _ = _range(dtype)
    return RangeError(
        f"{quoted(name)} {what}, which overflows {dtype}, whose values go from {least:.6g} to "
        f"{most:.6g}. Choose a wider type, or clip that tensor or leave it out."
    )


@cache
def _range(dtype: DType) -> tuple[np.float64, np.float64, np.float64]:
    """The least and greatest finite values, and the size above which none is the nearest."""
    if is_extended(dtype):
        import ml_dtypes

        info = ml_dtypes.finfo(dtype)
    else:
        info = np.finfo(dtype)
    most = float(info.max)
    half_step = ldexp(1, frexp(most)[1] - info.nmant - 2)
    return np.float64(info.min), np.float64(most), np.float64(most + half_step)

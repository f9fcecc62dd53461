"""Checked casts raise RangeError for a value that the new dtype cannot represent."""

from functools import cache
from math import frexp, ldexp
from typing import Any

import numpy as np

from float_array._runtime.messages import quoted
from float_array.base.dtypes import DType, NDArray, as_dtype, float_info, is_floating
from float_array.errors import DTypeError, RangeError
from float_array.kernels.casts import cast_block, cast_block_numpy
from float_array.kernels.copy import write_out
from float_array.kernels.native import bindings


def floating_dtype(dtype: Any, caller: str) -> DType:
    """Return `dtype` as a floating-point NumPy dtype, or raise a DTypeError that names `caller`."""
    found = as_dtype(dtype)
    if not is_floating(found):
        raise DTypeError(f'{caller} needs a floating-point type, such as "bfloat16", not {found}.')
    return found


def widen(values: NDArray) -> NDArray:
    """Return 8- and 16-bit floats as float32, where NumPy is fast, and other arrays unchanged."""
    narrow = values.itemsize < 4 and is_floating(values.dtype)
    return cast_block(values, np.dtype(np.float32)) if narrow else values


def checked_cast(values: NDArray, dtype: DType, name: str, out: NDArray | None = None) -> NDArray:
    """Return a block of the tensor `name` converted to `dtype`, with each value rounded once.

    Raises RangeError if `dtype` cannot represent a value. If `out` is given, the result is written
    there and `out` is returned. It must have the shape of `values`, and must not overlap it.
    """
    if (result := bindings.cast(values, dtype, out)) is not None:
        return result
    return write_out(_checked_cast_numpy(values, dtype, name), out)


def _checked_cast_numpy(values: NDArray, dtype: DType, name: str) -> NDArray:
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
            lowest, highest, limit = _finite_range(dtype)
            if lowest <= values.min() and values.max() <= highest:  # false if any value is NaN
                return result
            rounded = widen(result)
            # A dtype that has no infinity turns an overflow into NaN or into its largest value.
            lost = np.where(
                np.isfinite(values),
                ~np.isfinite(rounded) | (np.abs(values) > limit),
                (rounded != values) & ~(np.isnan(rounded) & np.isnan(values)),
            )
    if lost.any():
        raise out_of_range(name, f"holds {values[lost][0]:.9g}", dtype)
    return result


def out_of_range(name: str, what: str, dtype: DType) -> RangeError:
    """Return the RangeError for a tensor that overflows `dtype`. `what` names the bad value."""
    lowest, highest, _ = _finite_range(dtype)
    return RangeError(
        f"{quoted(name)} {what}, which overflows {dtype}, whose values go from {lowest:.6g} to "
        f"{highest:.6g}. Choose a wider type, or clip that tensor or leave it out."
    )


@cache
def _finite_range(dtype: DType) -> tuple[np.float64, np.float64, np.float64]:
    """Return a dtype's lowest and highest finite values, and the magnitude where it overflows."""
    info = float_info(dtype)
    highest = float(info.max)
    half_step = ldexp(1, frexp(highest)[1] - info.nmant - 2)
    return np.float64(info.min), np.float64(highest), np.float64(highest + half_step)

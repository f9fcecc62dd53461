"""Fast conversion of blocks to another dtype, with floating-point values rounded only once.

`cast_block` overflows silently, as NumPy does. `checked_cast` raises RangeError instead.
"""

from functools import cache
from math import frexp, ldexp
from typing import Any

import numpy as np

from float_array._runtime.messages import quoted
from float_array.base.dtypes import DType, NDArray, as_dtype, float_info, is_extended, is_floating
from float_array.errors import DTypeError, RangeError
from float_array.kernels.copy import write_out
from float_array.kernels.native import bindings

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)

# Below this many elements, one NumPy call is faster than the several calls of our conversions.
_MIN_SIZE = 4096

_HALF_OVERFLOWS = 65520  # halfway from the largest float16 to the next power of two


def cast_block(values: NDArray, dtype: DType, out: NDArray | None = None) -> NDArray:
    """Return `values.astype(dtype, copy=False)`, without ever rounding a value twice.

    If `out` is given, the result is written there and `out` is returned. It must have the shape of
    `values`, and must not overlap it.
    """
    if values.size >= _MIN_SIZE and (result := bindings.cast(values, dtype, out)) is not None:
        return result
    return write_out(cast_block_numpy(values, dtype), out)


def cast_block_numpy(values: NDArray, dtype: DType) -> NDArray:
    """Return `values` converted to `dtype`. This is the NumPy fallback of `cast_block`."""
    source = values.dtype
    if source == dtype:
        return values
    if not (is_floating(source) and is_floating(dtype)):
        return values.astype(dtype)
    if source.itemsize == 1 or (source == _HALF and values.size >= _MIN_SIZE):
        codes = values.view(f"u{source.itemsize}")  # all in range, and "wrap" checks them least
        values = np.asarray(_decode_table(source).take(codes, mode="wrap"))
    elif source.itemsize == 2:
        values = values.astype(_SINGLE)
    elif source.itemsize > 4 and dtype.itemsize < 4 and (is_extended(dtype) or source.itemsize > 8):
        values = _round_to_odd(values)  # ml_dtypes 0.5 would round to float32 on the way
    if dtype == _HALF and values.dtype == _SINGLE and values.size >= _MIN_SIZE:
        return _to_half(values)
    return values.astype(dtype, copy=False)


@cache
def _decode_table(dtype: DType) -> NDArray:
    """Return a float32 lookup table with the exact value of each bit pattern of a narrow dtype."""
    with np.errstate(invalid="ignore"):
        codes = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}")
        return codes.view(dtype).astype(_SINGLE)


def _round_to_odd(values: NDArray) -> NDArray:
    """Return `values` as float32, rounded towards zero, with the last bit set if inexact.

    That bit keeps an inexact value from looking like a tie. So rounding the result to a narrower
    dtype gives the same bits as rounding `values` directly.
    """
    single = values.astype(_SINGLE)
    inexact, rounded_up = single != values, np.abs(single) > np.abs(values)
    bits = single.view(np.uint32)
    bits -= rounded_up
    bits |= inexact
    return single


def _to_half(values: NDArray) -> NDArray:
    """Convert float32 to float16 with vectorized operations. The bits match those of `astype`."""
    magnitude = np.abs(values)
    if not magnitude.max() < _HALF_OVERFLOWS:  # also true for NaN
        return values.astype(_HALF)
    # Adding a number 2**13 times as large makes the processor round to float16's precision. That
    # number's low bits hold float16's exponent, so the low 16 bits of the sum are the answer.
    min_exponent = 127 - 14  # the exponent of the smallest normal float16, as float32 stores it
    addend = magnitude.view(np.int32) >> 23
    np.clip(addend, np.int32(min_exponent), np.int32(255), out=addend)
    addend *= (1 << 23) + (1 << 10)
    addend += (13 << 23) - (min_exponent << 10)
    magnitude += addend.view(_SINGLE)
    half = magnitude.view(np.uint32).astype(np.uint16)
    signs = (values.view(np.int32) < 0).astype(np.uint16)
    signs <<= 15
    half |= signs
    result: NDArray = half.view(_HALF)
    return result


def floating_dtype(dtype: Any, caller: str) -> DType:
    """Return `dtype` as a floating-point NumPy dtype, or raise a DTypeError that names `caller`."""
    found = as_dtype(dtype)
    if not is_floating(found):
        raise DTypeError(f'{caller} needs a floating-point type, such as "bfloat16", not {found}.')
    return found


def widen(values: NDArray) -> NDArray:
    """Return 8- and 16-bit floats as float32, where NumPy is fast, and other arrays unchanged."""
    narrow = values.itemsize < 4 and is_floating(values.dtype)
    return cast_block(values, _SINGLE) if narrow else values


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
    """Return the RangeError for the tensor `name`, which has a value that overflows `dtype`.

    `what` is the phrase that follows the name in the message, such as "holds 70000".
    """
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

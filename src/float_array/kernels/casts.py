"""A block of values in another dtype: rounded once, and quickly where NumPy is slow."""

from functools import cache

import numpy as np

from float_array.base.dtypes import DType, NDArray, is_extended, is_floating
from float_array.kernels.copy import write_out
from float_array.kernels.native import bindings

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)

# Below this many elements, NumPy's one call beats several quicker ones.
_FEW = 4096

_HALF_OVERFLOWS = 65520  # halfway from the largest float16 to the next power of two


def cast_block(values: NDArray, dtype: DType, out: NDArray | None = None) -> NDArray:
    """`values.astype(dtype, copy=False)`, but that floating-point values never round twice.

    The result is `out`, if that is given. It has the same shape, and does not overlap `values`.
    """
    if values.size >= _FEW and (result := bindings.cast(values, dtype, out)) is not None:
        return result
    return write_out(cast_block_numpy(values, dtype), out)


def cast_block_numpy(values: NDArray, dtype: DType) -> NDArray:
    source = values.dtype
    if source == dtype:
        return values
    if not (is_floating(source) and is_floating(dtype)):
        return values.astype(dtype)
    if source.itemsize == 1 or (source == _HALF and values.size >= _FEW):
        # Every index is in range, and "wrap" is the mode that checks least.
        values = np.asarray(_table(source).take(values.view(f"u{source.itemsize}"), mode="wrap"))
    elif source.itemsize == 2:
        values = values.astype(_SINGLE)
    elif source.itemsize > 4 and dtype.itemsize < 4 and (is_extended(dtype) or source.itemsize > 8):
        values = _rounded_to_odd(values)  # ml_dtypes 0.5 would round to float32 on the way
    if dtype == _HALF and values.dtype == _SINGLE and values.size >= _FEW:
        return _to_half(values)
    return values.astype(dtype, copy=False)


@cache
def _table(dtype: DType) -> NDArray:
    """Each value of a type of 8 or 16 bits as float32, which holds them all exactly."""
    with np.errstate(invalid="ignore"):
        codes = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}")
        return codes.view(dtype).astype(_SINGLE)


def _rounded_to_odd(values: NDArray) -> NDArray:
    """As float32, cut towards zero, with the last bit set if anything was lost.

    That bit breaks a false tie, so rounding the result again gives what rounding once would.
    """
    single = values.astype(_SINGLE)
    inexact, too_far = single != values, np.abs(single) > np.abs(values)
    bits = single.view(np.uint32)
    bits -= too_far
    bits |= inexact
    return single


def _to_half(values: NDArray) -> NDArray:
    """NumPy's own bits, from operations that it vectorizes."""
    size = np.abs(values)
    if not size.max() < _HALF_OVERFLOWS:  # NaN too
        return values.astype(_HALF)
    # Adding a number 2**13 times as large makes the processor round to float16's precision. That
    # number's low bits hold float16's exponent, so the low 16 bits of the sum are the answer.
    least = 127 - 14  # the exponent of the smallest normal float16, as float32 stores it
    addend = size.view(np.int32) >> 23
    np.clip(addend, np.int32(least), np.int32(255), out=addend)
    addend *= (1 << 23) + (1 << 10)
    addend += (13 << 23) - (least << 10)
    size += addend.view(_SINGLE)
    half = size.view(np.uint32).astype(np.uint16)
    signs = (values.view(np.int32) < 0).astype(np.uint16)
    signs <<= 15
    half |= signs
    result: NDArray = half.view(_HALF)
    return result

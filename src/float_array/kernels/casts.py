"""Fast conversion of blocks to another dtype, with floating-point values rounded only once."""

from functools import cache

import numpy as np

from float_array.base.dtypes import DType, NDArray, is_extended, is_floating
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
        # Every index is in range, and "wrap" is the mode that checks least.
        values = np.asarray(
            _decode_table(source).take(values.view(f"u{source.itemsize}"), mode="wrap")
        )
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

"""The kernel of `ops.mod`. It matches NumPy bit for bit, but avoids NumPy's slow scalar loop.

The remainder is `x - n * y`, provided that `n` is the correct integer quotient and no step is
rounded. If the floating-point quotient `x / y` is not an integer, it is between the same two
integers as the exact quotient, so it gives the correct `n`. The other elements are special cases,
which are computed separately: exact multiples, huge quotients, infinities and NaN.
"""

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape, is_floating
from float_array.kernels.casts import cast_block

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)

# The product of an integer below this limit and 27 bits of a divisor is exact in float64.
_LARGEST_QUOTIENT = 1 << 26

# Below this many elements, a single call to np.mod is faster than the several steps here.
_MIN_FAST_SIZE = 512


def remainder(x: NDArray, y: NDArray, out: NDArray, fmod: bool = False) -> None:
    """Write the remainder of `x / y` to `out`, which may be the same memory as `x` or `y`."""
    floating = is_floating(out.dtype)
    if not floating and out.size and not y.all():
        raise ZeroDivisionError("mod() got an integer divisor of zero.")
    if not floating or out.size < _MIN_FAST_SIZE or out.itemsize not in (2, 4, 8):
        (np.fmod if fmod else np.mod)(x, y, out=out)
        return
    double = out.itemsize == 8
    x, y = (cast_block(v, _DOUBLE if double else _SINGLE) for v in (x, y))
    quotient = x / y
    n = np.trunc(quotient) if fmod or double else np.floor(quotient)
    special = n == quotient
    if double:
        special |= ~(np.abs(n) < _LARGEST_QUOTIENT)
    elif np.isnan(quotient.max()):
        special |= np.isnan(quotient)
    positions = np.unravel_index(np.flatnonzero(special), out.shape)
    operands = [_gather(positions, values, out.shape) for values in (x, y)]
    special_results = _special_remainders(operands[0], operands[1], out.dtype, fmod)
    if double:
        high = (y.view(np.int64) & -(1 << 27)).view(_DOUBLE)
        np.subtract(x - n * high, n * (y - high), out=n)
        np.add(n, 0 if fmod else y * (quotient < 0), out=out)
    else:
        product = n.astype(_DOUBLE)
        product *= y
        np.subtract(x, product, out=out, casting="unsafe")
    out[positions] = special_results


def _gather(positions: tuple[NDArray, ...], values: NDArray, shape: Shape) -> NDArray:
    return (values if values.shape == shape else np.broadcast_to(values, shape))[positions]


def _special_remainders(x: NDArray, y: NDArray, dtype: DType, fmod: bool) -> NDArray:
    """Return `x mod y` in `dtype`, for elements where the fast `x - floor(x / y) * y` is unsafe.

    Those are exact multiples, huge quotients, infinities and NaN. With `fmod`, the result has the
    sign of `x` and not of `y`.
    """
    exact = np.fmod if fmod else np.mod
    if x.dtype == _DOUBLE or x.size < _MIN_FAST_SIZE:
        return np.asarray(exact(x.astype(dtype), y.astype(dtype)))
    # Integer-valued data has many exact multiples, so they need a fast path too. In float64, a
    # quotient of two float32 values below _LARGEST_QUOTIENT is never rounded to an integer.
    n = (np.trunc if fmod else np.floor)(np.divide(x, y, dtype=_DOUBLE))
    result: NDArray = np.copysign(x - n * y, x if fmod else y).astype(dtype)
    inexact = ~(np.abs(n) < _LARGEST_QUOTIENT) | np.isinf(y)
    result[inexact] = exact(x[inexact].astype(dtype), y[inexact].astype(dtype))
    return result

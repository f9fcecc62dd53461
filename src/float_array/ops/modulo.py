"""The kernel of `mod`: NumPy's results bit for bit, without its slow scalar loop.

`x - n * y` is the remainder if `n` is the right whole number and nothing is rounded on the way.
A rounded quotient that is not whole lies between the same two whole numbers as the true one, so it
gives `n`. That leaves exact multiples, huge quotients, infinities and NaN, which are set aside.
"""

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape, is_floating
from float_array.kernels.casts import cast_block

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)

# A whole number below this, times 27 bits of a divisor, is exact in float64.
_LARGEST_QUOTIENT = 1 << 26

# Below this many elements, NumPy's one call is quicker than our several.
_FEW = 512


def remainder(x: NDArray, y: NDArray, out: NDArray, fmod: bool = False) -> None:
    """Write `x mod y` to `out`, which may be either of them."""
    floating = is_floating(out.dtype)
    if not floating and out.size and not y.all():
        raise ZeroDivisionError("mod() got an integer divisor of zero.")
    if not floating or out.size < _FEW or out.itemsize not in (2, 4, 8):
        (np.fmod if fmod else np.mod)(x, y, out=out)
        return
    double = out.itemsize == 8
    x, y = (cast_block(v, _DOUBLE if double else _SINGLE) for v in (x, y))
    quotient = x / y
    n = np.trunc(quotient) if fmod or double else np.floor(quotient)
    aside = n == quotient
    if double:
        aside |= ~(np.abs(n) < _LARGEST_QUOTIENT)
    elif np.isnan(quotient.max()):
        aside |= np.isnan(quotient)
    places = np.unravel_index(np.flatnonzero(aside), out.shape)
    rest = _set_aside(_at(places, x, out.shape), _at(places, y, out.shape), out.dtype, fmod)
    if double:
        high = (y.view(np.int64) & -(1 << 27)).view(_DOUBLE)
        np.subtract(x - n * high, n * (y - high), out=n)
        np.add(n, 0 if fmod else y * (quotient < 0), out=out)
    else:
        product = n.astype(_DOUBLE)
        product *= y
        np.subtract(x, product, out=out, casting="unsafe")
    out[places] = rest


def _at(places: tuple[NDArray, ...], values: NDArray, shape: Shape) -> NDArray:
    return (values if values.shape == shape else np.broadcast_to(values, shape))[places]


def _set_aside(x: NDArray, y: NDArray, dtype: DType, fmod: bool) -> NDArray:
    """The remainders of the elements that were set aside, in `dtype`."""
    exact = np.fmod if fmod else np.mod
    if x.dtype == _DOUBLE or x.size < _FEW:
        return np.asarray(exact(x.astype(dtype), y.astype(dtype)))
    # Whole-numbered data has many. In float64, no quotient of two float32 values that is below
    # the limit is rounded to a whole number.
    n = (np.trunc if fmod else np.floor)(np.divide(x, y, dtype=_DOUBLE))
    found: NDArray = np.copysign(x - n * y, x if fmod else y).astype(dtype)
    hard = ~(np.abs(n) < _LARGEST_QUOTIENT) | np.isinf(y)
    found[hard] = exact(x[hard].astype(dtype), y[hard].astype(dtype))
    return found

"""The kernel of `mod`: NumPy's results bit for bit, without its scalar loop where that is safe."""

import numpy as np

from float_array.arrays.dtypes import NDArray, is_floating

# In float64, a float32 times a whole number below this is exact, and so is the choice of that
# number: no quotient that is not whole lies close enough to a whole one to be rounded to it.
_LARGEST_QUOTIENT = float(1 << 27)

# Below this many elements, NumPy's one call is quicker than our several.
_FEW = 256


def remainder(x: NDArray, y: NDArray, out: NDArray, fmod: bool = False) -> None:
    """Write `x mod y` to `out`, which may be either of them."""
    exact = np.fmod if fmod else np.mod
    if not is_floating(out.dtype):
        if out.size and not y.all():
            raise ZeroDivisionError("mod() got an integer divisor of zero.")
    elif out.itemsize <= 4 and out.size >= _FEW:
        _by_division(x, y, out, exact)
        return
    exact(x, y, out=out)


def _by_division(x: NDArray, y: NDArray, out: NDArray, exact: np.ufunc) -> None:
    wide_x, wide_y = x.astype(np.float64), y.astype(np.float64)
    work = np.divide(wide_x, wide_y)
    (np.trunc if exact is np.fmod else np.floor)(work, out=work)
    hard = ~(np.abs(work) < _LARGEST_QUOTIENT) | np.isinf(y)
    rest = exact(*[np.broadcast_to(v, out.shape)[hard] for v in (x, y)])
    np.multiply(work, wide_y, out=work)
    np.subtract(wide_x, work, out=work)
    out[...] = np.copysign(work, wide_x if exact is np.fmod else wide_y).astype(np.float32)
    out[hard] = rest

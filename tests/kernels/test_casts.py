import ml_dtypes
import numpy as np
import pytest

from float_array.kernels.casts import cast_block
from tests.support import same_bits

HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)
NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every(dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    return np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_value_widens_to_the_bits_that_numpy_gives(dtype):
    for values in (every(dtype), every(dtype).reshape(16, -1).T[::-1], every(dtype)[77, ...]):
        same_bits(cast_block(values, SINGLE), values.astype(SINGLE))


def test_float32_narrows_to_the_bits_that_numpy_gives_around_every_tie():
    upper = np.arange(1 << 19, dtype=np.uint32) << 13  # every sign, exponent and kept mantissa
    for low in (0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF):
        values = (upper | low).view(SINGLE)
        # NumPy is slow on tiny values, so of those that are far below float16's take a sample.
        values = np.concatenate([values[~(np.abs(values) < 2**-27)], values[::97]])
        for part in (values[np.abs(values) < 65520], values[::50]):
            same_bits(cast_block(part, HALF), part.astype(HALF))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("wide", [np.float64, np.longdouble])
def test_a_value_just_beside_a_tie_is_rounded_once(dtype, wide):
    codes = every(dtype)
    grid = np.unique(codes.astype(np.float64)[np.isfinite(codes.astype(SINGLE))])
    ties = ((grid[:-1] + grid[1:]) / 2).astype(wide)
    for towards, expected in ((-np.inf, grid[:-1]), (np.inf, grid[1:])):
        result = cast_block(np.nextafter(ties, wide(towards)), codes.dtype)
        np.testing.assert_array_equal(result.astype(np.float64), expected)
    same_bits(cast_block(ties, codes.dtype), ties.astype(SINGLE).astype(codes.dtype))


def test_values_beyond_float32_round_as_they_would_directly():
    values = np.array([1e300, -1e300, 1e-300, -1e-300, np.inf, np.nan])
    result = cast_block(values, np.dtype(ml_dtypes.bfloat16)).astype(SINGLE)
    same_bits(result, np.float32([np.inf, -np.inf, 0, -0.0, np.inf, np.nan]))

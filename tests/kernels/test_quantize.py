import ml_dtypes
import numpy as np
import pytest

from float_array.kernels import quantize
from float_array.kernels.native import loader
from float_array.kernels.quantize import FLOAT8, group_maxima, pack_words, round_scaled


@pytest.fixture(params=[loader.NUMPY_FALLBACK, *loader.levels()], autouse=True)
def level(request, monkeypatch):
    path = loader.levels().get(request.param)
    monkeypatch.setattr(quantize, "compiled", lambda: path and loader.load(path))


def expected_codes(scaled, bits, offset):
    if bits == FLOAT8:
        return scaled.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    half = 2 ** (bits - 1)
    return ((np.rint(scaled).clip(-half, half - 1).astype(int) + offset) % 256).astype(np.uint8)


@pytest.mark.parametrize(("bits", "offset"), [(FLOAT8, 0), (8, 0), (8, 128), (4, 8)])
def test_every_finite_bfloat16_rounds_to_the_nearest_code(bits, offset):
    values = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    values = values[np.isfinite(values.astype(np.float32))][None]
    for scale in np.float32([1, 0.3, 1e-40, 1e30]):
        with np.errstate(all="ignore"):
            expected = expected_codes(values.astype(np.float32) / scale, bits, offset)
        actual = round_scaled(values, values.size, np.float32([[scale]]), bits, offset)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_ragged_groups_of_strided_values_get_their_own_maxima_and_codes(dtype):
    rng = np.random.default_rng(0)
    for _ in range(30):
        rows, columns, width = rng.integers(1, [5, 300, 140]).tolist()
        values = rng.standard_normal((columns, rows)).astype(dtype).T
        wide, starts = values.astype(np.float32), range(0, columns, width)
        maxima = np.stack([abs(wide[:, i : i + width]).max(1) for i in starts], 1)
        np.testing.assert_array_equal(group_maxima(values, width), maxima)
        for bits, scales in (FLOAT8, maxima / 448), (4, maxima / 7.5):
            expected = expected_codes(wide / scales.repeat(width, 1)[:, :columns], bits, 0)
            np.testing.assert_array_equal(round_scaled(values, width, scales, bits, 0), expected)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_nan_and_infinity_show_in_the_maximum_of_their_group_only(dtype):
    values = np.ones((1, 300), dtype)
    values[0, 3], values[0, 299] = np.nan, -np.inf
    np.testing.assert_array_equal(group_maxima(values, 100), [[np.nan, 1, np.inf]])


def test_the_first_code_is_packed_into_the_lowest_bits_and_rows_are_padded():
    codes = np.uint8([[1, 2, 3, 4, 5, 6, 7, 0, 9]])
    assert pack_words(codes, 4).tolist() == [[0x07654321, 9]]
    assert pack_words(codes, 8).tolist() == [[0x04030201, 0x070605, 9]]

"""Compares each level of the C loops, and their NumPy fallbacks, with plain NumPy."""

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.kernels.casts import cast_block, cast_block_numpy, checked_cast
from float_array.kernels.native import bindings
from float_array.kernels.stats import compute_diff_stats, summarize
from float_array.kernels.sums import weighted_sum
from stress.kernels import (
    DTYPES,
    NARROW,
    RUN,
    cast_patterns,
    copy_at_offset,
    in_range,
    random_rounds,
)
from tests.support import same_bits

F64, F32, F16, BF16 = DTYPES[:4]

pytestmark = pytest.mark.filterwarnings("error")


def patterns(dtype):
    return np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def cast(level, values, dtype):
    """Cast without the NumPy fallback, which would hide a C loop that declines every block."""
    result = (
        checked_cast(values, dtype, "w") if level == "numpy" else bindings.cast(values, dtype, None)
    )
    assert result is not None
    return result


@pytest.mark.parametrize("source", NARROW, ids=str)
def test_every_narrow_pattern_casts_to_every_dtype(level, source):
    values = patterns(source)
    for dtype in DTYPES:
        if dtype != source:
            plain = values[in_range(values, dtype)]
            same_bits(cast(level, plain, dtype), plain.astype(F32).astype(dtype))
            with np.errstate(all="ignore"):
                many = np.resize(values, 1 << 16)
                same_bits(cast_block(many, dtype), cast_block_numpy(many, dtype))


@pytest.mark.parametrize("source", NARROW, ids=str)
def test_each_pattern_that_is_not_finite_is_left_to_the_fallback(level, source):
    values, block = patterns(source), np.zeros(16, source)
    for i, code in enumerate(values[~in_range(values, F64)].view(f"u{source.itemsize}")):
        block[:] = 0
        block.view(code.dtype)[i % 16] = code
        assert bindings.cast(block, F32, None) is None


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("source", [F32, F64], ids=str)
def test_ties_go_to_even_and_their_neighbours_to_the_nearest(level, source, dtype):
    codes = patterns(dtype)[: 1 << 8 * dtype.itemsize - 1]
    codes = codes[in_range(codes, dtype)]  # from zero, through the subnormals, to the largest
    low, high = codes[:-1], codes[1:]
    ties = ((low.astype(F64) + high.astype(F64)) / 2).astype(source)
    even = np.where(np.arange(len(ties)) % 2, high, low)
    below, above = (np.nextafter(ties, source.type(end)) for end in (0, np.inf))
    for values, expected in ((ties, even), (below, low), (above, high)):
        same_bits(cast(level, values, dtype), expected)
        same_bits(cast(level, -values, dtype), (-expected.astype(F32)).astype(dtype))


@pytest.mark.parametrize("dtype", [F32, F16, BF16, np.dtype("float8_e4m3fn")], ids=str)
def test_an_overflow_is_found_at_any_index(level, dtype):
    most = float(ml_dtypes.finfo(dtype).max)
    for source in {F64, F32 if most < 1e38 else F64}:
        for index in (0, 7, 511, 512, 1030):
            values = np.full(1031, most, source)
            assert checked_cast(values, dtype, "w")[index] == most
            values[index] = -most * 1.25
            with pytest.raises(OverflowError, match=f'"w" holds -.* overflows {dtype}'):
                checked_cast(values, dtype, "w")


def test_nan_keeps_the_payload_that_numpy_gives_it(level):
    special = np.uint32([0x7F800001, 0xFFA12345, 0x7FC00000, 0xFFFFFFFF, 0xFF800000]).view(F32)
    values = np.concatenate([np.ones(5000, F32), special])
    for dtype in (F64, F16, BF16):
        with np.errstate(invalid="ignore"):
            expected = values.astype(dtype)
        same_bits(checked_cast(values, dtype, "w"), expected)


def test_any_length_from_any_start_writes_only_its_output(level):
    noise = np.random.default_rng(0).standard_normal(1100, F32)
    for offset, size in enumerate([*range(1, 35), 511, 513, 1025]):
        for source, dtype in ((F32, BF16), (F32, F16), (F16, F32), (BF16, F64), (F32, NARROW[4])):
            values = copy_at_offset(noise[:size].astype(source), offset)
            around = np.ones(size + 2, dtype)
            out = around[1:-1]
            assert checked_cast(values, dtype, "w", out) is out
            same_bits(out, values.astype(dtype))
            assert around[0] == around[-1] == 1


def test_strided_and_swapped_blocks_are_cast_too(level):
    values = np.random.default_rng(0).standard_normal((200, 300), F32)
    for block in (values.T, values[::-2, 1::3], values.astype(">f4"), values[0, 0, ...]):
        out = np.empty((*block.shape, 2), BF16)[..., 0]
        assert checked_cast(block, BF16, "w", out) is out
        same_bits(out, block.astype(F32).astype(BF16))


@pytest.mark.parametrize("dtype", DTYPES[:5], ids=str)
def test_a_sum_rounds_each_product_and_each_addition(level, dtype):
    rng = np.random.default_rng(0)
    blocks = [rng.standard_normal(1500).astype(dtype) for _ in range(3)]
    for block in blocks:
        block[0] = -0.0
    a, b, c = (block.astype(np.promote_types(dtype, F32)) for block in blocks)
    for factors, total in ((None, (a + b + c) / 3), ((0.1, 0.7, 0.3), 0.1 * a + 0.7 * b + 0.3 * c)):
        for target in (dtype, total.dtype):
            found = weighted_sum(*blocks, coefficients=factors, dtype=target, name="w")
            same_bits(found, total.astype(target))
    assert (bindings.weighted_sum(blocks, [1] * 3, 3, dtype, None) is None) == (level == "numpy")


@pytest.mark.parametrize("dtype", DTYPES[:4], ids=str)
@pytest.mark.parametrize("tolerance", [0, 0.01])
def test_the_statistics_of_a_difference_are_those_of_float64(level, dtype, tolerance):
    rng = np.random.default_rng(0)
    b = rng.uniform(0.01, 9, (3, 60_001))
    a = (b * (1 + rng.standard_normal(b.shape) / 99)).astype(dtype)
    b = b.astype(dtype)
    a[1, 77], b[1, 77] = 512, -(2.0**-20)  # float32 would round their difference
    gap, size = abs(a.astype(F64) - b.astype(F64)), abs(b.astype(F64))
    for x, y in ((a, b), (a.T, b.T)):
        found = compute_diff_stats(x, y, tolerance, tolerance)
        outside = np.count_nonzero(gap > size * tolerance + tolerance)
        assert found[:3] == (outside, gap.max(), (gap / size).max())
        assert found[3:5] == pytest.approx([np.linalg.norm(gap), np.linalg.norm(size)], rel=1e-6)
    assert (bindings.diff_stats(a, b, 0, 0) is None) == (level == "numpy")


def test_64_bit_integers_are_subtracted_exactly_on_every_platform():
    rng = np.random.default_rng(0)
    for _ in range(300):
        x = int(rng.integers(-(2**62), 2**62)) >> int(rng.integers(20))
        y = x + int(rng.integers(-3000, 3000))
        pairs = [(np.int64([x]), np.int64([y])), (np.uint64([x + 2**63]), np.float64([y + 2**63]))]
        for a, b in [*pairs, (np.float64([x]), np.int64([y]))]:
            assert compute_diff_stats(a, b, 0, 0).absolute == abs(int(a[0]) - int(b[0]))
    assert compute_diff_stats(np.int64([2**53 + 1, 0]), np.array([2**53, np.inf]), 0, 0)[0] == 2
    assert compute_diff_stats(np.int64([-1]), np.float64([-1 - 2**-52]), 0, 0).absolute == 2**-52


def test_a_new_maximum_that_float32_cannot_distinguish_is_not_missed(level):
    a, b = np.ones(3000, BF16), np.ones(3000, BF16)
    a[[5, 2000]], b[[5, 2000]] = 2.0**30, [2, 1.5]
    a[9], b[9] = 1, 2.0**-40  # the largest ratio, so that the second pair sets no new one
    assert compute_diff_stats(a, b, 0, 0).absolute == 2**30 - 1.5


@pytest.mark.parametrize("dtype", DTYPES[:5], ids=str)
def test_a_summary_is_of_the_finite_values(level, dtype):
    values = np.random.default_rng(0).standard_normal(1301).astype(dtype)
    wide = values.astype(F64)
    figures = (1301, wide.min(), wide.max(), pytest.approx(wide.mean(), abs=1e-15))
    assert summarize(values) == (*figures, 0, 0)
    assert (bindings.summarize(values) is None) == (level == "numpy")
    assert summarize(np.append(values, np.array([np.nan, -np.inf], dtype))) == (*figures, 1, 1)


def test_whole_tensors_are_written_straight_into_their_results(level):
    values = np.random.default_rng(0).standard_normal((700, 900), F32)
    half = fa.cast({"w": values, "t": values.T}, BF16)
    same_bits(half["t"], values.T.astype(BF16))
    mean = fa.average([half, {"w": values, "t": values.T}], dtype=F16)
    expected = ((values.astype(BF16).astype(F32) + values) / 2).astype(F16)
    same_bits(mean["w"], expected)
    same_bits(mean["t"][1:, ::2], expected.T[1:, ::2])
    same_bits(fa.ops.astype(values, BF16), values.astype(BF16))


@pytest.mark.slow
def test_random_cases_and_runs_of_float32_patterns_give_the_fallbacks_bits(built):
    random_rounds(150, 0)
    starts = (0, 0x3380, 0x387F, 0x43E0, 0x477F, 0x7F7F, 0x7F80, 0x8000, 0xBF80)
    assert cast_patterns([(start << 16) // RUN for start in starts])


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_the_loops_of_merges_take_ordinary_values_and_leave_the_rest(compiled, dtype):
    a, b, base = np.random.default_rng(0).standard_normal((3, 1500)).astype(dtype)
    gaps = [x.astype(F32) - base.astype(F32) for x in (a, b)]
    digits = np.abs(gaps[0]).view("u4") >> 16
    same_bits(
        bindings.count_digits(a, base, 0, 16), np.bincount(digits, None, 1 << 16).astype("u4")
    )
    drawn = gaps[0] > 0
    models = [
        bindings.TaskVector(a, 1, threshold=0.5),
        bindings.TaskVector(b, 2, mask=drawn, density=0.25),
    ]
    total = gaps[0] * (np.abs(gaps[0]) >= 0.5) + gaps[1] * drawn * 8
    expected = (total * 3 + base.astype(F32)).astype(dtype)
    same_bits(bindings.add_deltas(models, base, False, 3, dtype, None), expected)
    assert bindings.add_deltas(models, base, True, 3, dtype, None) is not None
    a[-1] = np.inf
    assert bindings.count_digits(a, base, 0, 16) is None
    assert bindings.add_deltas(models, base, True, 3, dtype, None) is None

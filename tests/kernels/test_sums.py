import pickle

import numpy as np
import pytest

import float_array as fa
from float_array.kernels import merges, sums
from float_array.kernels.native import bindings
from tests.support import same_bits


def expression(rng, depth):
    """Return a random function of three arrays, built from sums, differences and multiples."""
    if not depth or rng.random() < 0.15:
        position = rng.integers(3)
        return lambda *xs: xs[position]
    left, right = expression(rng, depth - 1), expression(rng, int(rng.integers(min(depth, 3))))
    number = [0.3, -0.7, 0, -0.0, 1, -1, 3, 1e30, 1e-30, np.float64(0.1)][rng.integers(10)]
    return [
        lambda *xs: left(*xs) + right(*xs),
        lambda *xs: left(*xs) + number * right(*xs),
        lambda *xs: left(*xs) - right(*xs) * number,
        lambda *xs: right(*xs) - left(*xs),
        lambda *xs: number * left(*xs),
    ][rng.integers(5)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_sums_of_multiples_of_chunked_arrays_have_numpys_bits(level, dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        shapes = [[(3, 201)] * 3, [(3, 201), (201,), ()], [()] * 3][rng.choice([0, 0, 0, 1, 2])]
        values = [
            np.asarray(rng.standard_normal(shape) * (rng.random(shape) < 0.7), dtype)
            for shape in shapes
        ]
        if rng.random() < 0.2:
            values[0].flat[0] = rng.choice([np.inf, np.finfo(dtype).max])
        fn = expression(rng, 7)
        with np.errstate(all="ignore"):
            expected = np.asarray(fn(*values))
        found = fn(*map(fa.chunked, values)).data()
        same_bits(np.isnan(found), np.isnan(expected))  # NumPy does not define the sign of NaN
        same_bits(*[np.where(np.isnan(x), x.dtype.type(0), x) for x in (found, expected)])


@pytest.fixture
def no_long_double(monkeypatch):
    """Behave as Windows and Apple's processors do, where no dtype is wider than float64."""
    for module in (sums, merges):
        monkeypatch.setattr(module, "wider_dtype", lambda dtype: dtype)


def test_a_float64_mean_whose_sum_overflows_needs_no_long_double(no_long_double):
    values = np.array([np.finfo("f8").min, -np.inf, 1e-310, 3])
    options = {"dtype": values.dtype, "name": "w"}
    same_bits(sums.weighted_sum(values, values, coefficients=None, **options), values)
    with pytest.raises(OverflowError, match='"w" has a sum'):
        sums.weighted_sum(values, values, coefficients=[1, 1], **options)


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_the_cosine_of_tiny_or_huge_float64_values_needs_no_long_double(no_long_double, size):
    a, b = np.random.default_rng(0).standard_normal((2, 4, 50)) * [[1], [0], [100], [1e-3]]
    expected = (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b)
    found = merges.cosine(lambda visit: list(map(visit, a * size, b / size)), a.dtype)
    assert found == pytest.approx(expected, rel=1e-12)


def test_a_blend_is_one_loop_and_can_be_pickled(compiled, monkeypatch):
    values = np.random.default_rng(0).standard_normal((3, 1 << 20), np.float32)
    a, b, c = map(fa.chunked, values)
    blend, counts, loop = 0.5 * a + b * 0.3 - 0.2 * c, set(), bindings.weighted_sum
    monkeypatch.setattr(
        bindings,
        "weighted_sum",
        lambda blocks, *rest: counts.add(len(blocks)) or loop(blocks, *rest),
    )
    same_bits(blend, 0.5 * values[0] + values[1] * 0.3 - 0.2 * values[2])
    assert counts == {3}
    assert pickle.loads(pickle.dumps(blend._fa_source.fn)).factors == blend._fa_source.fn.factors

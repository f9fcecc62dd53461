import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array import ops
from tests.platforms import optional
from tests.support import same_bits

FLOATS = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(code) for code in "bBhHiIqQ"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(x, y):
    for fmod, oracle in ((False, np.mod), (True, np.fmod)):
        same_bits(ops.mod(x, y, fmod), oracle(x, y))


def test_the_cases_of_the_onnx_operator_pass(monkeypatch):
    with warnings.catch_warnings(action="ignore"):
        cases = optional("onnx.backend.test.case.node.mod")
    seen = []

    def expect(node, inputs, outputs, name, **_):
        fmod = any(a.name == "fmod" and a.i for a in node.attribute)
        actual = ops.mod(*inputs, fmod=fmod).data()
        assert actual.dtype == outputs[0].dtype
        np.testing.assert_array_equal(actual, outputs[0], err_msg=name)
        seen.append(name)

    monkeypatch.setattr(cases, "expect", expect)
    for name in vars(cases.Mod):
        if name.startswith("export"):
            getattr(cases.Mod, name)()
    assert len(seen) >= 13


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_bits_give_numpys_bits(dtype):
    rng = np.random.default_rng(0)
    check(*np.frombuffer(rng.bytes(2 * 100_000 * dtype.itemsize), dtype).reshape(2, -1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_quotients_of_every_size_and_near_whole_ones_give_numpys_bits(dtype):
    rng = np.random.default_rng(1)
    y = (rng.normal(size=150_000) * 2.0 ** rng.integers(-9, 9, 150_000)).astype(dtype)
    quotients = rng.normal(size=y.size) * 2.0 ** rng.integers(-30, 60, y.size)
    multiples = (np.rint(quotients) * y.astype(float)).astype(dtype)
    nudged = multiples.view(f"i{dtype.itemsize}") + rng.integers(-2, 3, y.size, np.int8)
    for x in ((quotients * y.astype(float)).astype(dtype), nudged.view(dtype)):
        check(x, y)
    tiny = np.array(ml_dtypes.finfo(dtype).smallest_normal, dtype)
    check(multiples * tiny, y * tiny)
    check(np.arange(-2000, 2000).astype(dtype), np.array([[2], [-3], [0.25]], dtype))


@pytest.mark.parametrize("repeats", [1, 20])
@pytest.mark.parametrize("dtype", [*FLOATS, np.longdouble, ml_dtypes.float8_e5m2], ids=str)
def test_zeros_infinities_and_nan_give_numpys_bits(dtype, repeats):
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 0.1, 1, 3, 6, info.max, np.inf, np.nan]
    values = np.array(sizes, dtype)
    values = np.concatenate([values, -values])
    x = np.tile(values, repeats)[:, None]
    if dtype is np.longdouble:  # its padding bytes hold anything
        np.testing.assert_array_equal(ops.mod(x, values).data(), np.mod(x, values))
    else:
        check(x, values)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_are_exact_over_their_whole_range(dtype):
    rng, info = np.random.default_rng(2), np.iinfo(dtype)
    x, y = rng.integers(info.min, info.max, (2, 3000), dtype, endpoint=True)
    y >>= rng.integers(0, info.bits, y.size, dtype)
    x[0], y[0] = info.min, -1 if info.min else 1
    check(x, np.where(y == 0, dtype.type(7), y))


def test_large_broadcast_and_mixed_inputs_give_numpys_bits():
    rng = np.random.default_rng(3)
    x = rng.normal(0, 50, (2, 400, 400)).astype(np.float32)
    for y in (x[::-1], x[0, 0], x[:, :, :1], x[0].T, np.float64(1.5), np.int16(7), 0.3):
        check(x, y)
    check(x.T, x[::-1].copy().T)
    check(5.0, x)
    same_bits(fa.chunked(x) % 0.3, x % 0.3)
    same_bits(np.fmod(fa.asarray(x), 0.3), np.fmod(x, 0.3))


def test_a_broadcast_input_is_not_expanded():
    x, y = (
        fa.FloatBuffer(np.arange(1, 4001, dtype="f")[:, None]),
        np.linspace(1, 2, 8000, dtype="f"),
    )
    tracemalloc.start()
    try:
        result = ops.mod(x, y).wait()
        assert tracemalloc.get_traced_memory()[1] < 1.9 * result.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [3, 600_000])
@pytest.mark.parametrize("fmod", [False, True])
def test_an_integer_divisor_of_zero_raises(size, fmod):
    x = np.arange(size)
    for a, b in ((x, x[::-1]), (x, 0), (fa.chunked(x), 0)):
        with pytest.raises(ZeroDivisionError, match="mod"):
            ops.mod(a, b, fmod).data()
    assert ops.mod(x[:0], 0, fmod).data().size == 0

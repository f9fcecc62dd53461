"""The results of ops, checked against NumPy."""

import operator

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array import ops
from tests.ops.feeding import pending
from tests.support import random_view, same_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = [np.dtype(code) for code in "?bBhiqQefdF"] + [np.dtype(ml_dtypes.bfloat16)]
UFUNCS = sorted(
    {u for u in vars(np).values() if isinstance(u, np.ufunc) and u.signature is None},
    key=lambda u: u.__name__,
)


def draw(rng, shape, dtype):
    """Small whole numbers other than zero: sums of them are exact in any order."""
    signs = rng.choice([1, 1 if dtype.kind == "u" else -1], shape)
    values = rng.integers(0, 2, shape) if dtype.kind == "b" else rng.integers(1, 4, shape) * signs
    return np.asarray(values).astype(dtype)


def some_kind(rng, values, feeds):
    """The values as one of several kinds of array."""
    kind = rng.integers(5)
    if kind < 2:
        array, feed = pending(values)
        feeds.append(feed)
        return array if kind else fa.chunked(array, 5)
    return [fa.FloatBuffer, fa.asarray, lambda v: fa.chunked(v, 7)][kind - 2](values)


def viewed(rng, feeds):
    """A random view of a random kind of array, and its values."""
    values = draw(rng, tuple(rng.integers(1, 5, rng.integers(4))), rng.choice(DTYPES))
    array = some_kind(rng, values, feeds)
    for _ in range(rng.integers(3)):
        view = random_view(rng, values.shape)
        array, values = view(array), view(values)
    return array, values


def arrive(rng, feeds):
    for i in rng.permutation(len(feeds)):
        feeds[i]()


def agree(actual, expected):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    # NumPy's own loops round differently for some strides.
    slack = 0 if expected.dtype.kind in "biu" else 4 * float(ml_dtypes.finfo(expected.dtype).eps)
    wide = [np.asarray(x).astype(complex if slack else x.dtype) for x in (actual.data(), expected)]
    np.testing.assert_allclose(*wide, rtol=slack) if slack else same_bits(*wide)


@pytest.mark.slow
@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda u: u.__name__)
def test_every_ufunc_agrees_with_numpy_over_shapes_dtypes_views_and_pending_inputs(ufunc):
    rng = np.random.default_rng(UFUNCS.index(ufunc))
    for _ in range(25):
        feeds = []
        pairs = [viewed(rng, feeds)]
        if ufunc.nin == 2:
            shape = [n if rng.random() < 0.7 else 1 for n in pairs[0][1].shape[rng.integers(2) :]]
            other = draw(rng, tuple(shape), rng.choice(DTYPES[1:]))
            number = [2, 1.5, True][rng.integers(3)]
            # Older versions of ml_dtypes let a number widen bfloat16.
            narrow = pairs[0][1].dtype == DTYPES[-1] and ufunc is not np.ldexp
            plain = ml_dtypes.bfloat16(number) if narrow and number is not True else number
            pair = (number, plain) if rng.random() < 0.3 else (some_kind(rng, other, feeds), other)
            pairs.insert(rng.integers(2), pair)
        arrays, values = zip(*pairs, strict=True)
        if ufunc in (np.mod, np.fmod) and not np.all(values[1]):
            arrive(rng, feeds)
            continue
        try:
            expected = ufunc(*values)
        except (TypeError, ValueError) as error:
            arrive(rng, feeds)
            with pytest.raises(fa.DTypeError if isinstance(error, TypeError) else ValueError):
                ufunc(*arrays).data()
            continue
        results = ufunc(*arrays)
        arrive(rng, feeds)
        for pair in (
            zip(results, expected, strict=True) if ufunc.nout > 1 else [(results, expected)]
        ):
            agree(*pair)


@pytest.mark.slow
def test_reductions_agree_with_numpy():
    rng = np.random.default_rng(1)
    for _ in range(900):
        feeds = []
        x, values = viewed(rng, feeds)
        name, keepdims = rng.choice(["sum", "mean", "max"]), bool(rng.integers(2))
        axes = tuple(i - x.ndim * int(rng.integers(2)) for i in range(x.ndim) if rng.integers(2))
        axis = None if rng.random() < 0.3 else axes[0] if len(axes) == 1 else axes
        if name != "max" or values.size:
            result = getattr(x, name)(axis, keepdims)
            arrive(rng, feeds)
            agree(result, getattr(values, name)(axis=axis, keepdims=keepdims))
        else:
            arrive(rng, feeds)


@pytest.mark.slow
def test_matmul_agrees_with_numpy():
    rng = np.random.default_rng(2)
    for _ in range(500):
        feeds = []
        a, left = viewed(rng, feeds)
        if left.ndim:
            batch = [n if rng.integers(2) else 1 for n in left.shape[:-2]]
            shapes = [(), (3,), (0,), (2, *batch[::-1]), (2, *batch[::-1], 2)]
            first, *rest = shapes[rng.integers(5)] or [None]
            shape = (left.shape[-1],) if first is None else (first, left.shape[-1], *rest)
            right = draw(rng, shape, rng.choice(DTYPES))
            result = a @ some_kind(rng, right, feeds).T
        arrive(rng, feeds)
        if left.ndim:
            dtype = np.multiply(left.ravel()[:0], right.ravel()[:0]).dtype
            agree(result, np.asarray(left.astype(dtype) @ right.T.astype(dtype)).astype(dtype))


@pytest.mark.parametrize("wrap", [fa.FloatBuffer.adopt, fa.chunked])
def test_large_arrays_computed_in_blocks_agree_with_numpy(wrap):
    values = np.random.default_rng(3).integers(-9, 9, (3, 700, 600)).astype(np.float32)
    x = wrap(values.copy())
    for fn in (
        lambda x: x * x + 1,
        lambda x: x.T * 2,
        lambda x: x[:, :, :1] - x[0, :1],
        lambda x: x[0, :600] + x[1, :600].T,
        lambda x: np.modf(x.T / 4)[0],
        lambda x: divmod(x[::2], 4)[1],
        lambda x: x.astype("float16"),
        lambda x: x.sum(),
        lambda x: x.sum(0),
        lambda x: x.T.max((0, 2)),
        lambda x: x.mean(-1, keepdims=True),
        lambda x: x @ x[0, :5].T,
        lambda x: x.reshape(-1) @ np.sign(x.reshape(-1)),
    ):
        same_bits(fn(x), fn(values))


def test_each_operator_is_its_ufunc_from_either_side():
    values = np.array([3, 5, 6])
    names = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift"
    for name in f"{names} lt le gt ge eq ne".split():
        fn = getattr(operator, name)
        for other in (values[::-1], values.tolist(), *[2, np.int8(2)] * (name != "matmul")):
            for result, expected in [
                (fn(fa.asarray(values), other), fn(values, other)),
                (fn(other, fa.asarray(values)), fn(other, values)),
            ]:
                assert isinstance(result, fa.BaseFloatArray)
                same_bits(result, expected)
    for fn in (operator.neg, operator.pos, operator.invert, abs):
        same_bits(fn(fa.asarray(values)), fn(values))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float32"])
def test_python_numbers_do_not_widen_a_dtype(dtype):
    x = fa.FloatBuffer([1, 2], dtype=dtype)
    for result in (x * 2, 0.5 * x, x**2, x % 1.5, ops.maximum(x, 0), ops.where(x > 1, x, 0.0)):
        assert result.dtype == result.data().dtype == x.dtype


def test_numbers_alone_become_float32_and_integers_out_of_range_behave_as_in_numpy():
    same_bits(ops.add(1, 2.5), np.float32(3.5))
    same_bits(ops.where([True, False], 1.0, 0), np.float32([1, 0]))
    x = fa.FloatBuffer([0, 255], dtype="uint8")
    assert (x < 300).data().all() and not (x == -1).data().any() and (x > -(10**30)).data().all()
    with pytest.raises(OverflowError):
        x + 300


def test_where_and_astype_agree_with_numpy():
    rng = np.random.default_rng(4)
    for source in DTYPES[:-1]:
        for target in DTYPES[:-1]:
            x, y, mask = draw(rng, (2, 3), source), draw(rng, 3, target), rng.random((2, 1)) < 0.5
            same_bits(ops.where(mask, x, y), np.where(mask, x, y))
            if source.kind != "c" and target.kind != "u":
                same_bits(ops.astype(x, target), x.astype(target))
    with pytest.raises(fa.DTypeError, match="imaginary"):
        ops.astype(1j, "float32")


@pytest.mark.parametrize("wrap", [fa.FloatBuffer, fa.chunked])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sums_and_products_of_16_bit_floats_accumulate_in_float32(wrap, dtype):
    x = wrap(np.ones((4096, 2), dtype))
    for result in (x.sum(0), (x.T @ x)[0], x.mean(0) * 4096):
        same_bits(result, np.full(2, 4096, dtype))
    assert wrap(np.full(1 << 21, 1000, dtype)).mean().item() == 1000

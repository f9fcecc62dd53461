"""The ndarray-like methods and indexing of arrays, checked against NumPy."""

import tracemalloc
from itertools import permutations, product

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array import ops
from float_array.ops import reductions
from float_array.storage.local_file import LocalFile
from tests.arrays.test_conformance import Subclass
from tests.ops.feeding import pending
from tests.sources.recorded import counting, recorded
from tests.support import run_python, same_bits

FORMS = {
    "in memory": fa.FloatBuffer,
    "borrowed": fa.asarray,
    "borrowed and chunked": lambda values: fa.chunked(values, frozen=False),
    "pending": fa.DeferredFloatArray,
    "chunked": lambda values: fa.from_chunks(values.__getitem__, values.shape, values.dtype, 7),
}


@pytest.fixture(params=FORMS)
def form(request, monkeypatch):
    monkeypatch.setattr(reductions, "_BLOCK_SIZE", 11)
    return FORMS[request.param]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["min", "argmax", "argmin", "any", "all", "std", "var"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", "complex64"])
def test_reductions_agree_with_numpy(form, name, dtype):
    values = np.random.default_rng(0).integers(-3, 4, (3, 5, 4)).astype(dtype)
    if dtype == "float32":
        values[1, 2, 3] = values[2, 2, 3] = np.nan
    axes = [None, 0, -1, 1, *([] if name.startswith("arg") else [(0, 2)])]
    for axis, keepdims in product(axes, [False, True]):
        found = getattr(form(values), name)(axis, keepdims=keepdims)
        expected = getattr(values, name)(axis, keepdims=keepdims)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(found.data(), expected, rtol=1e-5)


def test_the_variance_keeps_its_precision_and_its_dtype():
    values = (1e6 + np.arange(1000) % 3).astype(np.float32)
    assert fa.asarray(values).var(ddof=1).item() == pytest.approx(
        values.astype("f8").var(ddof=1), 1e-2
    )
    narrow = fa.asarray((np.arange(4096) % 2).astype(ml_dtypes.bfloat16))
    same_bits(narrow.std(), np.array(0.5, ml_dtypes.bfloat16))
    assert narrow.argmax().item() == 1 and narrow.sum(dtype="float64").item() == 2048


def test_argmin_of_no_values_and_over_two_axes_is_refused():
    with pytest.raises(fa.ShapeError, match=r"argmin\(\).*no values"):
        fa.asarray(np.ones((0, 2))).argmin()
    with pytest.raises(fa.ShapeError, match="one axis"):
        fa.asarray(np.ones((2, 2))).argmax((0, 1))


CALLS = [
    *(lambda x: x.clip(-1, 2), lambda x: x.clip(max=0), lambda x: x.clip(-1000, 1000)),
    *(lambda x: x.round(), lambda x: x.round(1), lambda x: x.round(decimals=-1)),
    *(lambda x: x.flatten(), lambda x: x.ravel("F"), lambda x: x.T.ravel(), lambda x: x.copy()),
    *(lambda x: x.squeeze(), lambda x: x.squeeze(1), lambda x: x.swapaxes(0, -1), lambda x: x.mT),
]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("call", CALLS)
def test_the_other_methods_agree_with_numpy_and_do_not_wait(form, call, dtype):
    values = (counting(4, 1, 6) * 1.25 - 15).astype(dtype)
    same_bits(call(form(values)), call(values))
    late, feed = pending(values)
    found = call(late)
    feed()
    same_bits(found, call(values))


def test_a_copy_is_a_snapshot_that_keeps_its_gradient():
    values, v = np.zeros(3), ops.variable([1.0, 5.0, 3.0])
    copies = [fa.asarray(values).copy(), fa.asarray(values).flatten(), fa.asarray(values).clip()]
    values += 1
    assert not any(copy.any() for copy in copies)
    assert ops.grad(v.copy().min() + v.var() + v.clip(2, 4).sum(), v).tolist() == pytest.approx(
        [1 - 4 / 3, 4 / 3, 1]
    )


def test_values_convert_to_python_objects():
    x = fa.asarray(np.array([[1.5, 2.25]], ml_dtypes.bfloat16))
    assert x.tolist() == [[1.5, 2.25]] and x.tobytes() == x.data().tobytes() and x.itemsize == 2
    assert f"{x.sum():.3f} {x.argmax():3d} {x}" == "3.750   1 [[1.5 2.25]]"
    assert round(x.sum(), 1) == 3.8
    with pytest.raises(TypeError, match="one value"):
        f"{x:.3f}"


def test_a_subclass_may_have_its_own_attributes_of_these_names():
    x = Subclass(np.ones(2))
    x.itemsize = x.mT = x.min = 7
    assert (x.itemsize, x.mT, x.min, x.max().item()) == (7, 7, 7, 1)


def random_key(rng, shape):
    key, like, axis = [], tuple(rng.integers(0, 4, rng.integers(1, 3))), 0
    while axis < len(shape) and (not key or rng.random() < 0.8):
        size, kind = shape[axis], rng.integers(7)
        if kind == 6 and not any(part is ... for part in key):
            key.append(...)
            axis = max(axis, len(shape) - rng.integers(3))
            continue
        key.append(
            [
                rng.integers(-size, size, like),
                rng.integers(0, size, like[-1]).tolist(),
                int(rng.integers(-size, size)),
                slice(None, None, int(rng.choice([1, -2]))),
                rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.5,
                None,
                rng.integers(0, size, like, np.uint8),
            ][kind]
        )
        axis += key[-1].ndim if kind == 4 else kind != 5
    return tuple(key)


@pytest.mark.slow
def test_any_index_selects_the_same_values_as_in_numpy(form):
    rng, values, valid = np.random.default_rng(0), counting(4, 5, 3, 6), 0
    x = form(values)
    for _ in range(500):
        key = random_key(rng, values.shape)
        try:
            expected = values[key]
        except IndexError:
            with pytest.raises(IndexError):
                x[key].data()
        else:
            same_bits(x[key], expected)
            valid += 1
    assert valid > 300


def test_a_gather_reads_only_its_rows_and_accepts_pending_indices():
    values = counting(300, 4096)
    (table, reads), (ids, feed) = recorded(values), pending(np.array([[250, 3], [3, -1]]))
    rows, row = table[ids], table[ids[0, 0]]
    assert rows.shape == (2, 2, 4096) and not rows.done() and not row.done()
    feed()
    assert not reads().any()
    same_bits(rows, values[[[250, 3], [3, -1]]])
    assert np.flatnonzero(reads()[:, 0]).tolist() == [3, 250, 299] and reads().max() == 1
    same_bits(row, values[250])


@pytest.mark.parametrize("order", [*permutations(range(3))], ids=str)
def test_a_gather_along_any_axis_of_a_transposed_file_reads_it_at_most_once(
    order, tmp_path, monkeypatch
):
    values, counts, read = counting(200, 90, 110), [], LocalFile.read_runs
    fa.save({"t": values}, tmp_path / "t.safetensors")
    x = fa.load(tmp_path / "t.safetensors", mmap=False)["t"].transpose(*order)
    monkeypatch.setattr(LocalFile, "read_runs", lambda *x: (counts.append(len(x[4])), read(*x))[1])
    ids = np.random.default_rng(0).integers(-90, 90, 60)
    for axis in range(3):
        counts.clear()
        (late, feed), before = pending(ids), [slice(None)] * axis
        picked = x[(*before, late)]
        feed()
        same_bits(picked, values.transpose(order)[(*before, ids)])
        assert 0 < sum(counts) < 1.1 * values.nbytes


@pytest.mark.parametrize("width", [1, 100, 2000])
@pytest.mark.parametrize("count", [1, 5, 700])
def test_rows_gathered_from_a_file_keep_their_order_at_any_spacing(width, count, tmp_path):
    values = counting(500, width)
    fa.save({"a": values[0], "t": values}, tmp_path / "t.safetensors")
    ids = np.random.default_rng(count).integers(-500, 500, count)
    same_bits(fa.load(tmp_path / "t.safetensors")["t"][ids], values[ids])


def test_an_index_array_is_snapshotted_and_an_out_of_range_index_is_named(form):
    x, ids = form(counting(5)), np.array([4, 0])
    picked, (late, feed) = x[ids], pending(ids + 1)
    ids[:] = 1
    assert picked.tolist() == [4, 0]
    with pytest.raises(IndexError, match="Index -6 is outside an axis of size 5"):
        x[[0, -6]]
    picked = x[late]
    feed()
    with pytest.raises(IndexError, match="Index 5"):
        picked.data()


def test_the_gradient_of_a_row_counts_each_time_that_it_is_gathered(form):
    v = ops.variable(form(counting(4, 3)))
    expected = np.zeros((4, 3), np.float32)
    expected[1], expected[3], expected[0, 2] = 2, 1, 1
    same_bits(ops.grad(v[[1, 3, 1]].sum() + v[v == 2].sum(), v), expected)


@pytest.mark.slow
def test_a_gather_and_argmax_on_a_large_file_take_little_memory(tmp_path):
    code = """
        table = np.lib.format.open_memmap(sys.argv[1], "w+", "float32", (1 << 16, 1024))
        table[777, 5] = 1
        del table
        (x,), before = fa.load(sys.argv[1]).values(), peak_mib()
        rows = x[np.arange(777, 60_000, 59)].data()
        print(rows.argmax(), x.argmax().item(), x.std().item() > 0, peak_mib() - before < 64)
    """
    assert run_python(code, tmp_path / "x.npy").stdout.split() == ["5", "795653", "True", "True"]


def test_methods_accept_numpys_positional_dtype_and_default_keywords():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = fa.FloatBuffer(values)
    for call in (
        lambda x: x.sum(0, "float64"),
        lambda x: x.mean(1, float),
        lambda x: x.var(0, np.dtype("float64")),
        lambda x: x.max(axis=0, out=None),
        lambda x: x.clip(1, 2, out=None),
        lambda x: x.astype("int8", copy=False),
    ):
        same_bits(call(x), call(values))
    assert x.sum(0, True).shape == (1, 3)
    with pytest.raises(TypeError, match=r"sum\(\) gives a new array"):
        x.sum(0, out=np.empty(3))
    for option in ("where", "initial"):
        with pytest.raises(TypeError, match=rf"max\(\) takes no {option}=\. Use x\.data"):
            x.max(**{option: True})


@pytest.mark.parametrize("key", [np.s_[[1, 2], [3, 4]], np.s_[[1, 2], :, [3, 4]]], ids=str)
@pytest.mark.parametrize("make", [fa.FloatBuffer, fa.asarray])
def test_a_gather_from_a_strided_array_copies_only_the_selected_values(key, make):
    values = np.arange(1 << 21, dtype=np.float32).reshape(128, 128, 128)
    x = make(values)[:, :-1]
    tracemalloc.start()
    try:
        picked = x[key].data()
        assert tracemalloc.get_traced_memory()[1] < values.nbytes // 16
    finally:
        tracemalloc.stop()
    assert np.array_equal(picked, values[:, :-1][key])

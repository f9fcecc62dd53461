import pickle
import sys

import numpy as np
import pytest

import float_array as fa
from float_array import ops
from float_array.workers.lazy_pickle import LazyPickle
from tests.ops.feeding import pending
from tests.support import file_tensor, run_python, same_bits

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_elementwise_ops_and_products_stay_chunked_and_read_nothing():
    reads = []
    x = fa.from_chunks(lambda region: (reads.append(region), VALUES[region])[1], (3, 4))
    late, feed = pending(VALUES)

    def results(x, y):
        return [x + y, np.exp(x.T) * 2, x[:, :1] - y[0], x.astype("int8") % 3, x @ y.T, x @ y[0]]

    lazy = results(x, late)
    assert all(isinstance(result, fa.ChunkedFloatArray) for result in lazy) and not reads
    assert isinstance(fa.SharedFloatArray(x) + 1, fa.ChunkedFloatArray)
    feed()
    for result, expected in zip(lazy, results(VALUES, VALUES), strict=True):
        same_bits(result, expected)


@pytest.mark.parametrize("options", [{}, {"misalign": 1}, {"mmap": False}], ids=str)
def test_loaded_weights_applied_to_an_array_in_memory_give_one_in_memory(tmp_path, options):
    weight = file_tensor(tmp_path / "weight", VALUES, **options)
    x = fa.FloatBuffer(VALUES)
    result = x @ weight.T + weight[0, :3]
    assert not isinstance(result, fa.ChunkedFloatArray)
    same_bits(result, VALUES @ VALUES.T + VALUES[0, :3])
    v = ops.variable(weight)
    same_bits(ops.grad((v * v).sum() + (x @ v.T).sum(), v), 2 * VALUES + VALUES.sum(0))


def test_a_lazy_result_that_is_fed_back_is_eventually_materialized():
    reads = []
    weight = np.eye(4, dtype=np.float32)
    h = start = fa.from_chunks(lambda region: (reads.append(region), VALUES[region])[1], (3, 4))
    for _ in range(12):
        h = (h + h @ weight) / 2
    same_bits(h, VALUES)
    assert len(reads) < 100
    for _ in range(1100):
        start = start + 1
    assert not isinstance(start, fa.ChunkedFloatArray)
    same_bits(start, VALUES + 1100)


def test_lazy_results_of_built_in_ops_pickle_without_cloudpickle(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    v = ops.variable(file_tensor(tmp_path / "x", VALUES))
    y = ops.where(v > 3, np.modf(ops.stop_gradient(v))[1], ops.tanh(v % 5)).astype("float64") @ v.T
    for result in (y, ops.grad(ops.tanh(v), v)):
        copy = pickle.loads(pickle.dumps(LazyPickle(result))).open()
        assert isinstance(copy, fa.ChunkedFloatArray)
        same_bits(copy, result)


@pytest.mark.slow
def test_reductions_and_products_stream():
    code = """
        def ones(region):
            return np.ones([part.stop - part.start for part in region], np.float32)
        x = fa.from_chunks(ones, (1 << 14, 1 << 13))
        (x[:9] + 1).sum().wait()
        before = peak_mib()
        flat = x.reshape(-1)
        results = [(x * 2).mean(), x.sum(0)[0], (x @ x[0])[5], (flat @ flat) / x.size]
        print(*[result.item() for result in results], peak_mib() - before)
    """
    *results, grown = map(float, run_python(code).stdout.split())
    assert results == [2, 1 << 14, 1 << 13, 1] and grown < 256  # of 512


@pytest.mark.parametrize("add", [np.add, lambda a, b: fa.blockwise(np.add, a, b)])
def test_a_loop_that_reads_its_result_twice_a_round_takes_linear_time(add):
    reads = []
    x = fa.from_chunks(
        lambda region: (reads.append(region), np.eye(4)[region])[1], (4, 4), "float64"
    )
    for _ in range(200):
        x = add(x, x.T)
    same_bits(x, np.eye(4) * 2.0**200)
    assert len(reads) < 1000


def test_a_sum_of_many_computed_views_stays_lazy():
    x = fa.from_chunks(lambda region: pytest.fail("it was read"), (4, 4))
    total = sum((x * i).T for i in range(100))
    assert "lazy" in repr(total)


@pytest.mark.slow
def test_a_lazy_running_mean_does_not_keep_every_step():
    code = """
        step = {"w": np.ones(1 << 20, np.float32)}
        mean, before = fa.average([step]), peak_mib()
        for _ in range(200):
            mean = fa.average([mean, step], [0.5, 0.5])
        print(mean["w"].data().min(), peak_mib() - before)
    """
    result, grown = map(float, run_python(code).stdout.split())
    assert result == 1 and grown < 300  # of 800

import json
import threading
import weakref
from concurrent.futures import CancelledError, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import float_array as fa
from float_array import ops
from tests.ops.feeding import pending
from tests.support import PATIENCE, eventually, same_bits

LARGE = 600_000


def like_first(x, *_, **__):
    return x


def test_two_pending_vectors_fed_from_other_threads_add_up_and_require_a_gradient():
    (a, feed_a), (b, feed_b) = pending(np.full(10, 2.0)), pending(np.full(10, 2.0))
    a = ops.variable(a)
    c = a + b
    assert (c.shape, c.dtype, c.done()) == ((10,), np.float64, False)
    assert c.requires_grad and not (b + b).requires_grad
    gradient = ops.grad(c * c, a)
    assert not gradient.done()
    for feed in (feed_b, feed_a):
        threading.Thread(target=feed).start()
    same_bits(c.data(timeout=PATIENCE), np.full(10, 4.0))
    same_bits(gradient, np.full(10, 8.0))


def test_an_op_runs_once_after_all_its_inputs_and_splits_its_results():
    calls = []

    def kernel(*values, scale):
        calls.append(values)
        assert not any(x.flags.writeable for x in values)
        return sum(values) * scale, np.array(len(values))

    op = ops.Op("total", kernel, lambda *specs, scale: (specs[0], fa.Spec((), "int64")))
    arrays, feeds = zip(*[pending(np.full(3, i, np.float32)) for i in range(5)], strict=True)
    total, count = ops.dispatch(op, *arrays, scale=2)
    for feed in feeds[::-1]:
        assert not calls and not total.done()
        feed()
    same_bits(total, np.full(3, 20, np.float32))
    assert count.item() == 5 and len(calls) == 1


def test_an_op_needs_no_inputs():
    op = ops.Op("ramp", lambda n: np.arange(n), lambda n: fa.Spec(n, "int64"))
    same_bits(op(n=3), np.arange(3))


def test_shape_and_dtype_errors_are_raised_at_the_call():
    x, feed = pending(np.ones((2, 3), np.float32))
    with pytest.raises(fa.ShapeError, match=r"add\(\).*\(2, 3\) and \(4,\)"):
        x + np.ones(4)
    with pytest.raises(fa.ShapeError, match=r"matmul\(\).*\(2, 3\) and \(2, 3\)"):
        x @ x
    with pytest.raises(fa.DTypeError, match=r"bitwise_and\(\).*float32"):
        x & x
    for axis in (2, -3, (0, 0), (1, -1)):
        with pytest.raises(fa.ShapeError, match="Axes"):
            x.sum(axis)
    with pytest.raises(fa.DTypeError, match="axis"):
        x.sum(1.0)
    with pytest.raises(fa.ShapeError, match="no values"):
        x[:0].max(0)
    with pytest.raises(fa.DTypeError, match="2 inputs, not 1"):
        ops.add(x)
    with pytest.raises(fa.DTypeError, match=r"add\(\).*alpha"):
        ops.add(x, x, alpha=2)
    with pytest.raises(fa.DTypeError, match="takes an Op"):
        ops.dispatch(np.add, x, x)
    feed()


def test_small_ops_on_ready_inputs_run_inline_and_large_ones_elsewhere():
    op = ops.Op("thread", lambda x: np.array(threading.get_ident()), lambda x: fa.Spec((), "int64"))
    assert op(np.ones(10)).item() == threading.get_ident()
    assert op(np.ones(LARGE)).item() != threading.get_ident()


def test_an_op_called_from_a_worker_needs_no_second_thread():
    def work():
        return (fa.FloatBuffer(np.ones(LARGE)) * 2).done()

    assert fa.submit(work).result(PATIENCE)


def test_independent_ops_run_in_parallel():
    meeting = threading.Barrier(2, timeout=PATIENCE)
    op = ops.Op("meet", lambda x: (meeting.wait(), x + 1)[1], like_first)
    x, feed = pending(np.zeros(2))
    a, b = op(x), op(x)
    feed()
    same_bits(a + b, np.full(2, 2.0))


def test_an_op_takes_a_snapshot_of_borrowed_inputs():
    values = np.ones(3)
    late, feed = pending(np.ones(3))
    results = [late + values, fa.chunked(np.ones(3)) + values]
    results.append(ops.Op("same", lambda x: x, like_first)(values) * 2)
    values[:] = 7
    feed()
    for result in results:
        same_bits(result, np.full(3, 2.0))


def test_a_long_pending_chain_needs_no_recursion():
    x, feed = pending(np.zeros(2, np.int64))
    for _ in range(5_000):
        x = x + 1
    feed()
    assert x.data().tolist() == [5_000] * 2


@pytest.mark.parametrize("size", [3, LARGE])
def test_a_kernels_error_reaches_each_reader_downstream(size):
    result = ops.Op("broken", lambda x: 1 / 0, like_first)(np.ones(size))
    for array in (result, (result + 1).sum(), result):
        with pytest.raises(ZeroDivisionError):
            array.data()


def test_a_failed_op_releases_its_inputs():
    values = np.ones(LARGE)
    alive = weakref.ref(values)
    result = ops.Op("broken", lambda x: 1 / 0, like_first)(fa.FloatBuffer.adopt(values))
    del values
    with pytest.raises(ZeroDivisionError):
        result.data()
    eventually(lambda: alive() is None)


def test_cancelling_a_result_stops_its_op_and_not_its_input():
    x, feed = pending(np.ones(2))
    y = x + 1
    assert y.cancel()
    feed()
    with pytest.raises(CancelledError):
        (y * 2).data()
    same_bits(x, np.ones(2))


def test_a_kernels_results_are_checked_against_infer():
    x = np.ones(3, np.float32)
    with pytest.raises(fa.ShapeError, match=r"cut\(\) returned shape \(2,\).*\(3,\)"):
        ops.Op("cut", lambda x: x[1:], like_first)(x).data()
    with pytest.raises(fa.DTypeError, match=r"wide\(\) returned dtype float64"):
        ops.Op("wide", lambda x: np.ones(3), like_first)(x).data()
    with pytest.raises(fa.ShapeError, match="tuple of 2"):
        ops.Op("one", lambda x: x, lambda x: (x, x))(x)[0].data()
    with pytest.raises(fa.DTypeError, match="not a Spec"):
        ops.Op("bare", lambda x: x, lambda x: x.shape)(x)


def test_the_most_specific_kernel_wins_whatever_the_order():
    def marked(number):
        return lambda x: np.array(number)

    kernels = [
        (marked(0), {}),
        (marked(1), {"when": lambda x: x.shape == (2,)}),
        (marked(2), {"dtypes": ["float32", "float16"]}),
        (marked(3), {"dtypes": "float16"}),
        (marked(4), {"dtypes": [np.float32, np.float16], "when": lambda x: x.shape == (2,)}),
    ]
    cases = [(1, "i"), (2, "i"), (1, "f"), (1, "e"), (2, "e")]
    for seed in range(10):
        op = ops.Op("which", None, lambda x: fa.Spec((), "int64"))
        for i in np.random.default_rng(seed).permutation(5):
            op.register(kernels[i][0], **kernels[i][1])
        assert [op(np.ones(*case)).item() for case in cases] == [0, 1, 2, 3, 4]


def test_no_matching_kernel_is_an_error_that_lists_what_there_is():
    def is_square(x):
        return len(set(x.shape)) == 1

    op = ops.Op("narrow", None, like_first)
    op.register(np.negative, "float32")
    op.register(np.negative, ["int8", "int16"], is_square)
    with pytest.raises(fa.DTypeError, match=r"float64.*int16, int8 when is_square; float32"):
        op(np.ones(2))


def test_a_kernel_added_to_a_built_in_op_is_used_by_its_operator(monkeypatch):
    monkeypatch.setattr(ops.add, "_kernels", ops.add._kernels)
    monkeypatch.setattr(ops.add, "_plans", {})
    x = fa.FloatBuffer([200, 1], dtype="uint8")
    assert (x + x).data().tolist() == [144, 2]
    ops.add.register(lambda a, b: a + np.minimum(b, 255 - a), "uint8")
    assert (x + x).data().tolist() == (fa.chunked(x) + x).data().tolist() == [255, 2]


def test_numbers_reach_a_users_kernel_in_the_dtype_of_its_arrays():
    scaled = ops.Op("scaled", np.multiply, like_first)(np.ones(2, np.float16), 3)
    same_bits(scaled, np.full(2, 3, np.float16))


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_ops_run_on_a_users_executor(kind):
    x, feed = pending(np.arange(6.0).reshape(2, 3))
    spawn = get_context("spawn")
    with ThreadPoolExecutor(1) if kind == "threads" else ProcessPoolExecutor(1, spawn) as pool:
        v = ops.variable(x)
        y = ops.sum(ops.mod(ops.matmul(v, x.T, executor=pool), 4, executor=pool), executor=pool)
        feed()
        assert y.item() == ((x.data() @ x.data().T) % 4).sum()
    same_bits(ops.grad(y, v), np.ones((2, 2)) @ x.data())


def test_ops_appear_in_a_trace(tmp_path):
    with fa.trace(tmp_path / "trace.json"):
        ops.tanh(fa.FloatBuffer([1.0]) + 1).sum().wait()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["name"] for e in events if e.get("cat") == "op"] == ["add", "tanh", "sum"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [3, LARGE])
def test_infinities_and_nan_come_without_warnings(size):
    zeros = np.zeros(size, np.float16)
    for x in (fa.FloatBuffer(zeros), fa.chunked(zeros)):
        assert np.isnan((x / x).data()).all()
        assert np.isinf(((x + 6e4) @ (x + 6e4) + (x + 6e4).sum() + 1e9).data())


def test_only_a_users_kernel_is_kept_off_the_librarys_pool(monkeypatch):
    def kernel(x, y):
        return x + y

    kernel.__module__ = "numpy_helpers"  # the name of a kernel's module must not matter
    arrays = [fa.FloatBuffer([1.0])] * 2
    assert ops.Op("mine", kernel, like_first)._plan(arrays, {}).may_block
    assert not ops.add._plan(arrays, {}).may_block
    monkeypatch.setattr(ops.add, "_kernels", ops.add._kernels)
    monkeypatch.setattr(ops.add, "_plans", {})
    ops.add.register(kernel)
    assert ops.add._plan(arrays, {}).may_block


def test_each_built_in_op_has_its_own_help_text():
    built_in = [op for op in vars(ops).values() if isinstance(op, ops.Op)]
    assert len({op.__doc__ for op in built_in}) == len(built_in) > 10
    assert all("Args:" in vars(op)["__doc__"] for op in built_in)

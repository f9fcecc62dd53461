import pickle
import threading

import numpy as np
import pytest

import float_array as fa
from float_array import ops
from float_array.sources.base import owned
from float_array.sources.donation import COUNTS_ARE_EXACT, reclaim
from tests.ops.feeding import address, pending
from tests.support import PATIENCE, eventually, file_tensor, run_python, same_bits

FIRST = [True, False]


@pytest.fixture(params=[10, 300_000], ids=["inline", "background"])
def values(request):
    return np.arange(request.param, dtype=np.float32)


def pending_result(values):
    x, feed = pending(values)
    result = x * 1
    feed()
    return result.wait()


MAKERS = {
    "buffer": fa.FloatBuffer,
    "adopted": lambda v: fa.FloatBuffer.adopt(v.copy()),
    "result": lambda v: (fa.FloatBuffer(v) * 1).wait(),
    "late result": pending_result,
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def test_donated_memory_is_reused_if_nothing_else_refers_to_it(make, values):
    x = make(values)
    before = address(x)
    y = ops.mod(ops.add(x, 1, allow_inplace=FIRST), 7, allow_inplace=FIRST)
    same_bits(y, (values + 1) % 7)
    assert not y.data().flags.writeable
    assert address(y) == before or not COUNTS_ARE_EXACT


@pytest.mark.skipif(COUNTS_ARE_EXACT, reason="needs a Python without the GIL")
def test_without_the_gil_no_memory_is_reclaimed():
    assert reclaim([owned(np.ones(2))], 0) is None


OBSERVERS = {
    "snapshot": lambda x: x.snapshot(),
    "view": lambda x: x[...],
    "shared": fa.SharedFloatArray,
    "data": lambda x: x.data(),
    "dlpack": np.from_dlpack,
    "memoryview": lambda x: memoryview(x.data()),
    "chunked": fa.chunked,
    "deferred": fa.DeferredFloatArray,
    "materialized": lambda x: x.materialize().wait(),
    "gradient": lambda x: ops.grad(v := ops.variable(np.ones(x.shape, "f")), v, seed=x),
}


@pytest.mark.parametrize("observer", OBSERVERS)
def test_donation_does_not_change_earlier_views_and_exports(make, values, observer):
    x = make(values)
    seen = OBSERVERS[observer](x)
    same_bits(ops.negative(x, allow_inplace=True), -values)
    same_bits(seen, values)


@pytest.mark.parametrize(
    "observer", ["snapshot", "view", "shared", "chunked", "deferred", "future"]
)
def test_donating_a_pending_array_does_not_change_earlier_views(values, observer):
    start, feed = pending(values)
    x = start * 1
    seen = x.future if observer == "future" else OBSERVERS[observer](x)
    y = ops.negative(x, allow_inplace=True)
    feed()
    same_bits(y, -values)
    same_bits(seen.result() if observer == "future" else seen, values)


def test_donation_does_not_affect_a_waiting_op_or_thread(make, values):
    x, (late, feed) = make(values), pending(np.float32(0))
    waiting = x + late
    ops.negative(x, allow_inplace=True).wait()
    x, seen = make(values) + late, []
    reader = threading.Thread(target=lambda: seen.append(x.data()))
    reader.start()
    eventually(lambda: x._fa_source.pending._callbacks)
    y = ops.negative(x, allow_inplace=True)
    feed()
    same_bits(y, -values)
    reader.join(PATIENCE)
    same_bits(seen[0], values)
    same_bits(waiting, values)


def test_donation_does_not_overwrite_arrays_saved_for_a_gradient(make, values):
    v, x = ops.variable(values), make(values)
    product = ops.multiply(v, x, allow_inplace=[False, True])
    grown = ops.exp(v * 0)
    total = ops.add(grown, product, allow_inplace=True)
    same_bits(ops.grad(total, [v, grown])[0], values)
    y = ops.exp(v - v.data())
    same_bits(ops.grad(ops.negative(y, allow_inplace=True), v), -np.ones_like(values))


def test_a_foreign_owner_a_file_and_a_writer_keep_their_memory(values, tmp_path):
    foreign, adopted, loaded = values.copy(), values.copy(), file_tensor(tmp_path / "x", values)
    promised, writer = fa.promise(values)
    writer.buffer[...] = values
    writer.finish()
    frozen = fa.ExternalFloatArray(foreign, frozen=True)
    for x in (
        foreign,
        fa.asarray(foreign),
        frozen,
        fa.FloatBuffer.adopt(adopted),
        loaded,
        promised,
    ):
        same_bits(ops.negative(x, allow_inplace=True), -values)
    for kept in (foreign, adopted, fa.load(tmp_path / "x")["x"], writer.buffer):
        same_bits(kept, values)


def test_a_result_of_another_shape_or_dtype_and_a_repeated_input_get_new_memory(make, values):
    same_bits(ops.add(make(values), np.ones((2, 1), "f"), allow_inplace=True), [values + 1] * 2)
    same_bits(ops.astype(make(values), "int32", allow_inplace=True), values.astype("int32"))
    same_bits(ops.max(make(values), allow_inplace=True), values.max())
    for flags in (FIRST, True):
        x = make(values)
        same_bits(ops.add(x, x, allow_inplace=flags), values * 2)
    x = make(values)
    same_bits(ops.subtract(x, x[::-1], allow_inplace=True), values - values[::-1])


def test_a_transposed_result_is_reused_too():
    values = np.arange(600_000, dtype=np.float32).reshape(1000, 600)
    for other in (np.float32(1), values.T.copy(), values.T):
        x = (fa.FloatBuffer(values).T * 1).wait()
        before = address(x)
        y = ops.add(x, other, allow_inplace=FIRST)
        same_bits(y, values.T + other)
        assert address(y) == before or not COUNTS_ARE_EXACT


@pytest.mark.parametrize(
    "wrap", [fa.FloatBuffer, fa.asarray, fa.chunked, fa.SharedFloatArray, None]
)
def test_reading_a_donated_array_always_raises(wrap):
    x = (wrap or pending_result)(np.ones(1, np.float32))
    ops.exp(x, allow_inplace=[True])
    assert (x.shape, x.dtype) == ((1,), np.float32) and "donated" in repr(x)
    reads = [str, float, np.asarray, np.from_dlpack, pickle.dumps, fa.SharedFloatArray, ops.exp]
    reads += [lambda x: x.data(), lambda x: x[0], lambda x: x.T, lambda x: x.wait()]
    reads += [lambda x: x.materialize(), lambda x: fa.submit(print, x), lambda x: 1 + x, fa.chunked]
    reads += {None: [lambda x: x.future], fa.chunked: [lambda x: x.chunks()]}.get(wrap, [])
    for read in reads:
        with pytest.raises(fa.DonatedError, match=r"exp\(\)"):
            read(x)


def test_a_call_that_is_refused_donates_nothing():
    x = fa.FloatBuffer([1, 2])
    with pytest.raises(fa.ShapeError, match="broadcast"):
        ops.add(x, np.ones(3), allow_inplace=True)
    with pytest.raises(fa.ShapeError, match="2 inputs, but 1 flags"):
        ops.add(x, x, allow_inplace=[True])
    with pytest.raises(fa.DTypeError, match="True or False"):
        ops.add(x, x, allow_inplace=[x, x])
    with pytest.raises(fa.DTypeError, match=r"[Ee]xecutor"):
        ops.add(x, x, allow_inplace=True, executor="threads")
    assert x.data().tolist() == [1, 2]


def test_a_users_kernel_gets_the_buffer_if_it_takes_one(values):
    op = ops.Op("double", lambda x, out=None: np.multiply(x, 2, out=out), lambda x: x)
    x = fa.FloatBuffer(values)
    before = address(x)
    y = op(op(x, allow_inplace=True), allow_inplace=True)
    same_bits(y, values * 4)
    assert address(y) == before or not COUNTS_ARE_EXACT


@pytest.mark.slow
@pytest.mark.skipif(not COUNTS_ARE_EXACT, reason="without the GIL, no memory is reused")
def test_a_chain_of_20_adds_needs_one_more_buffer_at_most():
    code = """
        from float_array import ops
        x, writer = fa.promise(fa.Spec(1 << 24))
        writer.buffer[...] = 1
        step = fa.FloatBuffer(writer.buffer)
        before = peak_mib()
        for _ in range(20):
            x = ops.add(x, step, allow_inplace=[True, False])
        writer.finish()
        print(x.max().item(), peak_mib() - before)
    """
    result, grown = map(float, run_python(code).stdout.split())
    assert result == 21 and grown < 64 + 16


@pytest.mark.skipif(not COUNTS_ARE_EXACT, reason="without the GIL, nothing is reused")
def test_a_result_is_reused_though_the_thread_that_made_it_has_yet_to_return():
    x, writer = fa.promise(fa.Spec(1 << 20))
    first, addresses = ops.add(x, 1), []
    cell = first._fa_source.pending
    cell.subscribe(lambda done: addresses.append(done.value.cached.ctypes.data))
    second, done = ops.add(first, 1, allow_inplace=[True, False]), threading.Event()
    second._fa_source.pending.subscribe(lambda _: done.set(), urgent=True)
    cell.subscribe(lambda _: done.wait(PATIENCE))  # delays that thread, as a busy machine would
    del cell
    writer.finish()
    assert second.data().ctypes.data == addresses[0]

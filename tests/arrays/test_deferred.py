import asyncio
import concurrent.futures as cf
import contextlib
import ctypes
import gc
import threading
import traceback
import weakref

import numpy as np
import pytest

import float_array as fa
from tests.platforms import WINDOWS
from tests.support import PATIENCE, random_view, same_bits

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def future():
    return cf.Future()


@pytest.fixture
def x(future):
    return fa.DeferredFloatArray(future, (2, 3))


def test_views_and_shape_queries_do_not_block(future, x):
    view = x.T[1:].reshape(-1, 1, 2)[0]
    weights = fa.WeightMap({"x": x.snapshot(), "view": fa.SharedFloatArray(view)}).materialize()
    assert (view.shape, view.nbytes, len(x), view.done()) == ((1, 2), 8, 2, False)
    assert "pending" in repr(view) and "pending" in repr(weights)
    with pytest.raises(IndexError):
        x[2]
    future.set_result(VALUES)
    assert np.shares_memory(view.data(), x.data())
    same_bits(weights["view"], VALUES.T[1:2])


def test_views_taken_while_pending_agree_with_numpy():
    rng = np.random.default_rng(1)
    for _ in range(200):
        future, source = cf.Future(), rng.random((6, 4, 5), np.float32).T
        x, values = fa.DeferredFloatArray(future, source.shape), source
        for _ in range(4):
            view = random_view(rng, values.shape)
            x, values = view(x), view(values)
        future.set_result(source)
        same_bits(x, values)
        same_bits(x.future.result(), values)


@pytest.mark.slow
def test_a_long_chain_of_views_needs_no_recursion(future):
    x = fa.DeferredFloatArray(future, (100_001,), "int64")
    for _ in range(100_000):
        x = x[1:]
    future.set_result(np.arange(100_001))
    assert x.item() == 100_000


def test_one_readers_timeout_or_cancellation_affects_no_other(future, x):
    async def impatient():
        for waited in (x, x[0], asyncio.wrap_future(x.future), fa.WeightMap({"x": x})):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waited, 0.001)

    asyncio.run(impatient())
    with pytest.raises(TimeoutError):
        x.data(timeout=0)
    assert not x.future.cancel()
    with pytest.raises(cf.InvalidStateError):
        x.future.set_result(None)
    assert not future.cancelled()
    future.set_result(VALUES)
    same_bits(x, VALUES)


def test_its_future_works_with_wait_and_as_completed(future, x):
    cancelled, _writer = fa.promise(fa.Spec(1))
    futures = {x.future, cancelled.future}
    assert cf.wait(futures, timeout=0).not_done == futures
    cancelled.cancel()
    threading.Thread(target=future.set_result, args=(VALUES,)).start()
    assert set(cf.as_completed(futures, PATIENCE)) == futures
    assert x.future in futures and cancelled.future.cancelled()
    same_bits(x.future.result(), VALUES)


def test_cancel_stops_the_producer_and_reaches_every_reader(future, x):
    view, later = x[0], fa.submit(np.sum, x, returns=fa.Spec(()))
    assert x.cancel() and future.cancelled()
    for reader in (x, view, later):
        with pytest.raises(cf.CancelledError):
            reader.data()


def test_cancel_cannot_stop_what_has_started(future, x):
    future.set_running_or_notify_cancel()
    assert not x.cancel()
    future.set_result(VALUES)
    same_bits(x, VALUES)


def test_an_error_reaches_each_reader_each_time_and_its_traceback_does_not_grow(future, x):
    error = KeyError("lost")
    future.set_exception(error)
    depths = set()
    for _ in range(5):
        with pytest.raises(KeyError) as caught:
            x[1].data()
        assert caught.value is error
        depths.add(len(traceback.extract_tb(error.__traceback__)))
    assert len(depths) == 1 and x.done() and "failed" in repr(x)


@pytest.mark.parametrize(
    ("result", "error", "shown"),
    [
        (VALUES.T, fa.ShapeError, r"\(3, 2\).*\(2, 3\)"),
        (VALUES.astype("f8"), fa.DTypeError, "float64.*float32"),
        (None, fa.DTypeError, r"NoneType.*\(2, 3\)"),
    ],
)
def test_a_result_that_was_not_promised_is_an_error_that_shows_both(
    future, x, result, error, shown
):
    future.set_result(result)
    with pytest.raises(error, match=shown):
        x.wait()


def test_a_future_may_give_an_array_that_is_itself_pending(future, x):
    inner, writer = fa.promise(VALUES.T)
    future.set_result(inner.T)
    assert not x.done()
    writer.buffer[...] = VALUES.T
    writer.finish()
    same_bits(x, VALUES)


def test_blocking_on_an_asyncio_future_from_its_own_loop_raises_even_downstream():
    async def main():
        future = asyncio.get_running_loop().create_future()
        x = fa.DeferredFloatArray(future, (2, 3))
        later = fa.submit(np.negative, x, returns=x)
        for reader in (x.data, x[0].wait, later.data, fa.WeightMap({"a": x, "b": later}).wait):
            with pytest.raises(RuntimeError, match="await"):
                reader()
        assert fa.submit(int, "7").result() == 7  # unrelated work may still be waited for
        from_thread = asyncio.create_task(asyncio.to_thread(x.data))
        future.set_result(VALUES)
        same_bits(x, VALUES)  # before the loop has run its callbacks
        same_bits(await later, -VALUES)
        same_bits(await from_thread, VALUES)

    asyncio.run(main())


def test_an_asyncio_task_can_be_the_producer_and_be_cancelled():
    async def main():
        task = asyncio.create_task(asyncio.Event().wait())
        x = fa.DeferredFloatArray(task, ())
        assert x.cancel()
        with pytest.raises(cf.CancelledError):
            await x
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


def test_a_loop_that_closes_first_fails_the_array():
    async def main():
        return fa.DeferredFloatArray(asyncio.get_running_loop().create_future(), ())

    with pytest.raises(fa.FloatArrayError, match="loop closed"):
        asyncio.run(main()).data(timeout=PATIENCE)


def test_a_c_callback_fills_a_promise():
    x, writer = fa.promise(fa.Spec((2, 3)))
    address = writer.buffer.ctypes.data

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def fill(target):
        ctypes.memmove(target, VALUES.ctypes.data, VALUES.nbytes)
        writer.finish()

    if WINDOWS:
        kernel = ctypes.WinDLL("kernel32")
        thread = kernel.CreateThread(None, None, fill, ctypes.c_void_p(address), 0, None)
        same_bits(x, VALUES)
        assert kernel.WaitForSingleObject(thread, PATIENCE * 1000) == 0
    else:
        libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
        assert libc.pthread_create(ctypes.byref(thread), None, fill, ctypes.c_void_p(address)) == 0
        same_bits(x, VALUES)
        libc.pthread_join(thread, None)
    assert x.data().ctypes.data == address and not writer.buffer.flags.writeable
    with pytest.raises(RuntimeError, match="already ended"):
        writer.finish()


def test_a_writer_that_fails_or_is_dropped_fails_the_array():
    x, writer = fa.promise(fa.Spec(3))
    writer.fail(OSError("no signal"))
    with pytest.raises(OSError, match="no signal"):
        x.data()
    x, writer = fa.promise(fa.Spec(3))
    del writer
    with pytest.raises(fa.FloatArrayError, match="dropped unfinished"):
        x.data()


def test_a_with_block_finishes_a_promise_without_a_copy_and_keeps_no_variable_alive():
    x, writer = fa.promise(VALUES)
    unrelated = np.zeros(1)
    watch = weakref.ref(unrelated)
    with writer as out:
        out[...] = VALUES
    del unrelated
    assert watch() is None
    same_bits(x, VALUES)
    assert np.shares_memory(x.data(), out) and not out.flags.writeable
    with pytest.raises(fa.PendingError, match="already ended"), writer:
        pass
    x, writer = fa.promise(VALUES)
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(writer)
    assert np.shares_memory(x.data(), out)


@pytest.mark.parametrize("keeps_variable", [True, False])
def test_an_export_of_the_buffer_cannot_change_a_finished_array(keeps_variable):
    x, writer = fa.promise(fa.Spec(3, "uint8"))
    with writer as out:
        view = memoryview(out)
        if not keeps_variable:
            del out
    view[0] = 1
    assert not x.data().any()


def test_an_export_is_found_when_several_parameters_share_one_reference():
    def finish(writer, first, second):  # since Python 3.14, these borrow the caller's reference
        writer.finish()

    x, writer = fa.promise(fa.Spec(3, "uint8"))
    out = writer.buffer
    view = memoryview(out)
    finish(writer, out, out)
    view[0] = 1
    assert not x.data().any()


def test_a_view_that_another_thread_makes_during_finish_is_read_only(monkeypatch):
    x, writer = fa.promise(fa.Spec(3))
    has_views, views = writer._has_views, []
    monkeypatch.setattr(writer, "_has_views", lambda: has_views() or views.append(writer.buffer[:]))
    writer.finish()
    assert np.shares_memory(views[0], x.data()) and not views[0].flags.writeable


@pytest.mark.parametrize(
    ("raised", "read"), [(OSError, OSError), (KeyboardInterrupt, fa.PendingError)]
)
def test_an_exception_in_a_with_block_fails_the_array_and_propagates(raised, read):
    x, writer = fa.promise(VALUES)
    with pytest.raises(raised), writer:
        raise raised("no signal")
    with pytest.raises(read, match="no signal"):
        x.data()


def test_a_with_block_may_end_its_promise_early():
    x, writer = fa.promise(fa.Spec(()))
    with pytest.raises(OSError, match="later"), writer:
        writer.finish()
        raise OSError("later")
    assert x.item() == 0


@pytest.mark.parametrize(
    "reader", [lambda x: x[0], lambda x: x.future, lambda x: x + 1, lambda x: fa.submit(np.sum, x)]
)
def test_a_writer_is_not_cancelled_while_anything_waits_for_its_array(reader):
    x, writer = fa.promise(VALUES)
    waiting = reader(x)
    del x
    gc.collect()
    assert not writer.cancelled
    writer.finish()
    del waiting
    assert not writer.cancelled


def test_a_writer_is_cancelled_when_its_array_is_cancelled_or_dropped(caplog):
    x, writer = fa.promise(VALUES)
    x.cancel()
    with writer:
        assert writer.cancelled
    assert writer.cancelled
    x, writer = fa.promise(VALUES)
    call = fa.submit(np.sum, x)
    del x
    assert not writer.cancelled and call.cancel() and writer.cancelled
    del writer
    assert not caplog.text


def test_a_done_callback_can_wait_for_a_dependent_array():
    x, writer = fa.promise(fa.Spec(()))
    seen = []
    x.future.add_done_callback(lambda _: seen.append(later.item()))
    later = fa.submit(lambda v: v + 1, x, returns=x)
    writer.finish()
    assert seen == [1]

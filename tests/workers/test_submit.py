import asyncio
import collections
import concurrent.futures as cf
import gc
import threading
import traceback
import weakref

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.platforms import posix_only
from tests.support import PATIENCE, eventually, run_python, same_bits

SCALAR = fa.Spec(())
Pair = collections.namedtuple("Pair", "left right")


def explode(x):
    doubled = x * 2
    try:
        return doubled.no_such_thing, x.no_such_thing
    except AttributeError as error:
        raise ZeroDivisionError("boom") from error


def test_arrays_are_passed_as_read_only_ndarrays_and_other_arguments_unchanged():
    x, other, words = fa.FloatBuffer([1.0]), [1, "a"], np.array(["a"])
    ordered = collections.OrderedDict(k=np.ones(1))
    args, kwargs = fa.submit(
        lambda *args, **kwargs: (args, kwargs),
        [x, other, Pair(x, 2)],
        fa.WeightMap({"w": x}),
        ordered,
        fn=(x,),
        words=words,
    ).result()
    assert type(args[1]) is dict and type(args[2]) is collections.OrderedDict
    for seen in (args[0][0], args[0][2].left, args[1]["w"], args[2]["k"], kwargs["fn"][0]):
        assert type(seen) is np.ndarray and not seen.flags.writeable
    assert args[0][1] is other and kwargs["words"].tolist() == ["a"]
    assert np.shares_memory(args[0][0], x.data()) and ordered["k"].flags.writeable


def test_the_function_sees_a_snapshot_from_the_time_of_the_call():
    gate, writer = fa.promise(SCALAR)
    batch, names = np.zeros(3), {}
    names["batch"] = fa.asarray(batch)
    total = fa.submit(lambda _, a, b: a.sum() + b["batch"].sum(), gate, batch, names)
    batch += 1
    names.clear()
    writer.finish()
    assert total.result() == 0


def test_results_take_the_form_of_returns():
    x = np.arange(3, dtype=np.float32)
    first, named = fa.submit(
        lambda v: (v.size, {"neg": -v}), x, returns=(fa.Spec((), "int32"), {"neg": x})
    )
    assert isinstance(first, fa.DeferredFloatArray) and isinstance(named, fa.WeightMap)
    same_bits(first, np.int32(3))
    same_bits(named["neg"], -x)


@pytest.mark.parametrize(
    ("result", "returns", "message"),
    [
        (
            np.ones((31, 4), "f"),
            fa.Spec((32, 4)),
            r"embed\(\) returned shape \(31, 4\), but submit",
        ),
        (np.ones(2), fa.Spec(2), "float64.*float32"),
        (1.5, fa.Spec((), "int64"), "float32.*int64"),
        ((1.0,), (SCALAR, SCALAR), "1 results.*tuple of 2"),
        ({"a": 1.0}, {"b": SCALAR}, 'Missing: "b". Unexpected: "a"'),
        ({"a": [1.0]}, {"a": SCALAR}, 'for "a", shape'),
    ],
)
def test_a_result_that_was_not_promised_is_an_error(result, returns, message):
    def embed():
        return result

    out = fa.submit(embed, returns=returns)
    with pytest.raises(fa.FloatArrayError, match=message):
        (out[0] if isinstance(out, tuple) else out).wait()


def test_a_bare_shape_in_returns_shows_the_right_call():
    with pytest.raises(fa.ShapeError, match=r"Spec\(\(3, 4\)\)"):
        fa.submit(np.ones, 3, returns=(3, 4))


def test_without_returns_it_is_a_future_that_can_also_be_awaited():
    release = threading.Event()
    future = fa.submit(lambda: release.wait() and "any object")

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.001)
        release.set()
        return await future

    assert isinstance(future, cf.Future) and asyncio.run(main()) == "any object"
    assert cf.wait([future]).done == {future} and future.exception() is None


def test_waiting_work_holds_no_worker_and_can_be_cancelled():
    gate, writer = fa.promise(SCALAR)
    ran = []
    with cf.ThreadPoolExecutor(1) as pool:
        kept, dropped = (fa.submit(ran.append, gate, executor=pool) for _ in range(2))
        assert fa.submit(int, executor=pool).result(PATIENCE) == 0
        assert dropped.cancel() and dropped.cancelled() and not gate.done()
        writer.finish()
        kept.result(PATIENCE)
    assert len(ran) == 1


@pytest.mark.slow
def test_a_chain_of_100_000_steps_finishes_and_frees_each_step():
    run_python("""
        x, writer = fa.promise(fa.Spec(25_000))  # 100 kB a step, 10 GB in all
        for _ in range(100_000):
            x = fa.submit(np.add, x, 1, returns=x)
        built = peak_mib()
        writer.finish()
        assert x[0].item() == 100_000
        # With no GIL each thread has a heap of its own, so what the main one frees is not reused.
        most = 30 if getattr(sys, "_is_gil_enabled", lambda: True)() else 100
        assert peak_mib() - built < most, (built, peak_mib())
    """)


@pytest.mark.slow
def test_the_same_error_propagates_through_a_long_chain():
    x, writer = fa.promise(SCALAR)
    for _ in range(20_000):
        x = fa.submit(np.negative, x, returns=SCALAR)
    writer.fail(error := KeyError("first"))
    assert x.future.exception(PATIENCE) is error


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.data(),
        lambda x: x.future.result(),
        lambda x: cf.wait([x.future]),
        lambda x: asyncio.run(asyncio.wait_for(x, None)),
        lambda x: list(fa.WeightMap({"x": x}).as_completed()),
    ],
)
def test_waiting_inside_workers_does_not_deadlock(wait):
    def nest(depth):
        if not depth:
            return 0.0
        inner = fa.submit(nest, depth - 1, returns=SCALAR)
        wait(inner)
        return inner.item() + 1

    assert (
        fa.submit(nest, fa._runtime.pool.SIZE + 30).result(PATIENCE) == fa._runtime.pool.SIZE + 30
    )


def test_a_pool_that_is_shut_down_fails_everything_downstream():
    pool, started, release = cf.ThreadPoolExecutor(1), threading.Event(), threading.Event()
    running = fa.submit(
        lambda: started.set() or release.wait() * 1.0, returns=SCALAR, executor=pool
    )
    queued = fa.submit(float, returns=SCALAR, executor=pool)
    after = [fa.submit(np.negative, x, returns=x, executor=pool) for x in (queued, running)]
    started.wait()
    pool.shutdown(wait=False, cancel_futures=True)
    release.set()
    with pytest.raises(cf.CancelledError):
        after[0].data(timeout=PATIENCE)
    with pytest.raises(RuntimeError, match="after shutdown"):
        after[1].data(timeout=PATIENCE)
    assert running.item() == 1


def test_a_failure_that_nobody_reads_is_logged_once(caplog):
    def logged():
        return [record for record in caplog.records if "boom" in str(record.exc_info)]

    read = fa.submit(explode, 1)
    assert isinstance(read.exception(), ZeroDivisionError)
    unread = fa.submit(np.negative, fa.submit(explode, 1, returns=SCALAR), returns=SCALAR)
    eventually(unread.done)
    assert not logged()
    del read, unread
    gc.disable()  # dropping it is enough
    try:
        eventually(logged)
    finally:
        gc.enable()
    assert len(logged()) == 1


def test_an_unread_failure_on_a_standard_pool_is_logged_without_a_garbage_collection(caplog):
    gc.disable()
    try:
        with cf.ThreadPoolExecutor(1) as pool:
            fa.submit(explode, 1, executor=pool)
        eventually(lambda: any("boom" in str(record.exc_info) for record in caplog.records))
    finally:
        gc.enable()


def test_a_call_that_is_queued_on_a_standard_pool_can_be_cancelled_but_a_running_one_cannot():
    started, release, ran = threading.Event(), threading.Event(), []
    with cf.ThreadPoolExecutor(1) as pool:
        running = fa.submit(lambda: started.set() or release.wait(PATIENCE), executor=pool)
        queued = fa.submit(ran.append, 1, executor=pool)
        assert started.wait(PATIENCE) and queued.cancel() and not running.cancel()
        release.set()
    assert running.result() and queued.cancelled() and not ran


def test_a_standard_pool_whose_initializer_fails_gives_its_error_to_the_call():
    with cf.ThreadPoolExecutor(1, initializer=lambda: 1 / 0) as pool:
        assert isinstance(fa.submit(int, executor=pool).exception(PATIENCE), cf.BrokenExecutor)


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", ">f4", "f8", "g", "c16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("extra", [1, [1]], ids=["flat", "with a container"])
def test_an_ndarray_of_any_layout_is_received_as_an_aligned_read_only_snapshot(dtype, extra):
    for take in (np.s_[...], np.s_[::-2, 1:], np.s_[:0], np.s_[1, 2, ...]):
        given = np.arange(12).reshape(4, 3).astype(dtype).T.copy().T[take]
        expected = given.astype(given.dtype.newbyteorder("="))
        call = fa.submit(lambda a, _, b: (a is b, a), given, extra, b=given)
        given[...] = 0
        is_one_object, got = call.result(PATIENCE)
        assert is_one_object and got.dtype == expected.dtype and np.array_equal(got, expected)
        assert got.flags.aligned and got.flags.c_contiguous
        with pytest.raises(ValueError, match="WRITEABLE"):
            got.flags.writeable = True


@pytest.mark.parametrize("standard", [False, True])
def test_a_kept_failure_keeps_its_traceback_but_not_its_inputs(standard):
    values = np.ones(10)
    alive = weakref.ref(values)
    with cf.ThreadPoolExecutor(1) as pool:
        executor = pool if standard else None
        failed = fa.submit(explode, fa.FloatBuffer.adopt(values), returns=SCALAR, executor=executor)
        wrong = fa.submit(
            np.asarray, fa.FloatBuffer.adopt(values), returns=SCALAR, executor=executor
        )
        skipped = fa.submit(np.add, failed, fa.FloatBuffer.adopt(values), executor=executor)
        del values
        errors = [failed.future.exception(), wrong.future.exception(), skipped.exception()]
    eventually(lambda: alive() is None)
    assert "in explode" in "".join(traceback.format_exception(errors[0]))


@pytest.mark.slow
@posix_only("forks")
def test_it_works_after_a_fork_and_what_stayed_in_the_parent_is_an_error():
    run_python("""
        import os, threading
        release = threading.Event()
        assert fa.submit(int, "1").result() == 1
        busy = fa.submit(lambda: release.wait() * 1.0, returns=fa.Spec(()))
        if os.fork() == 0:
            assert fa.submit(int, "2").result(60) == 2
            try:
                busy.data(timeout=60)
            except fa.FloatArrayError as error:
                os._exit(0 if "forked" in str(error) else 1)
            os._exit(1)
        assert os.wait()[1] == 0
        release.set()
        assert busy.item() == 1
    """)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["None", "cf.ThreadPoolExecutor(1)", "cf.ProcessPoolExecutor(1)"])
def test_work_in_flight_finishes_at_exit_and_an_unread_failure_is_reported(pool, tmp_path):
    code = f"""
        import concurrent.futures as cf
        pool = {pool}
        x, writer = fa.promise(fa.Spec(()))
        never, other_writer = fa.promise(fa.Spec(()))
        fa.submit(print, never)
        for _ in range(300):
            x = fa.submit(np.add, x, 1, returns=x, executor=pool)
        fa.submit(np.save, sys.argv[1], x, executor=pool)
        kept = fa.submit(int, "unread", executor=pool)
        writer.finish()
    """
    done = run_python(code, tmp_path / "x.npy")
    assert np.load(tmp_path / "x.npy") == 300
    assert done.stderr.count("nobody read") == 1 and "'unread'" in done.stderr


def test_prefetch_starts_work_in_advance_and_raises_in_order():
    started = []

    def items():
        for i in range(5):
            started.append(i)
            yield i
        raise OSError("the end")

    ahead = fa.prefetch(items(), ahead=2)
    assert [(next(ahead), len(started)) for _ in range(5)] == [
        (0, 3),
        (1, 4),
        (2, 5),
        (3, 5),
        (4, 5),
    ]
    with pytest.raises(OSError, match="the end"):
        next(ahead)
    assert list(fa.prefetch(range(3), 0)) == [0, 1, 2]

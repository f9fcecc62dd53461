import concurrent.futures as cf
import threading
import time

import numpy as np
import pytest

import float_array as fa
from float_array._runtime.pool import SIZE
from float_array.system import CORES
from float_array.training import SGD, Network, dense, squared_error
from tests.support import PATIENCE, run_python

SLOW = fa.from_chunks(lambda _: time.sleep(0.002) or np.ones(1, np.float32), (1,))
INNER = {
    "a call": lambda: fa.submit(int).result(),
    "a chain": lambda: fa.submit(abs, fa.submit(float, returns=fa.Spec(()))).result(),
    "through wait": lambda: cf.wait([fa.submit(int)]),
    "the library's work": lambda: SLOW.materialize().wait(),
}


@pytest.mark.slow
@pytest.mark.parametrize("inner", INNER)
def test_calls_that_wait_for_work_of_their_own_share_a_few_threads(inner):
    queued, before = threading.Event(), threading.active_count()

    def outer():
        queued.wait(PATIENCE)
        INNER[inner]()
        return threading.active_count()

    calls = [fa.submit(outer) for _ in range(400 + 10 * CORES)]
    queued.set()
    assert max(call.result(PATIENCE) for call in calls) - before < 100 + 5 * CORES


def test_many_calls_may_wait_for_one_that_was_submitted_after_them():
    x, writer = fa.promise(fa.Spec(()))
    calls = [fa.submit(lambda: x.item()) for _ in range(100 + 3 * CORES)]
    fa.submit(lambda: writer.finish())
    assert not cf.wait(calls, PATIENCE).not_done


def test_calls_that_sleep_delay_none_of_the_librarys_work(tmp_path):
    wake, large = threading.Event(), fa.asarray(np.ones(1 << 17, np.float32))
    for _ in range(2 * SIZE):
        fa.submit(wake.wait)
    try:
        fa.save_async({"w": SLOW}, tmp_path).result(PATIENCE)
        fa.to_shared_memory(fa.load(tmp_path).materialize()).wait(PATIENCE)
        (large + large).wait(PATIENCE)
        model = Network([dense("out", 1, 1)], squared_error, SGD(0.1))
        model.train({"input": SLOW[None], "labels": SLOW[None]}).wait(PATIENCE)
    finally:
        wake.set()


@pytest.mark.slow
def test_reads_that_outlast_their_timeouts_leave_no_threads_behind():
    code = """
        import contextlib, threading, time
        release = threading.Event()
        for _ in range(20):
            x = fa.from_chunks(lambda _: release.wait() and np.ones(1, np.float32), (1,))
            with contextlib.suppress(TimeoutError):
                x.data(timeout=0)
        assert threading.active_count() > 20
        release.set()
        deadline = time.monotonic() + 30
        while threading.active_count() > 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        print(threading.active_count())
    """
    assert int(run_python(code).stdout) <= 3

"""Race tests, in which several threads run the same step. They find the most without the GIL."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import float_array as fa
from float_array import ops
from float_array._runtime.cancel_scope import CancelScope
from float_array._runtime.cell import Cell, join
from float_array._runtime.jobs import Job
from float_array._runtime.pool import Pool
from float_array._runtime.serial_queue import SerialQueue
from float_array.errors import PendingError
from float_array.storage.mmap import Descriptor
from tests.support import PATIENCE, eventually

THREADS = 4


@pytest.fixture(autouse=True)
def quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def run_racing(work, count=THREADS):
    """Call `work(number)` on `count` threads at once, and return the results.

    The threads yield at every line of the library, so a race shows up reliably, even on one core.
    """
    start = threading.Barrier(count, timeout=PATIENCE)

    def yield_thread(frame, event, _):
        if frame.f_globals["__name__"].startswith("float_array."):
            if event == "line":
                time.sleep(0)
            return yield_thread

    def run(number):
        start.wait()
        sys.settrace(yield_thread)
        try:
            return work(number)
        finally:
            sys.settrace(None)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def test_one_thread_resolves_a_cell_and_the_others_see_its_value():
    cells = [Cell() for _ in range(200)]
    seen = run_racing(
        lambda thread: [(cell.resolve(thread), cell.done and cell.value) for cell in cells]
    )
    for cell, outcomes in zip(cells, zip(*seen, strict=True), strict=True):
        assert outcomes == tuple((thread == cell.value, cell.value) for thread in range(THREADS))


def test_a_callback_runs_once_while_other_threads_resolve_the_cell():
    cells, seen = [Cell() for _ in range(100)], []

    def work(thread):
        for cell in cells:
            cell.resolve(thread) if thread % 2 else cell.subscribe(
                lambda cell: seen.append((thread, cell))
            )

    run_racing(work)
    assert len(seen) == len(set(seen)) == 2 * len(cells)


def test_a_join_resolves_when_its_inputs_resolve_concurrently():
    rows = [[Cell() for _ in range(THREADS)] for _ in range(50)]
    joins = [join(row) for row in rows]
    run_racing(lambda thread: [row[thread].resolve(None) for row in rows])
    assert all(cell.done for cell in joins)


def test_a_job_either_runs_or_is_cancelled():
    ran = []
    jobs = [Job(ran.append, (i,)) for i in range(100)]
    run_racing(lambda thread: [job.cancel() if thread % 2 else job._run() for job in jobs])
    assert sorted(ran) == [i for i, job in enumerate(jobs) if not job.cancelled]
    assert all(job.done for job in jobs)


def test_a_pool_runs_every_job_and_ends_with_all_its_slots_free():
    unfinished, ran = {}, []
    pool = Pool(2, unfinished)

    def job():
        if len(ran) % 2 and pool.release_slot() and len(ran) % 3:
            pool.reacquire_slot()
        ran.append(None)

    run_racing(lambda _: [pool.post(job) for _ in range(100)])
    eventually(lambda: not unfinished and len(pool._free_slots) == 2)
    assert len(ran) == 100 * THREADS and not pool._excess and not pool._blocked


def test_no_job_is_left_behind_by_a_worker_that_is_about_to_go_idle():
    pool = Pool(1)
    for _ in range(500):
        pool.post((ran := threading.Event()).set)
        assert ran.wait(PATIENCE)


def test_a_scope_waits_for_all_its_helpers():
    scope, left = CancelScope(), []

    def body():
        scope._unstarted += [lambda: left.append(None)] * (100 * THREADS)
        run_racing(lambda _: [scope._run_helper() for _ in range(100)])
        assert not scope.busy

    scope.run(body)
    assert len(left) == 100 * THREADS


def test_each_key_keeps_its_order_while_threads_add_and_finish_calls():
    queue, seen, exclusive = SerialQueue(), ([], []), (threading.Lock(), threading.Lock())

    def visit(key, mark):
        assert exclusive[key].acquire(blocking=False)
        time.sleep(0)
        seen[key].append(mark)
        exclusive[key].release()

    def work(thread):
        for i in range(20):
            queue.wait_for_capacity(2)
            call = queue.run(visit, thread % 2, (thread, i), key=thread % 2)
            queue.run(int, after=(broken := Cell()), key=thread % 2).subscribe(
                lambda c: c.failure.read()
            )
            broken.fail(KeyError())
        call.result(PATIENCE)

    run_racing(work)
    for thread in range(THREADS):
        assert [i for who, i in seen[thread % 2] if who == thread] == list(range(20))
    eventually(lambda: not queue._state.jobs and queue.has_capacity(1))


def test_threads_that_read_one_view_of_a_pending_array_agree():
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    views = [fa.submit(np.negative, values, returns=values)[1:].T[::2] for _ in range(10)]
    for seen in run_racing(lambda _: [view.data().tolist() for view in views]):
        assert seen == [(-values)[1:].T[::2].tolist()] * len(views)


def test_memory_that_another_thread_starts_to_read_is_never_reused():
    arrays = [fa.FloatBuffer(np.ones(4, np.float32)) for _ in range(20)]
    step, seen = threading.Barrier(2, timeout=PATIENCE), []

    def work(thread):
        for x in arrays:
            step.wait()
            if thread:
                ops.negative(x, allow_inplace=True).wait()
                continue
            try:
                seen.append(x.data())
            except fa.DonatedError:
                seen.append(np.ones(4))

    run_racing(work, 2)
    assert np.array_equal(seen, np.ones((len(arrays), 4)))


def test_a_reader_fails_at_once_when_another_thread_drops_the_writer():
    x, *writers = fa.promise(fa.Spec(1))

    def drop():
        eventually(lambda: x._fa_source.pending._callbacks)
        writers.clear()

    threading.Thread(target=drop).start()
    start = time.monotonic()
    with pytest.raises(PendingError):
        x.wait(PATIENCE)
    assert time.monotonic() - start < PATIENCE


def test_a_descriptor_is_closed_once():
    closed, descriptors = [], [Descriptor(os.open(os.devnull, os.O_RDONLY)) for _ in range(100)]
    numbers = sorted(descriptor.fd for descriptor in descriptors)
    run_racing(lambda _: [descriptor.close(closed.append) for descriptor in descriptors])
    assert sorted(closed) == numbers
    for number in numbers:
        os.close(number)

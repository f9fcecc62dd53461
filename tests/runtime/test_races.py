"""Real threads, let loose on one step at once. They find the most without the GIL."""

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


def together(work, count=THREADS):
    """What `work(number)` gives on each thread.

    They give way at each line of the library, so that a race needs no luck, and no second core.
    """
    start = threading.Barrier(count, timeout=PATIENCE)

    def give_way(frame, event, _):
        if frame.f_globals["__name__"].startswith("float_array."):
            if event == "line":
                time.sleep(0)
            return give_way

    def run(number):
        start.wait()
        sys.settrace(give_way)
        try:
            return work(number)
        finally:
            sys.settrace(None)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def test_one_thread_ends_a_cell_and_the_others_find_that_end():
    cells = [Cell() for _ in range(200)]
    seen = together(lambda me: [(cell.resolve(me), cell.done and cell.value) for cell in cells])
    for cell, ends in zip(cells, zip(*seen, strict=True), strict=True):
        assert ends == tuple((me == cell.value, cell.value) for me in range(THREADS))


def test_a_callback_runs_once_whoever_ends_the_cell_meanwhile():
    cells, seen = [Cell() for _ in range(100)], []

    def work(me):
        for cell in cells:
            cell.resolve(me) if me % 2 else cell.subscribe(lambda cell: seen.append((me, cell)))

    together(work)
    assert len(seen) == len(set(seen)) == 2 * len(cells)


def test_a_join_ends_when_its_inputs_end_at_once():
    rows = [[Cell() for _ in range(THREADS)] for _ in range(50)]
    joins = [join(row) for row in rows]
    together(lambda me: [row[me].resolve(None) for row in rows])
    assert all(cell.done for cell in joins)


def test_a_job_either_runs_or_is_cancelled():
    ran = []
    jobs = [Job(ran.append, (i,)) for i in range(100)]
    together(lambda me: [job.cancel() if me % 2 else job._run() for job in jobs])
    assert sorted(ran) == [i for i, job in enumerate(jobs) if not job.cancelled]
    assert all(job.done for job in jobs)


def test_a_pool_runs_every_job_and_ends_with_all_its_places():
    unfinished, ran = {}, []
    pool = Pool(2, unfinished)

    def job():
        if len(ran) % 2 and pool.release_slot() and len(ran) % 3:
            pool.reacquire_slot()
        ran.append(None)

    together(lambda _: [pool.post(job) for _ in range(100)])
    eventually(lambda: not unfinished and len(pool._free) == 2)
    assert len(ran) == 100 * THREADS and not pool._owed and not pool._waiting


def test_no_job_is_left_behind_by_a_worker_that_is_about_to_rest():
    pool = Pool(1)
    for _ in range(500):
        pool.post((ran := threading.Event()).set)
        assert ran.wait(PATIENCE)


def test_a_scope_waits_for_all_its_helpers():
    scope, left = CancelScope(), []

    def body():
        scope._unstarted += [lambda: left.append(None)] * (100 * THREADS)
        together(lambda _: [scope._help() for _ in range(100)])
        assert not scope.busy

    scope.run(body)
    assert len(left) == 100 * THREADS


def test_each_line_keeps_its_order_while_threads_join_and_leave_it():
    turns, seen, alone = SerialQueue(), ([], []), (threading.Lock(), threading.Lock())

    def visit(key, mark):
        assert alone[key].acquire(blocking=False)
        time.sleep(0)
        seen[key].append(mark)
        alone[key].release()

    def work(me):
        for i in range(20):
            turns.wait_for_capacity(2)
            call = turns.run(visit, me % 2, (me, i), key=me % 2)
            turns.run(int, after=(broken := Cell()), key=me % 2).subscribe(
                lambda c: c.failure.read()
            )
            broken.fail(KeyError())
        call.result(PATIENCE)

    together(work)
    for me in range(THREADS):
        assert [i for who, i in seen[me % 2] if who == me] == list(range(20))
    eventually(lambda: not turns._lines.turns and turns.has_capacity(1))


def test_threads_that_read_one_view_of_a_pending_array_agree():
    values = np.arange(24, dtype=np.float32).reshape(4, 6)
    views = [fa.submit(np.negative, values, returns=values)[1:].T[::2] for _ in range(10)]
    for seen in together(lambda _: [view.data().tolist() for view in views]):
        assert seen == [(-values)[1:].T[::2].tolist()] * len(views)


def test_memory_that_another_thread_takes_hold_of_is_never_reused():
    arrays = [fa.FloatBuffer(np.ones(4, np.float32)) for _ in range(20)]
    step, seen = threading.Barrier(2, timeout=PATIENCE), []

    def work(me):
        for x in arrays:
            step.wait()
            if me:
                ops.negative(x, allow_inplace=True).wait()
                continue
            try:
                seen.append(x.data())
            except fa.DonatedError:
                seen.append(np.ones(4))

    together(work, 2)
    assert np.array_equal(seen, np.ones((len(arrays), 4)))


def test_a_reader_hears_at_once_of_a_writer_that_another_thread_drops():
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
    together(lambda _: [descriptor.close(closed.append) for descriptor in descriptors])
    assert sorted(closed) == numbers
    for number in numbers:
        os.close(number)

"""A TaskGroup cancels the calls that a process pool has already sent towards its workers."""

import concurrent.futures as cf
import multiprocessing
import os
from functools import partial

import loky
import numpy as np
import pytest

import float_array as fa
from tests.support import PATIENCE, eventually
from tests.workers import probes

pytestmark = pytest.mark.slow

SPEC = fa.Spec((4,))


@pytest.fixture(scope="module", params=["standard", "loky"])
def processes(request):
    if request.param == "loky":
        executor = loky.ProcessPoolExecutor(1)
    else:
        executor = cf.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with executor:
        yield executor


def is_sent(call):
    return call._cell._sent is not None and call._cell._output is not None


def test_a_group_cancels_the_calls_behind_a_running_one_without_waiting_for_it(processes, tmp_path):
    gate = probes.Gate()
    pool = fa.BufferPool(SPEC, 1)
    running = fa.submit(probes.pass_gate, gate.address, executor=processes)
    with gate:
        with fa.TaskGroup() as group:
            frame, writer = pool.promise()
            writer.finish()
            calls = [fa.submit(probes.keep, frame, executor=processes)]
            calls += [fa.submit(os.mkdir, tmp_path / str(i), executor=processes) for i in range(9)]
            eventually(lambda: is_sent(calls[0]))
            group.cancel()
            assert all(call.cancelled() for call in calls)
        del frame
        pool.promise(PATIENCE)[1].finish()
    assert running.result(PATIENCE) == "finished"
    with pytest.raises(IndexError):
        fa.submit(probes.kept_total, executor=processes).result(PATIENCE)
    assert not os.listdir(tmp_path)
    shared = fa.to_shared_memory(np.zeros(4))
    assert probes.SHARED in fa.submit(probes.backing, shared, executor=processes).result(PATIENCE)


def test_a_group_waits_for_a_call_that_a_worker_has_started(processes):
    gate = probes.Gate()
    with fa.TaskGroup() as group:
        running = fa.submit(probes.pass_gate, gate.address, executor=processes)
        with gate:
            group.cancel()
            assert not running.done()
    assert running.result(0) == "finished"


def test_a_call_that_waits_for_an_array_inside_an_object_can_be_cancelled(processes):
    x, writer = fa.promise(SPEC)
    call = fa.submit(partial(probes.identity, x), executor=processes)
    fa.submit(int, executor=processes).result(PATIENCE)
    try:
        assert call.cancel()
    finally:
        writer.finish()

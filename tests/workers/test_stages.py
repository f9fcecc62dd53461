"""A `submit` call without `returns=` as the argument of the next call, on each kind of executor."""

import concurrent.futures as cf
import multiprocessing
import operator
from contextlib import ExitStack

import numpy as np
import pytest

import float_array as fa
from tests.support import PATIENCE, same_bits

FRAME = np.float32([0, 3, 0, 5])


@pytest.fixture(
    scope="module",
    params=[
        "default",
        "threads",
        pytest.param("processes", marks=pytest.mark.slow),
        pytest.param("dask", marks=pytest.mark.slow),
    ],
)
def executor(request):
    """An executor with one worker, which a waiting call would use up, or the default pool."""
    with ExitStack() as stack:
        if request.param == "dask":
            pytest.importorskip("distributed")
            from tests.workers.cluster import local_cluster

            yield fa.DaskExecutor(stack.enter_context(local_cluster(workers=1)))
        elif request.param == "processes":
            yield stack.enter_context(
                cf.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
        else:
            yield (
                stack.enter_context(cf.ThreadPoolExecutor(1))
                if request.param == "threads"
                else None
            )


def three_stages(executor):
    """Return a frame's writer, and three calls that each take the previous result."""
    frame, writer = fa.promise(FRAME)
    found = fa.submit(np.flatnonzero, frame, executor=executor)
    picked = fa.submit(np.take, FRAME, indices=found, executor=executor)
    total = fa.submit(np.sum, [picked, picked], returns=fa.Spec(()), executor=executor)
    return writer, found, picked, total


def test_a_result_of_unknown_shape_feeds_the_next_call_which_holds_no_worker_until_then(executor):
    writer, found, picked, total = three_stages(executor)
    assert fa.submit(abs, -1, executor=executor).result(PATIENCE) == 1
    assert not (found.done() or picked.done() or total.done())
    writer.buffer[...] = FRAME
    writer.finish()
    assert total.data(timeout=PATIENCE) == 16
    same_bits(picked.result(), np.float32([3, 5]))


def test_a_result_feeds_a_call_on_another_executor(executor):
    there = fa.submit(np.flatnonzero, fa.submit(np.negative, FRAME), executor=executor)
    assert fa.submit(np.ndarray.tolist, there).result(PATIENCE) == [1, 3]


def test_the_error_of_a_stage_fails_the_later_stages(executor):
    failed = fa.submit(operator.truediv, 1, 0, executor=executor)
    second = fa.submit(abs, failed, executor=executor)
    third = fa.submit(np.sum, [second], returns=fa.Spec(()), executor=executor)
    with pytest.raises(ZeroDivisionError):
        third.data(timeout=PATIENCE)
    assert second.exception() is failed.exception()


def test_cancelling_a_stage_cancels_the_later_stages(executor):
    writer, found, picked, total = three_stages(executor)
    assert found.cancel()
    with pytest.raises(cf.CancelledError):
        total.data(timeout=PATIENCE)
    assert picked.cancelled()
    writer.finish()


def test_cancelling_a_stage_leaves_the_earlier_stage_to_its_other_readers(executor):
    writer, found, picked, total = three_stages(executor)
    assert picked.cancel() and not found.done()
    writer.buffer[...] = FRAME
    writer.finish()
    assert found.result(PATIENCE).tolist() == [1, 3]
    with pytest.raises(cf.CancelledError):
        total.data(timeout=PATIENCE)


def test_a_stage_occupies_no_worker_while_an_array_in_the_previous_result_is_pending(executor):
    for error in None, OSError("no signal"):
        frame, writer = fa.promise(FRAME)
        previous = cf.Future()
        previous.set_result([frame])
        total = fa.submit(np.sum, previous, executor=executor)
        try:
            assert fa.submit(int, "3", executor=executor).result(PATIENCE) == 3
        finally:
            writer.fail(error) if error else writer.finish()
        assert total.exception(PATIENCE) is error

import threading

import pytest

from float_array._runtime.cell import Cell
from float_array._runtime.serial_queue import SerialQueue
from tests.platforms import posix_only
from tests.support import PATIENCE, run_python


def test_calls_keep_their_order_whichever_has_its_inputs_first():
    queue, seen, inputs = SerialQueue(), [], [Cell() for _ in range(200)]
    calls = [queue.run(seen.append, i, after=cell) for i, cell in enumerate(inputs)]
    for cell in reversed(inputs):
        cell.resolve(None)
    calls[-1].result(PATIENCE)
    assert seen == list(range(200))


def test_each_key_is_ordered_separately():
    queue = SerialQueue()
    held = queue.run(int, after=Cell(), key="a")
    assert queue.run(abs, -1, key="b").result(PATIENCE) == 1
    assert held.cancel() and all(job.key == "b" for job in queue._state.jobs[:])


def test_a_call_that_fails_or_is_cancelled_lets_none_overtake_the_one_before_it():
    queue, first, broken = SerialQueue(), Cell(), Cell()
    queue.run(int, after=first)
    cancelled, failed, last = queue.run(int), queue.run(int, after=broken), queue.run_quick(abs, -1)
    broken.fail(KeyError())
    with pytest.raises(KeyError):
        failed.result(0)
    assert cancelled.cancel() and not last.done
    first.resolve(None)
    assert last.result(PATIENCE) == 1


def test_a_quick_call_in_an_empty_queue_is_done_when_it_requeue():
    assert SerialQueue().run_quick(abs, -1).result(0) == 1


def test_calls_from_many_threads_never_overlap():
    queue, alone = SerialQueue(), threading.Lock()

    def visit():
        assert alone.acquire(blocking=False)
        alone.release()

    def call():
        for _ in range(100):
            queue.wait_for_capacity(2)
            background = queue.run(visit)
            queue.run_inline(visit, None, None)
            assert background.done and not background.failure

    threads = [threading.Thread(target=call) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()


@posix_only("fork")
def test_a_forked_child_runs_none_of_its_parents_calls():
    code = """
        import os
        from float_array._runtime.cell import Cell
        from float_array._runtime.pool import wait_for_unfinished
        from float_array._runtime.serial_queue import SerialQueue
        queue = SerialQueue()
        first = queue.run(int, after=Cell())
        queue.run(os.write, 1, b"ran ")
        if not os.fork():
            first.cancel()
            wait_for_unfinished()
            queue.run(os.write, 1, b"child ").result(60)
            os._exit(0)
        os.wait()
        first.cancel()
    """
    assert run_python(code).stdout == "child ran "

import threading

import pytest

from float_array._runtime.cell import Cell
from float_array._runtime.serial_queue import SerialQueue
from tests.support import PATIENCE, run_python


def test_calls_keep_their_order_whichever_has_its_inputs_first():
    turns, seen, inputs = SerialQueue(), [], [Cell() for _ in range(200)]
    calls = [turns.run(seen.append, i, after=cell) for i, cell in enumerate(inputs)]
    for cell in reversed(inputs):
        cell.resolve(None)
    calls[-1].result(PATIENCE)
    assert seen == list(range(200))


def test_each_key_has_a_line_of_its_own():
    turns = SerialQueue()
    held = turns.run(int, after=Cell(), key="a")
    assert turns.run(abs, -1, key="b").result(PATIENCE) == 1
    assert held.cancel() and all(turn.key == "b" for turn in turns._lines.turns[:])


def test_a_call_that_ends_early_lets_none_overtake_the_one_before_it():
    turns, first, broken = SerialQueue(), Cell(), Cell()
    turns.run(int, after=first)
    cancelled, failed, last = turns.run(int), turns.run(int, after=broken), turns.run_quick(abs, -1)
    broken.fail(KeyError())
    with pytest.raises(KeyError):
        failed.result(0)
    assert cancelled.cancel() and not last.done
    first.resolve(None)
    assert last.result(PATIENCE) == 1


def test_a_quick_call_in_an_empty_line_has_ended_when_it_returns():
    assert SerialQueue().run_quick(abs, -1).result(0) == 1


def test_calls_from_many_threads_never_overlap():
    turns, alone = SerialQueue(), threading.Lock()

    def visit():
        assert alone.acquire(blocking=False)
        alone.release()

    def call():
        for _ in range(100):
            turns.wait_for_capacity(2)
            background = turns.run(visit)
            turns.run_here(visit, None, None)
            assert background.done and not background.failure

    threads = [threading.Thread(target=call) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_a_forked_child_runs_none_of_its_parents_calls():
    code = """
        import os
        from float_array._runtime.cell import Cell
        from float_array._runtime.pool import finish
        from float_array._runtime.serial_queue import SerialQueue
        turns = SerialQueue()
        first = turns.run(int, after=Cell())
        turns.run(os.write, 1, b"ran ")
        if not os.fork():
            first.cancel()
            finish()
            turns.run(os.write, 1, b"child ").result(60)
            os._exit(0)
        os.wait()
        first.cancel()
    """
    assert run_python(code).stdout == "child ran "

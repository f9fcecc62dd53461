import sys
import threading
import time
from concurrent.futures import CancelledError

import pytest

from float_array._runtime.cell import Cell, Failure, join, joined, ready
from tests.signals import signal_main_thread
from tests.support import PATIENCE, eventually


def test_only_the_first_outcome_counts():
    cell = Cell()
    assert cell.resolve(1)
    assert not cell.resolve(2) and not cell.fail(KeyError()) and not cell.cancel()
    assert cell.result() == 1


def test_each_reader_gets_the_error_itself():
    cell, error = Cell(), KeyError("lost")
    derived = cell.then(str)
    cell.fail(error)
    for reader in (cell, derived, cell):
        with pytest.raises(KeyError) as raised:
            reader.result()
        assert raised.value is error


def test_a_timeout_leaves_it_pending_and_keeps_no_callback():
    cell = Cell()
    with pytest.raises(TimeoutError):
        cell.result(0)
    assert not cell.done and not cell._callbacks


def test_cancelling_a_derived_cell_cancels_its_source():
    source = Cell()
    assert source.then(str).cancel()
    with pytest.raises(CancelledError):
        source.result()


def test_a_chain_longer_than_the_stack_resolves():
    first = last = Cell()
    for _ in range(5000):
        last = last.then(lambda n: n + 1)
    first.resolve(0)
    assert last.result(0) == 5000


def test_a_callback_that_fails_is_logged_and_the_others_run(caplog):
    cell, seen = Cell(), []
    cell.subscribe(lambda _: 1 / 0)
    cell.subscribe(seen.append)
    cell.resolve(None)
    assert seen == [cell] and "ZeroDivisionError" in caplog.text


def test_an_interrupt_in_one_callback_does_not_lose_the_next():
    def interrupt(_):
        raise KeyboardInterrupt

    cell = Cell()
    cell.subscribe(interrupt)
    derived = cell.then(str)
    with pytest.raises(KeyboardInterrupt):
        cell.resolve(7)
    assert derived.result(PATIENCE) == "7"


def test_each_callback_runs_once_whichever_thread_comes_first():
    cells, seen = [Cell() for _ in range(3000)], []
    resolver = threading.Thread(target=lambda: [cell.resolve(None) for cell in cells])
    resolver.start()
    for cell in reversed(cells):
        cell.subscribe(seen.append)
    resolver.join(PATIENCE)
    assert len(seen) == len(set(seen)) == len(cells)


def test_a_join_resolves_after_the_last_value_or_fails_with_the_first_failure():
    a, b, c = Cell(), Cell(), Cell()
    both, failing = join([a, b, None]), join([b, c])
    a.resolve(1)
    c.fail(KeyError())
    with pytest.raises(KeyError):
        failing.result(0)
    assert not both.done
    b.resolve(2)
    assert both.done and join([a, b, ready(3)]) is None


def test_a_reader_that_abandons_a_join_leaves_no_callback():
    cell = Cell()
    with joined([cell]) as own:
        assert not own.done
    assert not cell._callbacks


def test_a_failure_whose_construction_was_interrupted_is_dropped_silently(caplog):
    Failure.__new__(Failure).report()
    assert not caplog.records


@pytest.mark.parametrize("timeout", [None, 1e9])
def test_ctrl_c_interrupts_a_wait_however_long_its_timeout(timeout):
    cell, main = Cell(), threading.get_ident()

    def press():
        eventually(lambda: cell._callbacks)
        while sys._current_frames()[main].f_code.co_name not in ("block", "_wait_polling"):
            time.sleep(0.001)
        signal_main_thread()

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        cell.block(timeout)
    assert not cell.done and not cell._callbacks

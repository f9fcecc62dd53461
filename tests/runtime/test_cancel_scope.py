import signal
import threading

import numpy as np
import pytest

from float_array._runtime import cancel_scope as scopes
from float_array._runtime.cancel_scope import run_shielded
from float_array._runtime.cell import Cell
from float_array._runtime.parallel import parallel_for
from tests.signals import signal_main_thread
from tests.support import PATIENCE

MAIN = threading.main_thread()


@pytest.fixture
def ctrl_c():
    """Yield a function that interrupts the main thread, and returns once the handler has run."""
    raised = threading.Semaphore(0)

    def handler(*_):
        raised.release()
        raise KeyboardInterrupt

    def press():
        signal_main_thread()
        assert raised.acquire(timeout=PATIENCE)

    before = signal.signal(signal.SIGINT, handler)
    yield press
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("presses", [1, 3])
def test_an_interrupted_loop_raises_only_when_no_item_is_running(ctrl_c, presses):
    barrier, returned, seen = threading.Barrier(2, timeout=PATIENCE), threading.Event(), []

    def visit(_):
        barrier.wait()
        if threading.current_thread() is not MAIN:
            for _ in range(presses):
                returned.wait(0.02)
                ctrl_c()
            seen.append(returned.wait(0.1))

    with pytest.raises(KeyboardInterrupt):
        parallel_for(visit, range(2), threads=2)
    returned.set()
    assert seen == [False]


@pytest.mark.parametrize("work", [Cell().block, lambda: parallel_for(abs, range(10**15))])
def test_ctrl_c_stops_shielded_work_that_blocks_or_loops(ctrl_c, work):
    cleaned = []

    def call():
        try:
            ctrl_c()
            work()
        finally:
            cleaned.append(True)

    with pytest.raises(KeyboardInterrupt):
        run_shielded(call)
    assert cleaned


def test_a_later_ctrl_c_abandons_shielded_work_that_does_not_stop(ctrl_c, monkeypatch):
    monkeypatch.setattr(scopes, "_GRACE_SECONDS", 0)
    returned, seen = threading.Event(), Cell()

    def stuck():
        ctrl_c()
        returned.wait(0.2)
        ctrl_c()
        seen.resolve(returned.wait(PATIENCE))

    with pytest.raises(KeyboardInterrupt):
        run_shielded(stuck)
    returned.set()
    assert seen.result(PATIENCE)


def test_shielded_work_leaves_the_main_thread_but_keeps_its_context():
    assert run_shielded(threading.current_thread) is not MAIN
    assert run_shielded(lambda: run_shielded(threading.get_ident) == threading.get_ident())
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        run_shielded(np.divide, 1.0, 0.0)

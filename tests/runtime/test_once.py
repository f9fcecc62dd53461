import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from float_array._runtime.once import Once
from tests.platforms import posix_only
from tests.support import PATIENCE, ROOT, run_python

each_mode = pytest.mark.parametrize("in_background", [False, True])

CACHE = """
        import os, signal, threading, time
        from float_array._runtime.cancel_scope import check_cancelled
        from float_array._runtime.once import Once
        once, cache, started = Once(), {}, threading.Event()
        def get(compute):
            store = lambda: cache.setdefault(0, compute())
            return once.get(lambda: cache.get(0), store, sys.argv[1] == "True")
"""


@each_mode
def test_threads_share_one_computation_and_retry_one_that_failed(in_background):
    once, cache, calls, barrier = Once(), {}, [], threading.Barrier(6)

    def compute():
        calls.append(None)
        time.sleep(0.02)
        return cache.setdefault(0, 6 / (len(calls) - 1))

    def get():
        barrier.wait(PATIENCE)
        return once.get(lambda: cache.get(0), compute, in_background)

    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(get) for _ in range(6)]
    assert [x.result() for x in futures if not x.exception()] == [6] * 5
    assert len(calls) == 2


@each_mode
@posix_only("fork")
def test_a_forked_child_does_not_wait_for_its_parents_computation(in_background):
    code = """
        finish = threading.Event()
        threading.Thread(target=get, args=[lambda: started.set() or finish.wait()]).start()
        started.wait()
        if not os.fork():
            signal.alarm(60)
            os._exit(get(lambda: 7))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        finish.set()
    """
    assert run_python(CACHE + code, in_background).stdout == "7\n"


@each_mode
def test_a_signal_handler_gets_the_value_that_the_interrupted_call_computes(in_background):
    code = """
        from tests.signals import signal_main_thread
        signal.signal(signal.SIGTERM, lambda *_: (started.set(), print(get(lambda: 2))))
        def compute():
            signal_main_thread(signal.SIGTERM)
            return started.wait() and 1
        print(get(compute))
    """
    assert run_python(CACHE + code, in_background, cwd=ROOT).stdout == "1\n1\n"


@pytest.mark.slow
@each_mode
def test_ctrl_c_cancels_the_computation_unless_it_is_in_the_background(in_background):
    code = """
        from tests.signals import signal_main_thread
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def compute():
            time.sleep(0.1)
            signal_main_thread()
            while not started.wait(0.01):
                check_cancelled()
            return "first"
        try:
            get(compute)
        except KeyboardInterrupt:
            started.set()
        print(get(lambda: "second"))
    """
    printed = run_python(CACHE + code, in_background, cwd=ROOT).stdout
    assert printed == ("first\n" if in_background else "second\n")

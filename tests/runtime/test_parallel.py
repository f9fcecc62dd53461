import threading

import pytest

from float_array._runtime.parallel import parallel_for
from tests.support import PATIENCE


def test_items_run_concurrently_and_each_once():
    barrier, seen = threading.Barrier(2, timeout=PATIENCE), []

    def visit(item):
        if item < 2:
            barrier.wait()
        seen.append(item)

    parallel_for(visit, range(1000), threads=2)
    assert sorted(seen) == list(range(1000))


def test_an_error_stops_an_endless_loop_and_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        parallel_for(lambda item: 1 / (item - 50), range(10**15), threads=3)


def test_a_loop_inside_a_loop_stays_on_its_thread():
    def outer(_):
        threads = set()
        parallel_for(lambda _: threads.add(threading.get_ident()), range(200), threads=2)
        assert threads == {threading.get_ident()}

    parallel_for(outer, range(4), threads=2)

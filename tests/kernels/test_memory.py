"""Allocation and addresses. Memory use is measured in fresh processes, whose cache is empty."""

import re
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import float_array as fa
from float_array.kernels.memory import address_of, allocate
from float_array.kernels.native.c_api import NUMPY_FUNCTIONS
from stress.kernels import using
from tests.platforms import linux_only
from tests.support import run_python, same_bits

F32 = np.dtype("f4")
SIZE = 9 << 20  # too large for malloc to recycle by itself

linux = linux_only("reads /proc")

PRELUDE = """
import os
os.environ.pop("FLOAT_ARRAY_KERNELS", None)
from float_array.kernels.memory import allocate
def filled(mib):
    values = allocate((mib << 20,), np.dtype("u1"))
    values[::4096] = 1
    return values
def mib(field):
    return int(open("/proc/self/smaps_rollup").read().split(field + ":")[1].split()[0]) / 1024
filled(4)
start = mib("Rss")
if True:
"""


@pytest.fixture(autouse=True)
def empty(compiled):
    compiled.forget_buffers()


def test_address_of_reads_the_pointer_that_numpy_reports(tmp_path):
    mapped = np.memmap(tmp_path / "values", "f4", "w+", shape=4)
    read_only = np.frombuffer(bytes(8), "u1")[1:]
    strided = np.ones((4, 4), "f2")[::-1].T
    for array in (np.ones(9)[3:], strided, np.array(1), np.ones(0), read_only, mapped):
        assert address_of(array) == array.ctypes.data


def test_the_indices_of_numpys_functions_match_its_header():
    header = Path(np.get_include(), "numpy/__multiarray_api.h").read_text()
    for name, index in NUMPY_FUNCTIONS.items():
        assert int(re.search(rf"#define {name}\b[^#]*?PyArray_API\[(\d+)\]", header)[1]) == index


def test_a_buffer_is_used_again_only_when_its_last_view_has_gone():
    first = allocate((SIZE,), F32)
    first[:] = 7
    address, view = address_of(first), memoryview(first[5:9])
    del first
    second = allocate((SIZE,), F32)
    assert address_of(second) != address and view.tolist() == [7] * 4
    del view
    third = allocate((3, SIZE // 3), np.dtype("i4"))
    assert address_of(third) == address and address % 64 == 0
    assert third.view(F32)[1, 0] == 7  # so the buffer was cached, not mapped again


def test_no_result_shows_what_its_buffer_held():
    x = fa.FloatBuffer(np.zeros(SIZE, F32))
    for compute in (
        lambda: x + x,
        lambda: fa.blockwise(np.abs, x),
        lambda: fa.cast({"x": np.zeros(SIZE, "f2")}, F32)["x"],
        lambda: fa.concatenate([x[:5], x[5:]]),
        lambda: fa.FloatBuffer(x),
    ):
        allocate((SIZE,), F32).view("u4")[:] = 0xDEADBEEF
        assert not compute().data().any()


def test_the_padding_of_long_doubles_shows_nothing_either():
    allocate((SIZE,), F32).view("u4")[:] = 0xDEADBEEF
    values = fa.FloatBuffer(np.zeros(SIZE * 4 // np.dtype("g").itemsize), dtype="longdouble")
    assert b"\xef\xbe\xad\xde" not in values.data().tobytes()


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="without the GIL, donation copies"
)
def test_a_recycled_buffer_can_be_donated():
    allocate((SIZE,), F32)
    x = fa.FloatBuffer(np.ones(SIZE, F32))
    address = address_of(x.data())
    doubled = fa.ops.multiply(x, 2, allow_inplace=[True, False]).data()
    assert address_of(doubled) == address
    same_bits(doubled, np.full(SIZE, 2, F32))


def test_other_arrays_keep_numpys_allocator_and_so_does_the_numpy_fallback():
    name = np._core.multiarray.get_handler_name
    assert name(allocate((SIZE,), F32).base) == "float_array"
    assert name(np.empty(SIZE)) == "default_allocator"
    with using("numpy"):
        assert name(allocate((SIZE,), F32).base) == "default_allocator"


def test_numpy_can_resize_a_recycled_buffer():
    block = allocate((SIZE,), F32).base
    block[:9] = 5
    for size in (5 * SIZE, 3):
        block.resize(size, refcheck=False)
        assert block[:3].tolist() == [5] * 3


def test_an_allocation_that_is_too_large_is_a_memory_error():
    with pytest.raises(MemoryError):
        allocate((1 << 58,), F32)


@linux
@pytest.mark.slow
def test_the_cache_is_bounded_reclaimable_and_adds_nothing_to_the_peak():
    code = """
        for size in (40, 50, 60, 70, 40):
            filled(size)
        assert peak_mib() - start < 75
        held = [filled(50) for _ in range(7)]
        del held
        assert 240 < mib("Rss") - start < 256
        assert mib("LazyFree") > 240
    """
    run_python(PRELUDE + code)


@linux
@pytest.mark.slow
def test_threads_signal_handlers_and_forks_never_share_a_buffer():
    code = """
        import signal, threading
        wrong = []
        def use(mark):
            values = allocate((4 << 20,), np.dtype("u1"))
            values[::1 << 16] = mark
            os.sched_yield()
            wrong.extend(set(values[::1 << 16]) - {mark})
        signal.signal(signal.SIGALRM, lambda *_: use(9))
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        threads = [threading.Thread(target=list, args=[map(use, [i] * 200)]) for i in (1, 2)]
        [thread.start() for thread in threads]
        for _ in range(5):
            [use(3) for _ in range(20)]
            if not (child := os.fork()):
                use(4)
                os._exit(len(wrong))
            assert os.waitpid(child, 0)[1] == 0
        [thread.join() for thread in threads]
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert not wrong
        filled(100)
        if not (child := os.fork()):
            os._exit(mib("Rss") - start > 50)
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(PRELUDE + code)

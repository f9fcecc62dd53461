"""The C half of the protocol, called without an extension module, so no compiler is needed."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import float_array as fa
from float_array.sources.foreign import native
from tests.support import PATIENCE, same_bits

pytestmark = pytest.mark.usefixtures("built")

VALUES = np.arange(120, dtype=np.float32).reshape(4, 6, 5)
PENDING, READY = 0, 1


def pending(values=VALUES):
    """Return a pending array, and a function that resolves it."""
    array, writer = fa.promise(values)
    writer.buffer[...] = values
    return array, writer.finish


class Producer:
    def __init__(self, capsule):
        self.capsule = capsule

    def __float_array__(self):
        return self.capsule


def test_our_own_arrays_follow_the_protocol():
    x, finish = pending()
    copy = fa.asarray(Producer(x.T.__float_array__()))
    assert not copy.done()
    finish()
    same_bits(copy, VALUES.T)
    assert np.shares_memory(copy.data(), x.data())


def test_a_subscription_without_a_reference_is_called_when_the_tensor_is_freed():
    (x, _), called = pending(), threading.Event()
    assert native.bridge().bridge_subscribe(x.__float_array__(), called.set) == 0
    assert called.wait(PATIENCE) and not x.done()


def test_a_wait_in_c_ends_at_its_time_limit_or_when_the_array_is_ready():
    x, finish = pending()
    capsule, wait = x.__float_array__(), native.bridge().bridge_wait
    with ThreadPoolExecutor(3) as threads:
        readers = [threads.submit(wait, capsule, seconds) for seconds in (-1, 1e7, 1e9)]
        assert wait(capsule, 0.05) == PENDING
        finish()
        assert [reader.result(PATIENCE) for reader in readers] == [READY] * 3


def test_a_wait_in_c_starts_the_read_of_a_lazy_array():
    capsule = fa.from_chunks(VALUES.__getitem__, VALUES.shape).__float_array__()
    assert native.bridge().bridge_wait(capsule, PATIENCE) == READY
    same_bits(fa.asarray(Producer(capsule)), VALUES)


def test_a_release_without_the_gil_frees_the_array_on_another_thread():
    released = threading.Event()
    capsule = fa.ExternalFloatArray(VALUES, frozen=True, release=released.set).__float_array__()
    tensor = native.check_capsule(capsule)
    table = ctypes.cast(tensor.table, ctypes.POINTER(ctypes.CFUNCTYPE(None, ctypes.c_void_p)))
    retain, release = table[1:3]  # ctypes calls them without the GIL
    retain(ctypes.addressof(tensor))
    del capsule
    assert not released.is_set()
    release(ctypes.addressof(tensor))
    assert released.wait(PATIENCE)

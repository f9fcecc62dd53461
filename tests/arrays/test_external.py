import array
import ctypes
import gc
import mmap
import weakref

import cffi
import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.platforms import optional
from tests.support import same_bits

pa = optional("pyarrow")

ffi = cffi.FFI()
VALUES = np.arange(4, dtype=np.float32)


def mapped():
    memory = mmap.mmap(-1, 16)
    memory[:] = VALUES.tobytes()
    return memory


BUFFERS = {
    "ndarray": VALUES.copy,
    "bytearray": lambda: bytearray(VALUES.tobytes()),
    "memoryview": lambda: memoryview(bytearray(VALUES.tobytes())),
    "typed memoryview": lambda: memoryview(bytearray(VALUES.tobytes())).cast("f"),
    "array": lambda: array.array("f", VALUES),
    "mmap": mapped,
    "ctypes": lambda: (ctypes.c_float * 4)(*VALUES),
    "ctypes chars": lambda: ctypes.create_string_buffer(VALUES.tobytes(), 16),
    "cffi": lambda: ffi.new("float[]", VALUES.tolist()),
    "cffi buffer": lambda: ffi.buffer(ffi.new("float[]", VALUES.tolist())),
}


@pytest.mark.parametrize("wrap", [fa.ExternalFloatArray, fa.asarray, fa.SharedFloatArray.wrap])
@pytest.mark.parametrize("kind", BUFFERS)
def test_a_buffer_is_borrowed_and_a_snapshot_is_not(kind, wrap):
    source = BUFFERS[kind]()
    x = wrap(source)
    before = x.snapshot()
    np.frombuffer(ffi.buffer(source) if kind == "cffi" else source, np.float32)[0] = 9
    del source
    gc.collect()
    assert not x.frozen
    assert x.data().tolist() == [9, 1, 2, 3]
    same_bits(before, VALUES)


def test_only_memory_that_cannot_change_is_frozen():
    raw = VALUES.tobytes()
    assert fa.ExternalFloatArray(raw).frozen and fa.asarray(memoryview(raw)[4:]).frozen
    assert np.shares_memory(fa.asarray(raw).snapshot().data(), np.frombuffer(raw, np.uint8))
    assert not fa.asarray(memoryview(bytearray(raw)).toreadonly()).frozen
    assert not fa.asarray(np.broadcast_to(VALUES, (2, 4))).frozen
    assert fa.ExternalFloatArray(VALUES, frozen=True)[1:].frozen
    assert fa.asarray(fa.FloatBuffer(VALUES).data()[::2]).frozen
    assert not fa.asarray(fa.asarray(VALUES).data()).frozen


def test_a_borrowed_buffer_cannot_be_closed_or_resized_under_a_view():
    memory, growing = mapped(), bytearray(16)
    views = [fa.ExternalFloatArray(memory)[1:].data(), fa.ExternalFloatArray(growing).data()]
    with pytest.raises(BufferError):
        memory.close()
    with pytest.raises(BufferError):
        growing.extend(b"more")
    views.clear()
    memory.close()


def test_typed_buffers_keep_their_dtype_and_shape():
    assert fa.asarray(array.array("B", [1, 2, 3])).dtype == np.uint8
    assert fa.asarray((ctypes.c_ubyte * 3)()).dtype == np.uint8
    assert fa.asarray((ctypes.c_double * 3 * 2)()).shape == (2, 3)
    same_bits(fa.asarray(ffi.new("int16_t[2][2]", [[1, -2], [3, 4]])), np.int16([[1, -2], [3, 4]]))
    assert fa.asarray(ffi.new("unsigned int[2]")).dtype == np.uint32
    block = ffi.new("double[]", [1, 2, 3])
    assert fa.ExternalFloatArray(block + 1, shape=(2,)).data().tolist() == [2, 3]


def test_an_arrow_buffer_is_raw_bytes():
    x = fa.ExternalFloatArray(pa.py_buffer(VALUES.tobytes()), dtype="float32")
    assert x.frozen
    same_bits(x, VALUES)


def test_dtype_interprets_raw_bytes_and_converts_nothing():
    halves = VALUES.astype(ml_dtypes.bfloat16).reshape(2, 2)
    same_bits(fa.ExternalFloatArray(halves.tobytes(), shape=(2, 2), dtype="bfloat16"), halves)
    with pytest.raises(fa.DTypeError, match=r"float32.*float64.*FloatBuffer"):
        fa.ExternalFloatArray(VALUES, dtype="float64")
    with pytest.raises(fa.ShapeError, match="7 bytes"):
        fa.ExternalFloatArray(bytes(7))
    with pytest.raises(fa.ShapeError, match=r"\(5,\)"):
        fa.ExternalFloatArray(VALUES, shape=(5,))
    with pytest.raises(fa.ShapeError, match="cannot be viewed"):
        fa.ExternalFloatArray(np.zeros((2, 3)).T, shape=(6,))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.frombuffer(b"\0" + VALUES.tobytes(), np.float32, offset=1), "misaligned"),
        (VALUES.astype(">f4"), "byte-swapped"),
    ],
)
def test_memory_that_needs_a_copy_is_refused_here_and_copied_by_asarray(source, cause):
    with pytest.raises(fa.DTypeError, match=cause):
        fa.ExternalFloatArray(source)
    same_bits(fa.asarray(source), VALUES)
    assert fa.asarray(source).data().flags.aligned


@pytest.mark.parametrize(
    "source", [[1.0], "text", np.array(["a"]), ctypes.pointer(ctypes.c_float()), ffi.cast("int", 1)]
)
def test_what_has_no_numbers_to_borrow_is_refused(source):
    with pytest.raises(fa.DTypeError):
        fa.ExternalFloatArray(source)


def test_release_runs_once_after_the_last_view_or_export_with_the_owner_still_alive():
    owner = np.arange(6, dtype=np.float32)
    alive, calls = weakref.ref(owner), []
    x = fa.ExternalFloatArray.from_address(
        owner.ctypes.data, (2, 3), owner=owner, release=lambda: calls.append(alive() is not None)
    )
    holders = [x.T[1], x.data()[0], np.from_dlpack(x), memoryview(x.data()), fa.SharedFloatArray(x)]
    del x, owner
    while holders:
        assert not calls and alive() is not None
        holders.pop()
    assert calls == [True] and alive() is None


@pytest.mark.parametrize("make", [VALUES.copy, lambda: bytearray(24), fa.FloatBuffer(VALUES).data])
def test_a_borrowed_buffer_is_released_once_after_the_last_view_although_its_owner_lives(make):
    calls, owner = [], make()
    x = fa.ExternalFloatArray(owner, release=lambda: calls.append(1))
    view, export = x[1:], np.from_dlpack(x)
    assert np.shares_memory(export, np.asarray(owner))
    del x, view
    assert not calls
    del export
    assert calls == [1]


def test_a_refused_buffer_is_not_released():
    calls = []
    with pytest.raises(fa.ShapeError):
        fa.ExternalFloatArray(bytearray(24), shape=7, release=lambda: calls.append(1))
    with pytest.raises(fa.DTypeError, match="release must be a function"):
        fa.ExternalFloatArray(bytearray(24), release=3)
    assert not calls


def test_release_may_close_the_borrowed_memory_map():
    mapping = mmap.mmap(-1, 16)
    x = fa.ExternalFloatArray(mapping, release=mapping.close)
    del x
    assert mapping.closed


def test_materialize_releases_a_foreign_owner():
    calls = []
    x = fa.ExternalFloatArray.from_address(
        VALUES.ctypes.data, 4, release=lambda: calls.append(1), frozen=True
    )
    copy = x.materialize().wait()
    del x
    assert calls == [1]
    same_bits(copy, VALUES)


def test_an_address_takes_strides_in_bytes():
    last = VALUES.ctypes.data + 12
    assert fa.ExternalFloatArray.from_address(last, 2, strides=[-8]).data().tolist() == [3, 1]
    assert fa.ExternalFloatArray.from_address(0, (0, 3)).data().shape == (0, 3)


@pytest.mark.parametrize(
    "arguments", [(0, 4), (VALUES.ctypes.data + 1, 2), (VALUES.ctypes.data, -1), (64, (2**62, 4))]
)
def test_a_refused_address_is_not_released(arguments):
    calls = []
    with pytest.raises(fa.FloatArrayError):
        fa.ExternalFloatArray.from_address(*arguments, release=lambda: calls.append(1))
    gc.collect()
    assert not calls


def test_a_reshape_that_cannot_be_a_view_copies_when_it_is_read():
    source = np.zeros((2, 2), np.float32)
    flat = fa.asarray(source).T.reshape(4)
    source[0, 1] = 5
    assert flat.data().tolist() == [0, 0, 5, 0]


def test_a_buffer_whose_class_has_no_module_is_borrowed():
    """The array types that ctypes creates in code run by `exec` have no module."""
    kind = type("Nameless", (bytearray,), {"__module__": None})
    assert fa.ExternalFloatArray(kind(b"ab"), dtype="uint8").tolist() == [97, 98]

import pickle

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from tests.support import same_bits


def test_a_buffer_owns_a_copy():
    source = np.arange(6.0)
    x = fa.FloatBuffer(source, (2, 3))
    source[0] = 9
    assert x.frozen
    same_bits(x, np.arange(6.0).reshape(2, 3))
    assert fa.FloatBuffer(source, dtype="bfloat16").dtype == ml_dtypes.bfloat16


def test_adopt_takes_the_memory_and_stops_accidental_writes():
    source = np.arange(6.0)
    assert np.shares_memory(fa.FloatBuffer.adopt(source, (3, 2)).data(), source)
    with pytest.raises(ValueError, match="read-only"):
        source[0] = 1


@pytest.mark.parametrize(
    ("value", "by_asarray", "by_buffer"),
    [
        (1.5, "float32", "float32"),
        ([[1, 2.5]], "float32", "float32"),
        ([], "float32", "float32"),
        ([2**40], "int64", "float32"),
        (True, "bool", "float32"),
        (np.float64(1), "float64", "float64"),
        ([np.int8([1]), np.int8([2])], "int8", "int8"),
    ],
)
def test_python_floats_become_float32(value, by_asarray, by_buffer):
    same_bits(fa.asarray(value), np.array(value, by_asarray))
    same_bits(fa.FloatBuffer(value), np.array(value, by_buffer))


def test_a_python_float_is_rounded_once_to_the_dtype_that_was_asked_for():
    assert fa.FloatScalar(0.1, "float64").item() == 0.1


def test_the_default_scalar_and_the_default_view_are_zero():
    for x in (fa.FloatScalar(), fa.SharedFloatArray()):
        assert x.size == 1
        same_bits(x, np.float32(0))
    with pytest.raises(fa.ShapeError):
        fa.FloatScalar([1, 2])


def test_views_share_memory():
    x = fa.SharedFloatArray.copy_of(range(24), (2, 3, 4))
    for view in (x[1], x[:, ::-1, None], x.T, x.reshape(6, -1), fa.SharedFloatArray(x), x[1, 2, 3]):
        assert np.shares_memory(view.data(), x.data())


@pytest.mark.filterwarnings("ignore:Setting the shape")
def test_changing_the_shape_of_what_data_gave_changes_nothing_else():
    x = fa.FloatBuffer(range(4))
    x.data().shape = (2, 2)
    assert x.shape == x.data().shape == (4,)


@pytest.mark.parametrize("bad", [["a"], [[1], [1, 2]], None, {"a": 1}, 2**70])
def test_what_is_not_an_array_of_numbers_is_refused(bad):
    with pytest.raises(fa.FloatArrayError):
        fa.asarray(bad)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float8_e4m3fn", "bool", "complex64"])
def test_protocol_5_moves_the_bits_with_no_copy(dtype):
    x = fa.FloatBuffer(np.arange(12).reshape(3, 4), dtype=dtype)
    buffers = []
    stream = pickle.dumps(x, 5, buffer_callback=buffers.append)
    back = pickle.loads(stream, buffers=buffers)
    same_bits(back, x)
    assert np.shares_memory(back.data(), x.data())


def test_an_out_of_band_pickle_holds_a_snapshot():
    source, buffers = np.zeros(3), []
    stream = pickle.dumps(fa.asarray(source), 5, buffer_callback=buffers.append)
    source += 1
    same_bits(pickle.loads(stream, buffers=buffers), np.zeros(3))

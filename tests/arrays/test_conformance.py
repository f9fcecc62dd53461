"""The contract of an array, checked for every kind of array."""

import asyncio
import copy
import gc
import pickle
from concurrent.futures import Future

import numpy as np
import pytest

import float_array as fa
from tests.support import file_tensor, random_view, same_bits


class Minimal:
    """A third-party array class that implements only the `FloatArray` protocol."""

    def __init__(self, values):
        self._values = values
        self.shape, self.dtype = values.shape, values.dtype
        self.size, self.ndim = values.size, values.ndim

    def data(self):
        return self._values


class Subclass(fa.BaseFloatArray):
    def __init__(self, values):
        self._values = values
        self.shape, self.dtype = values.shape, values.dtype

    def data(self):
        return self._values


def from_future(values, _):
    future = Future()
    array = fa.DeferredFloatArray(future, values.shape)
    future.set_result(values)
    return array


def from_promise(values, _):
    array, writer = fa.promise(values)
    writer.buffer[...] = values
    writer.finish()
    return array


def from_address(values, _):
    return fa.ExternalFloatArray.from_address(values.ctypes.data, values.shape, owner=values)


def concatenated(values, _):
    if not values.ndim:
        return fa.stack([values])[0]
    return fa.concatenate(np.array_split(values, 3, axis=-1), axis=-1)


KINDS = {
    "external": lambda v, _: fa.ExternalFloatArray(v),
    "bytes": lambda v, _: fa.ExternalFloatArray(v.tobytes(), shape=v.shape),
    "address": from_address,
    "fortran": lambda v, _: fa.asarray(v.copy(order="F")),
    "buffer": lambda v, _: fa.FloatBuffer(v) if v.ndim else fa.FloatScalar(v),
    "adopted": lambda v, _: fa.FloatBuffer.adopt(v),
    "shared": lambda v, _: fa.SharedFloatArray(fa.FloatBuffer(v)),
    "shared third party": lambda v, _: fa.SharedFloatArray(Minimal(v)),
    "future": from_future,
    "ready deferred": lambda v, _: fa.DeferredFloatArray(v),
    "promise": from_promise,
    "submitted": lambda v, _: fa.submit(np.copy, v, returns=v),
    "shared memory": lambda v, _: fa.to_shared_memory(v),
    "minimal": lambda v, _: fa.asarray(Minimal(v)),
    "subclass": lambda v, _: Subclass(v),
    "file": lambda v, path: file_tensor(path, v),
    "misaligned file": lambda v, path: file_tensor(path, v, misalign=1),
    "unmapped file": lambda v, path: file_tensor(path, v, mmap=False),
    "materialized": lambda v, path: file_tensor(path, v).materialize(),
    "chunked": lambda v, _: fa.chunked(v, 7),
    "from_chunks": lambda v, _: fa.from_chunks(v.__getitem__, v.shape, max_chunk_size=7),
    "blockwise": lambda v, _: fa.blockwise(np.negative, -v),
    "concatenated": concatenated,
    "on disk": lambda v, _: fa.chunked(v).persist(fa.StorageLevel.MEMORY_AND_DISK),
}


@pytest.fixture(params=KINDS)
def make(request, tmp_path):
    def make(shape):
        values = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
        return KINDS[request.param](values.copy(), tmp_path / f"{shape}.safetensors"), values

    return make


@pytest.fixture(params=[(), (0, 3), (2, 3, 4)], ids=str)
def pair(request, make):
    return make(request.param)


def test_it_knows_its_shape_and_gives_its_values(pair):
    x, values = pair
    assert isinstance(x, fa.FloatArray)
    for name in ("shape", "dtype", "size", "ndim", "nbytes"):
        assert getattr(x, name) == getattr(values, name)
    same_bits(x.data(timeout=60), values)
    assert x.wait() is x and x.done()
    assert str(values.shape) in repr(x) and str(x) == str(values)
    assert {x: 1}[x] == 1


@pytest.mark.slow
def test_its_data_is_permanently_read_only_and_outlives_the_array(make):
    x, values = make((5, 4))
    data = x.data()
    del x
    gc.collect()
    assert type(data) is np.ndarray and data.flags.aligned and data.dtype.isnative
    with pytest.raises(ValueError, match="read-only"):
        data[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        data.flags.writeable = True
    same_bits(data, values)


def test_it_can_be_awaited(pair):
    async def main():
        return await asyncio.gather(pair[0], pair[0][...])

    whole, view = asyncio.run(main())
    assert whole is pair[0]
    same_bits(view, pair[1])


def test_chains_of_views_agree_with_numpy(make):
    rng = np.random.default_rng(0)
    start = make((4, 6, 10))
    for _ in range(60):
        x, values = start
        for _ in range(rng.integers(1, 6)):
            view = random_view(rng, values.shape)
            x, values = view(x), view(values)
            assert x.shape == values.shape
        same_bits(x, values)
        assert not x.data().flags.writeable
        assert x.data(contiguous=True).flags.c_contiguous


def test_an_invalid_view_raises_immediately(make):
    x, _ = make((2, 3))
    for key in (2, -3, (0, 0, 0), (..., ...), [0, 2], np.array([0.5]), True, 1.0, "a"):
        with pytest.raises(IndexError):
            x[key]
    with pytest.raises(fa.ShapeError, match=r"\(2, 3\).*\(4,\)"):
        x.reshape(4)
    with pytest.raises(fa.ShapeError, match="Axes"):
        x.transpose(0, 0)
    with pytest.raises(TypeError):
        x[0] = 1


def test_it_behaves_as_a_sequence_and_as_a_number(make):
    x, values = make((3, 2))
    assert len(x) == 3
    assert [row.data().tolist() for row in x] == values.tolist()
    assert x[np.int64(1), -1].item() == float(x[1, 1]) == 4.0
    assert x[0, 0]
    same_bits(x.T.reshape(-1), values.T.reshape(-1))
    with pytest.raises(ValueError, match="not a single value"):
        bool(x)
    with pytest.raises(TypeError, match="0-d"):
        iter(x[0, 0])


def test_numpy_can_convert_it(pair):
    x, values = pair
    same_bits(np.asarray(x), values)
    same_bits(np.from_dlpack(x), values)
    same_bits(np.asarray(x, dtype=np.float64), values.astype(np.float64))
    assert np.array(x).flags.writeable


def test_snapshots_and_materialized_copies_are_frozen(pair):
    x, values = pair
    for other in (x.snapshot(), x.materialize()):
        assert other is not x and other.frozen
        same_bits(other, values)


@pytest.mark.parametrize("protocol", [2, 5])
def test_it_pickles_by_value(pair, protocol):
    x, values = pair
    same_bits(pickle.loads(pickle.dumps(x.T, protocol)), values.T)
    same_bits(copy.deepcopy(x), values)


def test_every_layer_accepts_it(pair, tmp_path):
    x, values = pair
    same_bits(fa.submit(np.negative, x, returns=x), -values)
    fa.save({"x": x, "t": x.T}, tmp_path / "out.safetensors")
    same_bits(fa.load(tmp_path / "out.safetensors")["t"], values.T)


def test_a_minimal_class_needs_no_wrapping(tmp_path):
    values = np.arange(4, dtype=np.float32)
    assert isinstance(Minimal(values), fa.FloatArray)
    assert not isinstance(values, fa.FloatArray)
    assert fa.submit(np.sum, Minimal(values)).result() == 6
    fa.save({"x": Minimal(values)}, tmp_path)
    same_bits(fa.load(tmp_path)["x"], values)


@pytest.mark.parametrize("kind", [Minimal, Subclass])
def test_a_third_party_array_whose_data_has_the_wrong_shape_raises(kind):
    liar = kind(np.zeros(3))
    liar.shape = (4,)
    with pytest.raises(fa.ShapeError, match=r"\(3,\).*\(4,\)"):
        fa.asarray(liar).data()

import pickle

import ml_dtypes
import numpy as np
import pytest

import float_array as fa
from float_array.arrays.base import source_of
from float_array.sources.scan import read_all
from tests.platforms import optional
from tests.sources.recorded import counting
from tests.support import same_bits

h5py = optional("h5py")
zarr = optional("zarr")


def in_zarr(values, path):
    chunks = tuple(max(1, size // 3) for size in values.shape)
    array = zarr.create_array(path, shape=values.shape, dtype=values.dtype, chunks=chunks)
    array[...] = values
    return array


def in_hdf5(values, path):
    options = {"chunks": True, "compression": "lzf"} if values.ndim and values.size else {}
    return h5py.File(path, "w").create_dataset("x", data=values, **options)


def in_memmap(values, path):
    with open(path, "wb") as file:
        np.save(file, values)
    return np.load(path, mmap_mode="r")


STORES = pytest.mark.parametrize("store", [in_zarr, in_hdf5, in_memmap])


@STORES
@pytest.mark.parametrize("shape", [(), (0, 4), (31, 20)], ids=str)
@pytest.mark.parametrize("order", "<>")
def test_a_store_is_read_in_any_shape_and_byte_order(store, shape, order, tmp_path):
    values = counting(*shape)
    x = fa.chunked(store(values.astype(f"{order}f4"), tmp_path / "store"))
    same_bits(x, values)
    same_bits(x.T.reshape(-1)[::-3], values.T.reshape(-1)[::-3])
    fa.save({"x": fa.blockwise(np.negative, x)}, tmp_path / "out")
    same_bits(fa.load(tmp_path / "out")["x"], -values)


def test_each_chunk_of_a_store_is_decompressed_once(tmp_path, small_blocks):
    values = counting(30, 30)
    inner, touched = in_zarr(values, tmp_path / "store"), []

    class Watched:
        shape, dtype, chunks = inner.shape, inner.dtype, inner.chunks

        def __getitem__(self, region):
            rows, columns = (range(part.start // 10, -(-part.stop // 10)) for part in region)
            touched.extend((i, j) for i in rows for j in columns)
            return inner[region]

    x = fa.chunked(Watched(), frozen=True)
    for lazy, expected in ((x, values), (x.T, values.T), (fa.blockwise(np.abs, x), values)):
        touched.clear()
        same_bits(lazy.persist(fa.StorageLevel.MEMORY_AND_DISK), expected)
        assert sorted(touched) == [(i, j) for i in range(3) for j in range(3)]


@STORES
def test_a_store_that_is_not_frozen_is_copied_by_whatever_reads_it_later(store, tmp_path):
    live = store(counting(4, 3), tmp_path / "store")
    if store is in_memmap:
        live = np.load(tmp_path / "store", mmap_mode="r+")
    x = fa.chunked(live, frozen=False)
    later = fa.concatenate([x])
    x.data()
    live[...] = 7
    assert not x.frozen and later.frozen
    same_bits(later, counting(4, 3))
    same_bits(x, np.full((4, 3), 7, np.float32))


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_streaming_a_memmap_loses_none_of_its_changes(mode, tmp_path):
    in_memmap(np.zeros(50_000, np.float32), tmp_path / "store")
    live = np.load(tmp_path / "store", mmap_mode=mode)
    live[...] = 3
    x = fa.chunked(live[1000:])
    same_bits(x.persist(), np.full(49_000, 3, np.float32))
    assert (live == 3).all() and np.shares_memory(x.data(), live)
    same_bits(read_all(pickle.loads(pickle.dumps(source_of(x)))), x)


def test_a_function_is_asked_only_for_regions_inside_one_chunk():
    values, asked = counting(7, 9), []
    x = fa.from_chunks(lambda r: asked.append(r) or values[r], (7, 9), max_chunk_size=20)
    same_bits(x[1:6, 2:], values[1:6, 2:])
    assert all(rows.start // 2 == (rows.stop - 1) // 2 for rows, _ in asked)


def test_a_function_may_give_an_array_of_another_library():
    values = counting(5).astype(ml_dtypes.bfloat16)
    same_bits(fa.from_chunks(fa.FloatBuffer(values).__getitem__, 5, "bfloat16"), values)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (np.ones(3, np.float32), fa.ShapeError, r"produce\(\) gave shape \(3,\).*not \(4,\)"),
        (np.ones(4), fa.DTypeError, "float64.*float32"),
        (np.ma.ones(4, np.float32), fa.DTypeError, "masked"),
    ],
)
def test_a_function_that_returns_the_wrong_shape_or_dtype_raises(result, error, message):
    def produce(region):
        return result

    with pytest.raises(error, match=message):
        fa.from_chunks(produce, 4).data()


def test_an_array_far_larger_than_memory_is_indexed_at_once():
    def diagonal(region):
        rows, columns = np.ogrid[region]
        return rows == columns

    x = fa.from_chunks(diagonal, (10**8, 10**8), "bool")
    same_bits(x.T[-3:, -3:], np.eye(3, dtype=bool))
    same_bits(x[:: 10**7, :: 10**7], np.eye(10, dtype=bool))
    same_bits(x.reshape(-1)[:: 10**8 + 1][:4], np.ones(4, bool))

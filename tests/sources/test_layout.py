import numpy as np
import pytest

import float_array as fa
from float_array.base.regions import contiguous_runs


def test_whole_dimensions_are_taken_from_the_last_backwards():
    layout = fa.ChunkLayout((2, 3, 3, 4), 10)
    assert (layout.chunk_shape, layout.chunk_grid) == ((1, 1, 2, 4), (2, 3, 2, 1))
    assert (layout.chunk_size, layout.num_chunks) == (8, 12)
    assert (layout.flat_index(1, 2, 2, 3), layout.flat_chunk_index(1, 2, 2, 3)) == (71, 11)
    assert fa.ChunkLayout((1 << 20, 1024)).chunk_shape == (65536, 1024)


def test_chunks_are_consecutive_runs_within_the_maximum_size_and_know_their_elements():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape, max_size = tuple(rng.integers(0, 6, rng.integers(5))), int(rng.integers(1, 40))
        layout = fa.ChunkLayout(shape, max_size)
        positions = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        chunks = [positions[region].ravel() for region in layout.regions()]
        assert len(chunks) == layout.num_chunks
        assert [at for chunk in chunks for at in chunk] == list(range(positions.size))
        for number, chunk in enumerate(chunks):
            assert 0 < chunk.size <= layout.chunk_size <= max_size
            index = np.unravel_index(chunk[-1], shape)
            assert layout.flat_index(*index) == chunk[-1]
            assert layout.flat_chunk_index(*index) == number


def test_a_scalar_is_one_chunk_and_an_empty_array_none():
    assert list(fa.ChunkLayout(()).regions()) == [()]
    assert fa.ChunkLayout(()).flat_chunk_index() == 0
    assert fa.ChunkLayout((3, 0, 2)).num_chunks == 0


@pytest.mark.parametrize("index", [(), (1,), (0, 0, 0), (2, 0), (0, 3), (-1, 0)])
def test_an_index_of_the_wrong_rank_or_out_of_range_raises(index):
    layout = fa.ChunkLayout((2, 3), 2)
    for locate in (layout.flat_index, layout.flat_chunk_index):
        with pytest.raises(IndexError):
            locate(*index)


def test_a_maximum_chunk_size_below_one_is_rejected_by_every_builder():
    for build in (
        lambda: fa.ChunkLayout((2,), 0),
        lambda: fa.chunked(np.ones(2), -1),
        lambda: fa.from_chunks(np.ones, (2,), max_chunk_size=0),
    ):
        with pytest.raises(fa.ShapeError, match="at least 1"):
            build()


def test_a_huge_layout_costs_nothing_until_it_is_iterated():
    layout = fa.ChunkLayout((10**8, 10**8), 1)
    assert layout.num_chunks == 10**16
    assert next(layout.regions()) == (slice(0, 1), slice(0, 1))


def test_the_runs_of_a_region_are_its_elements_in_order():
    rng = np.random.default_rng(1)
    for _ in range(200):
        shape = tuple(map(int, rng.integers(1, 5, rng.integers(5))))
        region = tuple(slice(*sorted(map(int, rng.choice(n + 1, 2, replace=False)))) for n in shape)
        starts, length = contiguous_runs(region, shape)
        expected = np.arange(np.prod(shape, dtype=int)).reshape(shape)[region]
        assert [s + i for s in starts for i in range(length)] == expected.ravel().tolist()

"""The promises of the blocked loops in `sources/scan.py`."""

import threading
import time
from math import prod

import numpy as np
import pytest

import float_array as fa
from float_array.arrays.base import source_of
from float_array.base.regions import full_region, region_shape, split_by_size
from float_array.sources import scan as loops
from float_array.sources.base import Source, owned, read_region
from float_array.sources.scan import ScanItem
from tests.sources.recorded import counting
from tests.support import same_bits

VALUES = counting(9, 10, 11)
HINTS = {
    "default": {},
    "large reads": {"preferred_size": 100},
    "chunks": {"preferred_size": 100, "preferred_chunks": (4, 3, 5)},
    "in place": {"reads_in_place": True},
}


class Recorded(Source):
    """A source that lists the regions that are read from it."""

    def __init__(self, values, on_read=lambda region: None, **hints):
        super().__init__(values.shape, values.dtype, **hints)
        self.values, self.on_read, self.regions = values, on_read, []

    def read(self, region):
        self.regions.append(region)
        self.on_read(region)
        return self.values[(*region, ...)]

    def read_counts(self):
        counts = np.zeros(self.shape, int)
        for region in self.regions:
            counts[region] += 1
        return counts


def with_scan(source, out):
    loops.scan([ScanItem("x", [source], out)], lambda out, at, x: out.__setitem__(at, x))


def with_scan_in_order(source, out):
    def fill(flat, blocks):
        flat[:] = np.concatenate([flat[:0], *[block.flatten() for (block,) in blocks]])

    loops.scan_in_order([ScanItem("x", [source], out.reshape(-1))], fill)


def with_scan_regions(source, out):
    def fill(out, source, region):
        out[region] = read_region(source, region)

    loops.scan_regions([ScanItem("x", [source], out)], fill)


def with_scan_into(source, out):
    loops.scan_into([("x", source, out)])


def with_all_blocks(source, out):
    parts = [out.reshape(-1)[:0]]
    assert loops.all_blocks([source], lambda block: parts.append(block.flatten()) or True)
    repeated = parts[1].size if source.hints.is_remote else 0  # the first block is checked twice
    out.reshape(-1)[:] = np.concatenate(parts)[repeated:]


def with_map_reduce(source, out):
    loops.map_reduce(source, loops.BLOCK_SIZE, np.copy, out.__setitem__)


def with_iter_regions(source, out):
    regions = split_by_size(full_region(source.shape), loops.BLOCK_SIZE)
    for region, values in loops.iter_regions(source, regions):
        out[region] = values


def with_read_all(source, out):
    out[...] = loops.read_all(source)


NAMED_LOOPS = [with_scan, with_scan_in_order, with_scan_regions, with_scan_into]
LOOPS = [*NAMED_LOOPS, with_all_blocks, with_map_reduce, with_iter_regions, with_read_all]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("hints", HINTS.values(), ids=HINTS)
def test_every_element_is_read_once_and_in_small_blocks(loop, hints, small_blocks):
    source, out = Recorded(VALUES, **hints), np.zeros_like(VALUES)
    loop(source, out)
    same_bits(out, VALUES)
    assert (source.read_counts() == 1).all()
    assert max(prod(region_shape(x)) for x in source.regions) * 4 <= loops.MAX_BLOCK_BYTES


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0)], ids=str)
def test_a_scalar_is_one_block_and_an_empty_array_has_none(loop, shape):
    values = np.full(shape, 7, np.float32)
    source, out = Recorded(values), np.zeros_like(values)
    loop(source, out)
    same_bits(out, values)
    assert len(source.regions) == values.size


def test_an_items_sources_are_read_together_in_its_region_and_block_shape(small_blocks):
    region, blocks = (slice(1, 9), slice(0, 10), slice(3, 7)), []
    sources = [Recorded(VALUES), owned(-VALUES)]
    loops.scan([ScanItem("x", sources, "context", region, (2, 5, 4))], lambda *x: blocks.append(x))
    assert len(blocks) == 8 and sources[0].read_counts()[region].all()
    for context, block, left, right in blocks:
        assert context == "context" and left.shape == (2, 5, 4)
        same_bits(left, VALUES[block])
        same_bits(right, -VALUES[block])


def test_an_ordered_scan_takes_the_items_in_order_on_the_calling_thread(small_blocks):
    calls = []
    items = [ScanItem(str(i), [Recorded(VALUES)], i) for i in range(20)]
    loops.scan_in_order(items, lambda i, _: calls.append((i, threading.get_ident())))
    assert calls == [(i, threading.get_ident()) for i in range(20)]


def test_results_are_combined_in_c_order_even_if_the_first_block_is_slowest():
    source, combined = Recorded(counting(100), lambda at: at[0].start or time.sleep(0.05)), []
    loops.map_reduce(source, 1, np.sum, lambda _, total: combined.append(total))
    assert combined == list(range(100))


def test_reading_stops_with_the_caller_or_at_the_first_block_that_fails(small_blocks):
    source = Recorded(VALUES)
    loops.scan_in_order([ScanItem("x", [source])], lambda _, blocks: next(blocks))
    assert len(source.regions) == 1
    source = Recorded(counting(240))
    assert not loops.all_blocks([source], lambda block: block.max() < 30)
    assert len(source.regions) == 2


def test_the_test_of_all_blocks_gets_small_blocks_even_from_large_reads(small_blocks):
    source, sizes = Recorded(VALUES, preferred_size=VALUES.size), []
    assert loops.all_blocks([source], lambda block: sizes.append(block.size) or True)
    assert len(source.regions) == 1 and max(sizes) <= loops.BLOCK_SIZE


@pytest.mark.parametrize("loop", NAMED_LOOPS)
def test_a_failed_read_keeps_its_error_names_the_tensor_and_stops_the_loop(loop, small_blocks):
    source = Recorded(counting(2400), lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        loop(source, counting(2400))
    assert caught.value.__notes__ == ['Raised for "x".']
    assert len(source.regions) <= loops.MAX_THREADS


def test_progress_counts_the_bytes_of_each_items_first_source(small_blocks):
    counts, doubles = [], VALUES.astype(np.float64)
    items = [ScanItem("a", [Recorded(VALUES), owned(doubles)]), ScanItem("b", [owned(doubles)])]
    loops.scan(items, lambda *_: None, counts.append)
    assert len(counts) > 2 and sum(counts) == VALUES.nbytes + doubles.nbytes


@pytest.mark.parametrize("loop", [with_scan, with_scan_regions, with_scan_into])
@pytest.mark.parametrize(("size", "limit"), [(10, loops.MAX_THREADS), (100, 3)])
def test_few_blocks_are_in_memory_at_once_on_any_machine(
    loop, size, limit, small_blocks, monkeypatch
):
    monkeypatch.setattr(loops, "CORES", 64)
    reading, peaks = [], []

    def slow_read(_):
        reading.append(None)
        peaks.append(len(reading))
        time.sleep(0.005)
        reading.pop()

    loop(Recorded(counting(20 * size), slow_read, preferred_size=size), counting(20 * size))
    assert max(peaks) <= limit


@pytest.fixture(scope="module")
def load_remote(_server):
    """Return a function that loads a remote source, which is 8 blocks long."""
    url, options = "s3://bucket/scan.safetensors", _server.options
    fa.save({"x": np.ones(8 * loops.BLOCK_SIZE, np.uint8)}, url, storage_options=options)
    return lambda: source_of(fa.load(url, storage_options=options)["x"])


@pytest.mark.parametrize("loop", LOOPS)
def test_a_remote_source_is_prefetched_without_being_asked(loop, load_remote, server):
    source = source_of(fa.blockwise(np.negative, fa.ChunkedFloatArray(load_remote())))
    server.requests()
    loop(source, out := np.zeros(source.shape, np.uint8))
    assert (out == 255).all()
    assert len(server.requests()) <= 1 + (loop is with_all_blocks)  # not one for each block


def test_a_remote_source_whose_first_block_fails_is_not_prefetched(load_remote, server):
    source = load_remote()
    server.requests()
    assert not loops.all_blocks([source], lambda _: False)
    assert sum(request["bytes"] for request in server.requests()) <= source.nbytes // 4

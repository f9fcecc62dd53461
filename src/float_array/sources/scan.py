"""What reading some sources will take from servers, told to them beforehand.

Whole sources, read a piece at a time on all cores.
"""

from collections.abc import Callable, Iterable, Iterator
from math import prod
from queue import SimpleQueue
from typing import TypeVar

from float_array._runtime.parallel import parallel_for
from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import (
    Region,
    full_region,
    region_shape,
    relative_to,
    split_by_grid,
    split_by_size,
)
from float_array.kernels.memory import allocate
from float_array.sources.base import BLOCK_SIZE, MAX_BLOCK_BYTES, Source
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.prefetch import Prefetcher, RangeRequest, take_whole
from float_array.system.process import CORES


def read_ahead(sources: Iterable[Source], wide: bool = False) -> Prefetcher:
    """A context in which they are read whole, in this order. Costs nothing if none is far."""
    return Prefetcher((range_requests(source) for source in sources if source.is_remote), wide=wide)


def read_ahead_to_keep(sources: Iterable[Source], box: Region | None = None) -> Prefetcher:
    """The same for `read_all`, which takes over the very memory that values were fetched into."""

    def needs(source: Source) -> Iterable[RangeRequest]:
        region = full_region(source.shape) if box is None else box
        span = _span_of_values(source, region)
        return [RangeRequest(*span, kept=True)] if span else range_requests(source, region)

    return Prefetcher((needs(source) for source in sources if source.is_remote), wide=True)


def taken_over(source: Source, region: Region) -> NDArray | None:
    """The values of a box, if such a context has fetched them into memory of their own."""
    span = _span_of_values(source, region)
    memory = take_whole(*span) if span else None
    return None if memory is None else memory.view(source.dtype).reshape(region_shape(region))


def _span_of_values(source: Source, region: Region) -> tuple[RandomAccessFile, int, int] | None:
    size, source = prod(region_shape(region)) * source.dtype.itemsize, source.resolve_nowait()
    span = (
        source.byte_range(region) if size and source.is_remote and source.cached is None else None
    )
    return span if span and span[2] - span[1] == size else None


def range_requests(source: Source, region: Region | None = None) -> Iterator[RangeRequest]:
    # Each with the share of the time in which it is read.
    todo = [(source, full_region(source.shape) if region is None else region, 0.0, 1.0)]
    seen = set()
    while todo:
        source, region, begin, share = todo.pop()
        source = source.resolve_nowait()
        if not source.is_remote or source.cached is not None or 0 in source.shape:
            continue
        if (key := (source, *[(part.start, part.stop) for part in region])) in seen:
            continue
        seen.add(key)
        if span := source.byte_range(region):
            yield RangeRequest(*span, begin, share)
        needs = list(source.dependencies(region))
        stacked = all(x.shape[:1] < source.shape[:1] for x, _ in needs)  # so one after another
        step = share / len(needs) if needs and stacked else 0.0
        todo += [(x, box, begin + i * step, step or share) for i, (x, box) in enumerate(needs)]


T = TypeVar("T")

# The most that one system call moves, where no piece has to be held for it.
TRANSFER_BYTES = 4 << 20

# Each run of a tile is one write. Tiles are joined to make runs this long, if memory allows; and
# if they stay shorter than the second figure, it is quicker to read the source in C order.
_GOOD_RUN_BYTES = 16 << 10
_SHORTEST_RUN_BYTES = 512

# Each thread holds a piece, so these bound the memory of a stream on a machine of any size.
MAX_THREADS = 8
MAX_LARGE_BLOCKS = 3


def pieces(source: Source) -> Iterator[Region]:
    """Boxes of a size that suits the source. Each is one run in C order, and they come in order."""
    return split_by_size(full_region(source.shape), source.read_size)


def _boxes(source: Source, region: Region, tile: Shape | None) -> Iterator[Region]:
    if source.cached is not None:
        return split_by_size(region, TRANSFER_BYTES // source.dtype.itemsize)
    return split_by_size(region, source.read_size) if tile is None else split_by_grid(region, tile)


def streamed_tile(source: Source) -> Shape | None:
    """A box of the source's tiles that is worth writing run by run, if there is one."""
    if source.preferred_chunks is None or source.cached is not None or 0 in source.shape:
        return None
    tile, run = list(map(min, source.preferred_chunks, source.shape)), source.dtype.itemsize
    for axis, size in reversed(list(enumerate(source.shape))):
        wanted = -(-_GOOD_RUN_BYTES // (run * tile[axis]))
        room = MAX_BLOCK_BYTES // source.dtype.itemsize // prod(tile)
        tile[axis] = min(size, tile[axis] * max(1, min(wanted, room)))
        run *= tile[axis]
        if tile[axis] < size:
            break
    return tuple(tile) if run >= _SHORTEST_RUN_BYTES else None


def _shares(region: Region, itemsize: int) -> Iterator[Region]:
    """Runs of several blocks, for the threads that fill new memory.

    Adjacent blocks share a huge page, and threads that fault on it at once each clear one.
    """
    blocks = (
        min(2 * TRANSFER_BYTES // itemsize, prod(region_shape(region)) // (4 * CORES)) // BLOCK_SIZE
    )
    return split_by_size(region, max(1, blocks) * BLOCK_SIZE)


def for_each_block(fn: Callable[[Region], object], region: Region, itemsize: int) -> None:
    """Call `fn` on all cores, for cache-sized boxes that cover `region` of new memory."""

    def work(share: Region) -> None:
        for box in split_by_size(share, BLOCK_SIZE):
            fn(box)

    parallel_for(work, _shares(region, itemsize))


def read_all(source: Source, region: Region | None = None) -> NDArray:
    """All the values, or all those of a box, in new memory."""
    outer = full_region(source.shape) if region is None else region
    if not source.is_remote:
        return _read_anew(source, outer)
    with read_ahead_to_keep([source], outer):
        values = taken_over(source, outer)
        return _read_anew(source, outer) if values is None else values


def _read_anew(source: Source, outer: Region) -> NDArray:
    out = allocate(region_shape(outer), source.dtype)
    boxes = _boxes(source, outer, source.preferred_chunks)
    if source.reads_in_place:  # so the cache is no reason to cut it small
        boxes = split_by_size(outer, 4 * TRANSFER_BYTES // out.itemsize)
    elif source.read_size == BLOCK_SIZE and source.preferred_chunks is None:
        boxes = _shares(outer, out.itemsize)
    parallel_for(lambda box: source.read_into(box, out[relative_to(box, outer)]), boxes)
    return out


def stream(fn: Callable[[T, Region], object], jobs: Iterable[tuple[T, Source]]) -> None:
    """Call `fn(job, box)` on several threads, for boxes that cover each job's source once."""
    jobs = list(jobs)
    places: SimpleQueue[None] = SimpleQueue()  # Ctrl-C can leave a Semaphore locked
    for _ in range(MAX_LARGE_BLOCKS):
        places.put(None)

    def steps() -> Iterator[tuple[T, Region, bool]]:
        for job, source in jobs:
            wide = source.read_size * source.dtype.itemsize > MAX_BLOCK_BYTES // 4
            for box in _boxes(source, full_region(source.shape), streamed_tile(source)):
                yield job, box, wide

    def take(step: tuple[T, Region, bool]) -> None:
        job, box, wide = step
        if wide:
            places.get()
        try:
            fn(job, box)
        finally:
            if wide:
                places.put(None)

    with read_ahead(source for _, source in jobs):
        parallel_for(take, steps(), min(CORES, MAX_THREADS))

"""What reading some sources will take from servers, told to them beforehand.

Whole sources, read a piece at a time on all cores.
"""

from collections.abc import Callable, Iterable, Iterator
from math import prod
from queue import SimpleQueue
from typing import TypeVar

from float_array._runtime.parallel import parallel_for
from float_array._runtime.pool import CORES
from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import Region, extent, split, tiles, whole, within
from float_array.kernels.memory import allocate
from float_array.sources.base import BLOCK, WIDE_BYTES, Source
from float_array.storage.file import Bytes
from float_array.storage.remote.prefetch import Need, ReadAhead, take_whole


def read_ahead(sources: Iterable[Source], wide: bool = False) -> ReadAhead:
    """A context in which they are read whole, in this order. Costs nothing if none is far."""
    return ReadAhead((needs_of(source) for source in sources if source.far), wide=wide)


def read_ahead_to_keep(sources: Iterable[Source], box: Region | None = None) -> ReadAhead:
    """The same for `read_all`, which takes over the very memory that values were fetched into."""

    def needs(source: Source) -> Iterable[Need]:
        region = whole(source.shape) if box is None else box
        span = _span_of_values(source, region)
        return [Need(*span, kept=True)] if span else needs_of(source, region)

    return ReadAhead((needs(source) for source in sources if source.far), wide=True)


def taken_over(source: Source, region: Region) -> NDArray | None:
    """The values of a box, if such a context has fetched them into memory of their own."""
    span = _span_of_values(source, region)
    memory = take_whole(*span) if span else None
    return None if memory is None else memory.view(source.dtype).reshape(extent(region))


def _span_of_values(source: Source, region: Region) -> tuple[Bytes, int, int] | None:
    size, source = prod(extent(region)) * source.dtype.itemsize, source.settled()
    span = source.span(region) if size and source.far and source.kept is None else None
    return span if span and span[2] - span[1] == size else None


def needs_of(source: Source, region: Region | None = None) -> Iterator[Need]:
    # Each with the share of the time in which it is read.
    todo = [(source, whole(source.shape) if region is None else region, 0.0, 1.0)]
    seen = set()
    while todo:
        source, region, begin, share = todo.pop()
        source = source.settled()
        if not source.far or source.kept is not None or 0 in source.shape:
            continue
        if (key := (source, *[(part.start, part.stop) for part in region])) in seen:
            continue
        seen.add(key)
        if span := source.span(region):
            yield Need(*span, begin, share)
        needs = list(source.needs(region))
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
MOST_THREADS = 8
MOST_WIDE_PIECES = 3


def pieces(source: Source) -> Iterator[Region]:
    """Boxes of a size that suits the source. Each is one run in C order, and they come in order."""
    return split(whole(source.shape), source.piece)


def _boxes(source: Source, region: Region, tile: Shape | None) -> Iterator[Region]:
    if source.kept is not None:
        return split(region, TRANSFER_BYTES // source.dtype.itemsize)
    return split(region, source.piece) if tile is None else tiles(region, tile)


def streamed_tile(source: Source) -> Shape | None:
    """A box of the source's tiles that is worth writing run by run, if there is one."""
    if source.tile is None or source.kept is not None or 0 in source.shape:
        return None
    tile, run = list(map(min, source.tile, source.shape)), source.dtype.itemsize
    for axis, size in reversed(list(enumerate(source.shape))):
        wanted = -(-_GOOD_RUN_BYTES // (run * tile[axis]))
        room = WIDE_BYTES // source.dtype.itemsize // prod(tile)
        tile[axis] = min(size, tile[axis] * max(1, min(wanted, room)))
        run *= tile[axis]
        if tile[axis] < size:
            break
    return tuple(tile) if run >= _SHORTEST_RUN_BYTES else None


def _shares(region: Region, itemsize: int) -> Iterator[Region]:
    """Runs of several blocks, for the threads that fill new memory.

    Adjacent blocks share a huge page, and threads that fault on it at once each clear one.
    """
    blocks = min(2 * TRANSFER_BYTES // itemsize, prod(extent(region)) // (4 * CORES)) // BLOCK
    return split(region, max(1, blocks) * BLOCK)


def for_each_block(fn: Callable[[Region], object], region: Region, itemsize: int) -> None:
    """Call `fn` on all cores, for cache-sized boxes that cover `region` of new memory."""

    def work(share: Region) -> None:
        for box in split(share, BLOCK):
            fn(box)

    parallel_for(work, _shares(region, itemsize))


def read_all(source: Source, region: Region | None = None) -> NDArray:
    """All the values, or all those of a box, in new memory."""
    outer = whole(source.shape) if region is None else region
    if not source.far:
        return _read_anew(source, outer)
    with read_ahead_to_keep([source], outer):
        values = taken_over(source, outer)
        return _read_anew(source, outer) if values is None else values


def _read_anew(source: Source, outer: Region) -> NDArray:
    out = allocate(extent(outer), source.dtype)
    boxes = _boxes(source, outer, source.tile)
    if source.direct:  # so the cache is no reason to cut it small
        boxes = split(outer, 4 * TRANSFER_BYTES // out.itemsize)
    elif source.piece == BLOCK and source.tile is None:
        boxes = _shares(outer, out.itemsize)
    parallel_for(lambda box: source.read_into(box, out[within(box, outer)]), boxes)
    return out


def stream(fn: Callable[[T, Region], object], jobs: Iterable[tuple[T, Source]]) -> None:
    """Call `fn(job, box)` on several threads, for boxes that cover each job's source once."""
    jobs = list(jobs)
    places: SimpleQueue[None] = SimpleQueue()  # Ctrl-C can leave a Semaphore locked
    for _ in range(MOST_WIDE_PIECES):
        places.put(None)

    def steps() -> Iterator[tuple[T, Region, bool]]:
        for job, source in jobs:
            wide = source.piece * source.dtype.itemsize > WIDE_BYTES // 4
            for box in _boxes(source, whole(source.shape), streamed_tile(source)):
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
        parallel_for(take, steps(), min(CORES, MOST_THREADS))

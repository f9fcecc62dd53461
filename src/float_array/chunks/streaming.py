"""Whole sources, moved a piece at a time on all cores."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from math import prod
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

import numpy as np

from float_array._runtime.parallel import parallel_for
from float_array._runtime.pool import CORES
from float_array._runtime.scope import stop_if_asked
from float_array.chunks.files import FileTensor
from float_array.chunks.layout import Region, extent, runs, split, tiles, whole, within
from float_array.chunks.source import BLOCK, WIDE_BYTES, Source, copy_into, fetch
from float_array.kernels.dtypes import NDArray, Shape
from float_array.kernels.memory import allocate, bytes_of

T = TypeVar("T")

# The most that one system call moves, where no piece has to be held for it.
_TRANSFER_BYTES = 4 << 20

# Each run of a tile is one write. Tiles are joined to make runs this long, if memory allows; and
# if they stay shorter than the second figure, it is quicker to read the source in C order.
_GOOD_RUN_BYTES = 16 << 10
_SHORTEST_RUN_BYTES = 512

# Each thread holds a piece, so these bound the memory of a stream on a machine of any size.
MOST_THREADS = 8
_MOST_WIDE_PIECES = 3


def pieces(source: Source) -> Iterator[Region]:
    """Boxes of a size that suits the source. Each is one run in C order, and they come in order."""
    return split(whole(source.shape), source.piece)


def _boxes(source: Source, region: Region, tile: Shape | None) -> Iterator[Region]:
    if source.kept is not None:
        return split(region, _TRANSFER_BYTES // source.dtype.itemsize)
    return split(region, source.piece) if tile is None else tiles(region, tile)


def _streamed_tile(source: Source) -> Shape | None:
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


def shares(region: Region, itemsize: int) -> Iterator[Region]:
    """Runs of several blocks, for the threads that fill new memory.

    Adjacent blocks share a huge page, and threads that fault on it at once each clear one.
    """
    blocks = min(2 * _TRANSFER_BYTES // itemsize, prod(extent(region)) // (4 * CORES)) // BLOCK
    return split(region, max(1, blocks) * BLOCK)


def read_all(source: Source, region: Region | None = None) -> NDArray:
    """All the values, or all those of a box, in new memory."""
    outer = whole(source.shape) if region is None else region
    out = allocate(extent(outer), source.dtype)
    boxes = _boxes(source, outer, source.tile)
    if isinstance(source, FileTensor):  # read in place, so the cache is no reason to cut it small
        boxes = split(outer, 4 * _TRANSFER_BYTES // out.itemsize)
    elif source.piece == BLOCK and source.tile is None:
        boxes = shares(outer, out.itemsize)
    parallel_for(lambda box: source.read_into(box, out[within(box, outer)]), boxes)
    return out


def stream(fn: Callable[[T, Region], object], jobs: Iterable[tuple[T, Source]]) -> None:
    """Call `fn(job, box)` on several threads, for boxes that cover each job's source once."""
    places: SimpleQueue[None] = SimpleQueue()  # Ctrl-C can leave a Semaphore locked
    for _ in range(_MOST_WIDE_PIECES):
        places.put(None)

    def steps() -> Iterator[tuple[T, Region, bool]]:
        for job, source in jobs:
            wide = source.piece * source.dtype.itemsize > WIDE_BYTES // 4
            for box in _boxes(source, whole(source.shape), _streamed_tile(source)):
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

    parallel_for(take, steps(), min(CORES, MOST_THREADS))


class Placement(NamedTuple):
    """Where a source's values go."""

    source: Source
    offset: int


def write_all(
    fd: int, placements: Iterable[Placement], wrote: Callable[[int, int], object] | None = None
) -> None:
    """Write each source in C order at its offset.

    `wrote(offset, count)` hears of each stretch of the file once there is no hole in it.
    """
    filled: Counter[int] = Counter()  # the bytes written of each stretch, by its offset
    lock = threading.Lock()

    def write(placement: Placement, box: Region) -> None:
        source, offset = placement
        itemsize = source.dtype.itemsize
        values = fetch(source, box)
        for part, buffer in _contiguous_parts(values, box):
            starts, run = runs(part, source.shape, itemsize)
            for at, start in zip(range(0, len(buffer), run), starts, strict=True):
                write_bytes(fd, buffer[at : at + run], offset + start)
        if wrote is not None:
            starts, count = runs(_stretch_around(box, source), source.shape, itemsize)
            start = offset + next(starts)
            with lock:
                filled[start] += values.nbytes
                if filled[start] < count:
                    return
                del filled[start]
            wrote(start, count)

    stream(write, ((placement, placement.source) for placement in placements))


def _stretch_around(box: Region, source: Source) -> Region:
    """The shortest run in C order that is made of whole boxes, this one among them."""
    if (tile := _streamed_tile(source)) is None:
        return box
    axis = next((i for i, size in enumerate(tile) if size > 1), len(box))
    return (*box[: axis + 1], *whole(source.shape[axis + 1 :]))


def _contiguous_parts(values: NDArray, box: Region) -> Iterator[tuple[Region, memoryview]]:
    """Parts of `box` in order, each with the bytes of its `values`, valid until the next."""
    if values.flags.c_contiguous or values.size <= BLOCK:
        yield box, bytes_of(values).data
        return
    budget = _TRANSFER_BYTES // values.itemsize
    scratch = np.empty(min(budget, values.size), values.dtype)
    for part in split(box, budget):
        copy = scratch[: prod(extent(part))].reshape(extent(part))
        copy_into(copy, values[within(part, box)])
        yield part, bytes_of(copy).data


def contiguous_bytes(values: NDArray) -> Iterator[NDArray]:
    """The bytes of `values` in C order, a little at a time. Each part is valid until the next."""
    for _, buffer in _contiguous_parts(values, whole(values.shape)):
        stop_if_asked()
        yield np.asarray(buffer)


def write_bytes(fd: int, buffer: memoryview, offset: int) -> None:
    while buffer:
        count = os.pwrite(fd, buffer, offset)
        buffer, offset = buffer[count:], offset + count

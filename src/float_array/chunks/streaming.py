"""Whole sources, moved a piece at a time on all cores."""

import os
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from float_array._runtime.parallel import parallel_for
from float_array._runtime.pool import CORES
from float_array.arrays.dtypes import NDArray
from float_array.arrays.memory import allocate, bytes_of
from float_array.chunks.files import FileTensor
from float_array.chunks.layout import Region, extent, flat_position, split, whole
from float_array.chunks.source import BLOCK, Source, box_of, copy_into, fetch

# The most that one system call moves, where no piece has to be held for it.
_TRANSFER_BYTES = 4 << 20

# Each thread holds a piece, so this bounds the memory of a write on a machine of any size.
_MOST_WRITERS = 8


def pieces(source: Source) -> Iterator[Region]:
    """Boxes of a size that suits the source. Each is one run in C order, and they come in order."""
    return split(whole(source.shape), source.piece)


def read_all(source: Source) -> NDArray:
    """All the values in new memory."""
    out = allocate(source.shape, source.dtype)
    direct = isinstance(source, FileTensor)
    boxes = _transfers(source) if direct else pieces(source)
    parallel_for(lambda box: source.read_into(box, box_of(out, box)), boxes)
    return out


def _transfers(source: Source) -> Iterator[Region]:
    return split(whole(source.shape), _TRANSFER_BYTES // source.dtype.itemsize)


class Placement(NamedTuple):
    """Where a source's values go."""

    source: Source
    offset: int


def write_all(
    fd: int, placements: Iterable[Placement], wrote: Callable[[int, int], object] | None = None
) -> None:
    """Write each source in C order at its offset. `wrote(offset, count)` hears of each piece."""

    def write(job: tuple[Placement, Region]) -> None:
        (source, offset), box = job
        offset += flat_position([part.start for part in box], source.shape) * source.dtype.itemsize
        for buffer in contiguous_bytes(fetch(source, box)):
            write_bytes(fd, buffer.data, offset)
            if wrote is not None:
                wrote(offset, buffer.size)
            offset += buffer.size

    jobs = (
        (placement, box)
        for placement in placements
        for box in (pieces if placement.source.kept is None else _transfers)(placement.source)
    )
    parallel_for(write, jobs, min(CORES, _MOST_WRITERS))


def contiguous_bytes(values: NDArray) -> Iterator[NDArray]:
    """The bytes of `values` in C order, a little at a time. Each part is valid until the next."""
    if values.flags.c_contiguous or values.size <= BLOCK:
        yield bytes_of(values)
        return
    budget = _TRANSFER_BYTES // values.itemsize
    scratch = np.empty(min(budget, values.size), values.dtype)
    for box in split(whole(values.shape), budget):
        part = scratch[: prod(extent(box))].reshape(extent(box))
        copy_into(part, values[box])
        yield bytes_of(part)


def write_bytes(fd: int, buffer: memoryview, offset: int) -> None:
    while buffer:
        count = os.pwrite(fd, buffer, offset)
        buffer, offset = buffer[count:], offset + count

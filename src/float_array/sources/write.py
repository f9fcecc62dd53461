"""Sources written to a file, a piece at a time on all cores."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled
from float_array.base.dtypes import NDArray
from float_array.base.regions import (
    Region,
    contiguous_runs,
    full_region,
    region_shape,
    relative_to,
    split_by_size,
)
from float_array.kernels.copy import copy_into
from float_array.kernels.memory import ALIGNMENT, bytes_of
from float_array.sources.base import BLOCK_SIZE, Source
from float_array.sources.scan import TRANSFER_BYTES, ScanItem, scan
from float_array.storage.shm.segment import needing_shared_memory
from float_array.system.files import write_at


class Placement(NamedTuple):
    """Where a source's values go."""

    source: Source
    offset: int
    name: str = ""


def write_all(
    fd: int, placements: Iterable[Placement], wrote: Callable[[int, int], object] | None = None
) -> None:
    """Write each source in C order at its offset.

    `wrote(offset, count)` hears of each stretch of the file once there is no hole in it.
    """
    filled: Counter[int] = Counter()  # the bytes written of each stretch, by its offset
    lock = threading.Lock()

    def write(placement: Placement, box: Region, values: NDArray) -> None:
        source, offset, _ = placement
        itemsize = source.dtype.itemsize
        for part, buffer in contiguous_parts(values, box):
            starts, run = contiguous_runs(part, source.shape, itemsize)
            for at, start in zip(range(0, len(buffer), run), starts, strict=True):
                write_at(fd, buffer[at : at + run], offset + start)
        if wrote is not None:
            starts, count = contiguous_runs(_stretch_around(box, source), source.shape, itemsize)
            start = offset + next(starts)
            with lock:
                filled[start] += values.nbytes
                if filled[start] < count:
                    return
                del filled[start]
            wrote(start, count)

    scan((ScanItem(x.name, [x.source], x) for x in placements), write)


def _stretch_around(box: Region, source: Source) -> Region:
    """Return the shortest contiguous run of whole blocks that contains the block `box`."""
    axis = next((i for i, part in enumerate(box) if part.stop - part.start > 1), len(box))
    return (*box[: axis + 1], *full_region(source.shape[axis + 1 :]))


def contiguous_parts(values: NDArray, box: Region) -> Iterator[tuple[Region, memoryview]]:
    """Parts of `box` in order, each with the bytes of its `values`, valid until the next."""
    if values.flags.c_contiguous or values.size <= BLOCK_SIZE:
        yield box, bytes_of(values).data
        return
    budget = TRANSFER_BYTES // values.itemsize
    scratch = np.empty(min(budget, values.size), values.dtype)
    for part in split_by_size(box, budget):
        copy = scratch[: prod(region_shape(part))].reshape(region_shape(part))
        copy_into(copy, values[relative_to(part, box)])
        yield part, bytes_of(copy).data


def contiguous_bytes(blocks: Iterable[Sequence[NDArray]]) -> Iterator[memoryview]:
    """Yield the bytes of what `scan_in_order` reads, in parts that are valid until the next."""
    for (values,) in blocks:
        for _, buffer in contiguous_parts(values, full_region(values.shape)):
            check_cancelled()
            yield buffer


def write_sources(fd: int, sources: Sequence[Source]) -> list[int]:
    """Write the sources to shared memory, each aligned, and return their offsets."""
    offsets, end = [], 0
    for source in sources:
        offsets.append(end)
        end += -(-source.nbytes // ALIGNMENT) * ALIGNMENT
    with needing_shared_memory(end):
        os.ftruncate(fd, max(end, 1))
        write_all(fd, map(Placement, sources, offsets))
    return offsets

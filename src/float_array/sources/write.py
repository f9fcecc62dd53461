"""Writing sources to a file or to shared memory, block by block on several threads."""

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
from float_array.kernels.memory import bytes_of
from float_array.sources.base import BLOCK_SIZE, Source
from float_array.sources.scan import TRANSFER_BYTES, ScanItem, scan
from float_array.system import write_at


class Placement(NamedTuple):
    """A source, the file offset to write it at, and its tensor name for error messages."""

    source: Source
    offset: int
    name: str = ""


def write_all(
    fd: int, placements: Iterable[Placement], wrote: Callable[[int, int], object] | None = None
) -> None:
    """Write each source to the file `fd` at its offset, in C order.

    Blocks are written in no fixed order. `wrote(offset, count)` is called for each byte range of
    the file as soon as that range is completely written.
    """
    filled: Counter[int] = Counter()  # the bytes written of each unfinished range, by its offset
    lock = threading.Lock()

    def write(placement: Placement, block: Region, values: NDArray) -> None:
        source, offset, _ = placement
        itemsize = source.dtype.itemsize
        for part, buffer in contiguous_parts(values, block):
            starts, run = contiguous_runs(part, source.shape, itemsize)
            for position, start in zip(range(0, len(buffer), run), starts, strict=True):
                write_at(fd, buffer[position : position + run], offset + start)
        if wrote is not None:
            enclosing = _contiguous_region(block, source)
            starts, count = contiguous_runs(enclosing, source.shape, itemsize)
            start = offset + next(starts)
            with lock:
                filled[start] += values.nbytes
                if filled[start] < count:
                    return
                del filled[start]
            wrote(start, count)

    scan((ScanItem(x.name, [x.source], x) for x in placements), write)


def _contiguous_region(block: Region, source: Source) -> Region:
    """Return `block` widened until it is one contiguous byte range of `source` in C order.

    All axes after the block's first axis that is longer than 1 are widened to their full size.
    """
    axis = next((i for i, part in enumerate(block) if part.stop - part.start > 1), len(block))
    return (*block[: axis + 1], *full_region(source.shape[axis + 1 :]))


def contiguous_parts(values: NDArray, block: Region) -> Iterator[tuple[Region, memoryview]]:
    """Yield the bytes of `values` in C order, as pairs of a region and a contiguous buffer.

    `values` holds the region `block` of a tensor. If it is large and not contiguous, it is copied
    one part at a time, so each buffer is valid only until the next is taken.
    """
    if values.flags.c_contiguous or values.size <= BLOCK_SIZE:
        yield block, bytes_of(values).data
        return
    max_size = TRANSFER_BYTES // values.itemsize
    scratch = np.empty(min(max_size, values.size), values.dtype)
    for part in split_by_size(block, max_size):
        copy = scratch[: prod(region_shape(part))].reshape(region_shape(part))
        copy_into(copy, values[relative_to(part, block)])
        yield part, bytes_of(copy).data


def contiguous_bytes(blocks: Iterable[Sequence[NDArray]]) -> Iterator[memoryview]:
    """Yield the bytes of a tensor in C order, given its blocks, each in a one-item list.

    `scan_in_order` provides such blocks. Each buffer is valid only until the next is taken.
    """
    for (values,) in blocks:
        for _, buffer in contiguous_parts(values, full_region(values.shape)):
            check_cancelled()
            yield buffer

"""Regions, which are rectangular parts of an array, and the ways to split them."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, TypeAlias

from float_array.base.dtypes import Shape

# One slice for each axis, with an explicit start and stop, and no step.
Region: TypeAlias = tuple[slice, ...]

DEFAULT_MAX_CHUNK_SIZE = 65536 * 1024
DEFAULT_CHUNK_BYTES = 4 << 20


def chunk_shape_of(shape: Shape, max_elements: int) -> Shape:
    """Return a chunk shape that splits an array of `shape` into parts of at most `max_elements`.

    A chunk covers as many of the last axes in full as fit, so it is contiguous in C order.
    """
    sizes = []
    for size in reversed(shape):
        sizes.append(min(size, max_elements))
        max_elements = max(1, max_elements // max(1, size))
    return tuple(reversed(sizes))


def grid_of(shape: Shape, chunk_shape: Shape) -> Shape:
    """Return the number of chunks along each axis of an array."""
    return tuple(-(-size // max(1, step)) for size, step in zip(shape, chunk_shape, strict=True))


def flat_position(index: Sequence[int], shape: Shape) -> int:
    """Return the position of a multi-dimensional index in C order."""
    position = 0
    for i, size in zip(index, shape, strict=True):
        position = position * size + i
    return position


def full_region(shape: Shape) -> Region:
    return tuple([slice(0, size) for size in shape])


def region_shape(region: Region) -> Shape:
    return tuple([part.stop - part.start for part in region])


def relative_to(region: Region, outer: Region) -> tuple[Any, ...]:
    """Return the index that selects `region` from an array that holds the region `outer`.

    The index ends in `...`, so it selects a view even from a 0-d array.
    """
    parts = zip(region, outer, strict=True)
    return (*[slice(r.start - o.start, r.stop - o.start) for r, o in parts], ...)


def input_region(region: Region, shape: Shape) -> Region:
    """Return the region of an input of `shape` that is broadcast to `region` of the output."""
    region = region[len(region) - len(shape) :]
    if 1 not in shape:
        return region
    return tuple([slice(0, 1) if n == 1 else part for part, n in zip(region, shape, strict=True)])


def split_by_grid(region: Region, chunk_shape: Shape) -> Iterator[Region]:
    """Yield the parts of `region` in C order. Each has `chunk_shape`, or less at the edges."""
    grid = grid_of(region_shape(region), chunk_shape)
    axes = list(zip(region, chunk_shape, grid, strict=True))[::-1]
    for number in range(prod(grid)):
        chunk = []
        for part, step, count in axes:
            number, i = divmod(number, count)
            start = part.start + i * step
            chunk.append(slice(start, min(start + step, part.stop)))
        yield tuple(chunk[::-1])


def split_by_size(region: Region, max_elements: int) -> Iterator[Region]:
    """Split `region` in C order into parts of at most `max_elements` elements."""
    shape = region_shape(region)
    if 0 < prod(shape) <= max_elements:
        return iter((region,))
    return split_by_grid(region, chunk_shape_of(shape, max_elements))


def run_axis(region: Region, shape: Shape) -> int:
    """Return the axis at which the contiguous ranges of `region` begin, in a C-order array.

    The region covers all later axes in full. So it consists of one contiguous range of memory for
    each index of the earlier axes. If the result is 0, the whole region is contiguous.
    """
    for axis in range(len(shape) - 1, 0, -1):
        if region[axis].stop - region[axis].start != shape[axis]:
            return axis
    return 0


def contiguous_runs(region: Region, shape: Shape, itemsize: int = 1) -> tuple[Iterator[int], int]:
    """Return the start offsets of the contiguous ranges that make up `region`, and their length.

    The array has `shape` and is stored in C order. All the ranges have the same length. The results
    count elements, or bytes if `itemsize` is given.
    """
    axis = run_axis(region, shape)
    first = flat_position([part.start for part in region], shape) * itemsize
    sizes = region_shape(region)
    length = prod(sizes[axis:]) * itemsize
    if not axis:
        return iter((first,)), length
    strides = [prod(shape[i + 1 :]) * itemsize for i in range(axis)]
    *outer, last = (range(0, n * step, step) for n, step in zip(sizes, strides, strict=False))
    bases = (first + sum(steps) for steps in product(*outer))
    return (base + step for base in bases for step in last), length

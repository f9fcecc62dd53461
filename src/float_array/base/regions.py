"""Boxes in an array, and how they are cut."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, TypeAlias

from float_array.base.dtypes import Shape

# A box in an array: one slice for each axis, with a start, a stop and no step.
Region: TypeAlias = tuple[slice, ...]

DEFAULT_MAX_CHUNK_SIZE = 65536 * 1024
DEFAULT_CHUNK_BYTES = 4 << 20


def chunk_shape_of(shape: Shape, budget: int) -> Shape:
    sizes = []
    for size in reversed(shape):
        sizes.append(min(size, budget))
        budget = max(1, budget // max(1, size))
    return tuple(reversed(sizes))


def grid_of(shape: Shape, tile: Shape) -> Shape:
    return tuple(-(-size // max(1, step)) for size, step in zip(shape, tile, strict=True))


def flat_position(index: Sequence[int], shape: Shape) -> int:
    position = 0
    for i, size in zip(index, shape, strict=True):
        position = position * size + i
    return position


def full_region(shape: Shape) -> Region:
    return tuple([slice(0, size) for size in shape])


def region_shape(region: Region) -> Shape:
    return tuple([part.stop - part.start for part in region])


def relative_to(region: Region, outer: Region) -> tuple[Any, ...]:
    """The key that picks `region` out of the values of `outer`, as a view even if it is 0-d."""
    parts = zip(region, outer, strict=True)
    return (*[slice(r.start - o.start, r.stop - o.start) for r, o in parts], ...)


def part_of(region: Region, shape: Shape) -> Region:
    """The part of an input of `shape` that is broadcast to `region`."""
    region = region[len(region) - len(shape) :]
    if 1 not in shape:
        return region
    return tuple([slice(0, 1) if n == 1 else part for part, n in zip(region, shape, strict=True)])


def split_by_grid(region: Region, tile: Shape) -> Iterator[Region]:
    """`region` cut into boxes of shape `tile`, smaller at the far edges, in C order."""
    grid = grid_of(region_shape(region), tile)
    axes = list(zip(region, tile, grid, strict=True))[::-1]
    for number in range(prod(grid)):
        box = []
        for part, step, count in axes:
            number, i = divmod(number, count)
            start = part.start + i * step
            box.append(slice(start, min(start + step, part.stop)))
        yield tuple(box[::-1])


def split_by_size(region: Region, budget: int) -> Iterator[Region]:
    """`region` cut by the chunk rule into boxes of at most `budget` elements."""
    shape = region_shape(region)
    if 0 < prod(shape) <= budget:
        return iter((region,))
    return split_by_grid(region, chunk_shape_of(shape, budget))


def run_axis(region: Region, shape: Shape) -> int:
    """In C order a box is a set of equal runs, each of which spans this axis and those after it."""
    for axis in range(len(shape) - 1, 0, -1):
        if region[axis].stop - region[axis].start != shape[axis]:
            return axis
    return 0


def contiguous_runs(region: Region, shape: Shape, itemsize: int = 1) -> tuple[Iterator[int], int]:
    """Where each run of a box starts in C order, and how long they all are, times `itemsize`."""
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

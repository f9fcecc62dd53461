"""Lazy slices, transposes and reshapes of a source that is not in memory.

Consecutive slices and transposes merge into one `Selected`, and consecutive reshapes merge into one
`Reshaped`. Reading a region of a view reads little more than that region of its source.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from math import isqrt, prod
from typing import Any, TypeAlias

import numpy as np

from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import (
    Region,
    contiguous_runs,
    full_region,
    region_shape,
    run_axis,
    split_by_grid,
)
from float_array.kernels.copy import copy_into
from float_array.sources.base import (
    BLOCK_SIZE,
    MAX_BLOCK_BYTES,
    InMemory,
    ReadGenerator,
    Source,
    rows_around,
    slice_region,
)
from float_array.sources.file import FileTensor
from float_array.sources.view_ops import INDEX, RESHAPE, ViewOp, basic_key, shape_proxy
from float_array.storage.file import RandomAccessFile
from float_array.storage.remote.file import SMALL_GAP

# A strided view reads and discards gaps of fewer elements than this, since that saves reads.
SMALL_SKIP = 1024


class View(Source):
    """A source that rearranges the values of another source, without computing anything."""

    def __init__(self, source: Source, shape: Shape) -> None:
        super().__init__(shape, source.dtype, [source], is_stored=source.hints.is_stored)
        self.source = source
        self.form = "chunked" if source.form == "chunked" else "view"

    def of(self, values: NDArray) -> NDArray:
        """Apply this view to `values`, an ndarray with all the values of the viewed source.

        Raises ValueError if that would need a copy.
        """
        raise NotImplementedError

    def peek(self) -> NDArray | None:
        root, views = unwrap_views(self)
        return apply_views(views, root.peek()) if views else self.cached

    def pickles_by_reference(self) -> bool:
        root, views = unwrap_views(self)
        # If the root would be sent by value, it is cheaper to send only this view's values.
        return bool(views) and root.pickles_by_reference()


def unwrap_views(source: Source) -> tuple[Source, list[View]]:
    """Return the source beneath a chain of views, and those views, innermost first.

    The walk stops early at a view that has cached its values.
    """
    views = []
    while isinstance(source, View) and source.cached is None:
        views.append(source)
        source = source.source
    return source, views[::-1]


def apply_views(views: list[View], values: NDArray | None) -> NDArray | None:
    """Apply the views to an ndarray in order. Return None if one of them would have to copy."""
    try:
        for view in views:
            values = None if values is None else view.of(values)
    except ValueError:
        return None
    return values


Ranges: TypeAlias = tuple[range, ...]
Axes: TypeAlias = tuple[int | None, ...]


class Selected(View):
    """A slice and transpose of a source, in any combination.

    Attributes:
        ranges: For each axis of the source, the positions that are selected.
        axes: For each axis of the view, the source axis that it shows, or None for a new axis of
            size 1. A source axis that is not listed has exactly one selected position.
    """

    def __init__(self, source: Source, ranges: Ranges, axes: Axes) -> None:
        super().__init__(source, tuple(1 if axis is None else len(ranges[axis]) for axis in axes))
        self.ranges, self.axes = ranges, axes
        named = [axis for axis in axes if axis is not None]
        self._order = named + [axis for axis in range(len(ranges)) if axis not in named]
        long_axes = [axis for axis in named if len(ranges[axis]) > 1]
        if (chunks := source.hints.preferred_chunks) is not None:
            chunks = tuple(1 if axis is None else chunks[axis] for axis in axes)
            self.hints = self.hints._replace(preferred_chunks=chunks)
        elif long_axes != sorted(long_axes) and source.cached is None:
            # A row of a transpose touches every row of its source, so small reads are slow.
            max_size = MAX_BLOCK_BYTES // self.dtype.itemsize
            fastest_first = [axes.index(axis) for axis in sorted(long_axes, reverse=True)]
            self.hints = self.hints._replace(
                preferred_size=max(self.hints.block_size, max_size),
                preferred_chunks=_transpose_block_shape(self.shape, fastest_first, max_size),
            )

    def of(self, values: NDArray) -> NDArray:
        key = [slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in self.ranges]
        return slice_region(values, tuple(key)).transpose(self._order).reshape(self.shape)

    def _ranges_in(self, region: Region) -> list[range]:
        """Return the positions along each source axis that a region of this view selects."""
        ranges = list(self.ranges)
        for part, axis in zip(region, self.axes, strict=True):
            if axis is not None:
                ranges[axis] = ranges[axis][part]
        return ranges

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        for _, ranges in self._dense_blocks(self._ranges_in(region)):
            yield self.source, _bounding_region(ranges)

    def read(self, region: Region) -> ReadGenerator:
        ranges = self._ranges_in(region)
        if _are_contiguous(ranges):
            values = yield from self._read_bounds(ranges)
        else:
            values = np.empty(tuple(map(len, ranges)), self.dtype)
            for block, block_ranges in self._dense_blocks(ranges):
                values[block] = yield from self._read_bounds(block_ranges)
        return values.transpose(self._order).reshape(region_shape(region))

    def _read_bounds(self, ranges: list[range]) -> ReadGenerator:
        """Read the viewed source at `ranges`, which has the wanted indices along each axis.

        It reads the one region that encloses them, and drops the elements that a step skips.
        """
        values = yield self.source, _bounding_region(ranges)
        return slice_region(values, tuple(slice(None, None, r.step) for r in ranges))

    def _dense_blocks(self, ranges: list[range]) -> Iterator[tuple[Region, list[range]]]:
        """Split a slice with steps into parts that can each be read with little wasted data.

        `ranges` has the wanted indices along each axis of the viewed source. Each part is yielded
        as its region among the wanted values, and its ranges of indices in the source.
        """
        shape = tuple(map(len, ranges))
        block_shape = list(shape)
        if not _are_contiguous(ranges):
            max_skip = SMALL_GAP // self.dtype.itemsize if self.hints.is_remote else SMALL_SKIP
            inner = 1
            for axis in reversed(range(len(ranges))):
                step = abs(ranges[axis].step)
                count = min(shape[axis], max(1, BLOCK_SIZE // (inner * step)))
                block_shape[axis] = 1 if (step - 1) * inner >= max_skip else count
                inner *= (block_shape[axis] - 1) * step + 1
        for block in split_by_grid(full_region(shape), tuple(block_shape)):
            yield block, [r[part] for r, part in zip(ranges, block, strict=True)]


def _are_contiguous(ranges: list[range]) -> bool:
    return all(abs(r.step) == 1 or len(r) == 1 for r in ranges)


def _bounding_region(ranges: list[range]) -> Region:
    return tuple([slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in ranges])


def _transpose_block_shape(shape: Shape, fastest_first: list[int], max_size: int) -> Shape:
    """Return a block shape with long contiguous runs in both a transposed view and its source.

    `fastest_first` lists the view's axes by their stride in the source, smallest first.
    """
    block = [1] * len(shape)

    def lengthen(axes: Iterable[int], run: int) -> None:
        for axis in axes:
            allowed = max_size // (prod(block) // block[axis])
            block[axis] = max(block[axis], min(shape[axis], run, allowed))
            if block[axis] < shape[axis]:
                return
            run //= shape[axis]

    lengthen(fastest_first, isqrt(max_size // 2))  # a short read costs less than a short write
    lengthen(reversed(range(len(shape))), max_size)
    lengthen(fastest_first, max_size)
    return tuple(block)


class Reshaped(View):
    """A lazy reshape: the values of another source, taken in C order, in a new shape."""

    def __init__(self, source: Source, shape: Shape) -> None:
        super().__init__(source, shape)
        self._axis_groups = list(_axis_groups(shape, source.shape))

    def of(self, values: NDArray) -> NDArray:
        return values.reshape(self.shape, copy=False)

    def _as_file_tensor(self) -> FileTensor | None:
        """Return a source that reads this reshaped tensor straight from its file, if possible.

        A tensor that is stored in C order has the same bytes in every shape. Returns None if the
        viewed source is not such a tensor, or if its values are already cached in memory.
        """
        source = self.source
        if source.cached is not None or type(source) is not FileTensor:
            return None
        return FileTensor(source.file, source.offset, self.shape, self.dtype, source.name)

    def byte_range(self, region: Region) -> tuple[RandomAccessFile, int, int] | None:
        return None if (tensor := self._as_file_tensor()) is None else tensor.byte_range(region)

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        if self._as_file_tensor() is not None:
            return
        while gaps := self._small_gaps(region):
            axis, stop = gaps
            region = (*region[:axis], *full_region(self.shape[axis:stop]), *region[stop:])
        for parts in product(*self._runs(region)):
            yield self.source, tuple(part for _, block in parts for part in block)

    def read(self, region: Region) -> NDArray | ReadGenerator:
        source = self.source
        if source.cached is not None and source.cached.flags.c_contiguous:
            return slice_region(self.of(source.cached), region)
        if (tensor := self._as_file_tensor()) is not None:
            return tensor.read(region)
        if gaps := self._small_gaps(region):
            return self._read_across_gaps(region, *gaps)
        return self._read_runs(region)

    def _small_gaps(self, region: Region) -> tuple[int, int] | None:
        """Return the start and stop of a range of axes along which to read more than `region`.

        Reading those axes in full replaces many short reads by one, and wastes little. Returns None
        if there are no such axes.
        """
        for axes, _ in self._axis_groups:
            shape, sizes = self.shape[axes], region_shape(region[axes])
            axis = run_axis(region[axes], shape)
            gap = prod(shape[axis:]) - prod(sizes[axis:])
            gap *= prod(region_shape(region[axes.stop :]))
            if prod(sizes[:axis]) > 1 and gap < SMALL_SKIP:
                return axes.start + axis, axes.stop
        return None

    def _runs(self, region: Region) -> list[list[tuple[slice, Region]]]:
        """Return the regions of the original, unreshaped source that hold `region` of this view.

        There is one list for each group of axes that the reshape merges or splits. An item is a
        slice of the flattened `region` along that group, and the source's region that fills it.
        """
        return [
            list(_regions_in(region[axes], self.shape[axes], self.source.shape[source_axes]))
            for axes, source_axes in self._axis_groups
        ]

    def _read_across_gaps(self, region: Region, axis: int, stop: int) -> ReadGenerator:
        """Read `region` in fewer reads, by reading the axes from `axis` up to `stop` in full.

        The values outside `region` are then discarded.
        """
        out = np.empty(region_shape(region), self.dtype)
        rest = region[stop:]
        shape = (*self.shape[:stop], *region_shape(rest))
        for index, block, wanted in rows_around(region[:stop], shape, axis):
            out[index] = (yield self, (*block[:stop], *rest))[wanted]
        return out

    def _read_runs(self, region: Region) -> ReadGenerator:
        runs = self._runs(region)
        sizes = tuple(prod(region_shape(region[axes])) for axes, _ in self._axis_groups)
        out = None if all(len(run) == 1 for run in runs) else np.empty(sizes, self.dtype)
        for parts in product(*runs):
            values = yield self.source, tuple(part for _, block in parts for part in block)
            if out is None:
                if values.flags.c_contiguous or values.size <= BLOCK_SIZE:
                    return values.reshape(region_shape(region))
                out = np.empty(sizes, self.dtype)
            target = out[tuple(index for index, _ in parts)]
            copy_into(target.reshape(values.shape, copy=False), values)
        assert out is not None
        return out.reshape(region_shape(region))


def _axis_groups(shape: Shape, source_shape: Shape) -> Iterator[tuple[slice, slice]]:
    """Yield the groups of axes that a reshape from `source_shape` to `shape` merges or splits.

    Each item is a slice of `shape` and a slice of `source_shape` with equally many elements. For
    (6, 5) and (2, 3, 5), the groups are (6,) with (2, 3), and (5,) with (5,).
    """
    i = j = 0
    while i < len(shape) or j < len(source_shape):
        a, b = min(i + 1, len(shape)), min(j + 1, len(source_shape))
        while (left := prod(shape[i:a])) != (right := prod(source_shape[j:b])):
            a, b = (a + 1, b) if left < right else (a, b + 1)
        yield slice(i, a), slice(j, b)
        i, j = a, b


def _regions_in(region: Region, shape: Shape, target: Shape) -> Iterator[tuple[slice, Region]]:
    """Yield where the elements of `region` are after an array of `shape` is reshaped to `target`.

    Each item is a slice of the flattened `region`, and the region of the reshaped array that holds
    the same elements.
    """
    (starts, run), done = contiguous_runs(region, shape), 0
    for start in starts:
        for block in _run_as_regions(start, start + run, target):
            count = prod(region_shape(block))
            yield slice(done, done + count), block
            done += count


def _run_as_regions(start: int, stop: int, shape: Shape) -> Iterator[Region]:
    """Yield a few regions of an array of `shape` that together equal `array.flat[start:stop]`."""
    if not shape:
        yield ()
        return
    inner = prod(shape[1:])
    while start < stop:
        row, column = divmod(start, inner)
        if rows := 0 if column else (stop - start) // inner:
            yield (slice(row, row + rows), *full_region(shape[1:]))
            start += rows * inner
        else:
            end = min(inner, column + stop - start)
            for block in _run_as_regions(column, end, shape[1:]):
                yield (slice(row, row + 1), *block)
            start += end - column


def apply_view(source: Source, op: ViewOp, argument: Any) -> Source:
    """Return a source for the slice, reshape or transpose `op(source, argument)`, reading nothing.

    If `source` is itself a view, the two are merged where possible. The caller must have checked
    that the operation is valid.
    """
    if (view := source.view(op, argument)) is not None:
        return view
    shape = op(shape_proxy(source.shape), argument).shape
    if 0 in shape:
        empty = InMemory(np.empty(shape, source.dtype))
        empty.pending = source.pending
        return empty
    if op is RESHAPE:
        if isinstance(source, Reshaped) and source.cached is None:
            source = source.source
        return source if shape == source.shape else Reshaped(source, shape)
    axes: Axes
    if isinstance(source, Selected) and source.cached is None:
        ranges, axes, source = source.ranges, source.axes, source.source
    else:
        ranges, axes = tuple(map(range, source.shape)), tuple(range(len(source.shape)))
    if op is INDEX:
        ranges, axes = _index(ranges, axes, basic_key(argument))
    else:
        axes = axes[::-1] if argument is None else tuple(axes[i] for i in argument)
    return Selected(source, ranges, axes)


def _index(old_ranges: Ranges, old_axes: Axes, key: tuple[Any, ...]) -> tuple[Ranges, Axes]:
    """Combine an existing slice and transpose with a further index `key`, and return the result.

    The ranges hold the selected indices along each axis of the underlying source. The axes say
    which source axis each axis of the view shows, or None for a new axis. `key` is a tuple of
    integers, slices and None, with exactly one `...`.
    """
    ellipsis = key.index(...)
    missing = len(old_axes) - sum(part is not None for part in key) + 1
    ranges, remaining = list(old_ranges), iter(old_axes)
    axes: list[int | None] = []
    for part in (*key[:ellipsis], *[slice(None)] * missing, *key[ellipsis + 1 :]):
        axis = None if part is None else next(remaining)
        if not isinstance(part, int):
            axes.append(axis)
        if axis is not None:
            selected = ranges[axis][part]
            ranges[axis] = range(selected, selected + 1) if isinstance(selected, int) else selected
    return tuple(ranges), tuple(axes)

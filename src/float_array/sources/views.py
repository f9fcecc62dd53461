"""What all views of a source share.

Indexing and transposing, which merge into one selection.

A source in another shape, read as boxes of its own.

Taking a view. Selections merge into one, and so do reshapes.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from math import isqrt, prod
from typing import Any, TypeAlias

import numpy as np

from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import Region, contiguous_runs, full_region, region_shape, run_axis, split_by_grid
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
from float_array.storage.remote.prefetch import SMALL_GAP

# A step that skips fewer elements than this reads them and drops them.
SMALL_SKIP = 1024


class View(Source):
    def __init__(self, source: Source, shape: Shape) -> None:
        super().__init__(shape, source.dtype, [source], is_stored=source.hints.is_stored)
        self.source = source
        self.form = "chunked" if source.form == "chunked" else "view"

    def of(self, values: NDArray) -> NDArray:
        """This view of all the source's values. Raises ValueError if that takes a copy."""
        raise NotImplementedError

    def peek(self) -> NDArray | None:
        root, views = unwrap_views(self)
        return apply_views(views, root.peek()) if views else self.cached

    def pickles_by_reference(self) -> bool:
        root, views = unwrap_views(self)
        return bool(views) and root.pickles_by_reference()  # or only the view's values go


def unwrap_views(source: Source) -> tuple[Source, list[View]]:
    """The first source down that is no view or has its values, and the views on it in order."""
    views = []
    while isinstance(source, View) and source.cached is None:
        views.append(source)
        source = source.source
    return source, views[::-1]


def apply_views(views: list[View], values: NDArray | None) -> NDArray | None:
    """None if one of the views would have to copy."""
    try:
        for view in views:
            values = None if values is None else view.of(values)
    except ValueError:
        return None
    return values


Picks: TypeAlias = tuple[range, ...]
Axes: TypeAlias = tuple[int | None, ...]


class Selected(View):
    """Some positions of each source axis (`picks`), with those axes in some order (`axes`).

    An axis that is None is new, of size 1. A source axis that is not named has one pick.
    """

    def __init__(self, source: Source, picks: Picks, axes: Axes) -> None:
        super().__init__(source, tuple(1 if axis is None else len(picks[axis]) for axis in axes))
        self.picks, self.axes = picks, axes
        named = [axis for axis in axes if axis is not None]
        self._order = named + [axis for axis in range(len(picks)) if axis not in named]
        long = [axis for axis in named if len(picks[axis]) > 1]
        if (chunks := source.hints.preferred_chunks) is not None:
            chunks = tuple(1 if axis is None else chunks[axis] for axis in axes)
            self.hints = self.hints._replace(preferred_chunks=chunks)
        elif long != sorted(long) and source.cached is None:
            # A run of a transpose touches every row of its source, and must be wide to be worth it.
            budget = MAX_BLOCK_BYTES // self.dtype.itemsize
            fastest_first = [axes.index(axis) for axis in sorted(long, reverse=True)]
            self.hints = self.hints._replace(
                preferred_size=max(self.hints.block_size, budget),
                preferred_chunks=_crosswise_tile(self.shape, fastest_first, budget),
            )

    def of(self, values: NDArray) -> NDArray:
        key = [slice(p.start, p.stop if p.stop >= 0 else None, p.step) for p in self.picks]
        return slice_region(values, tuple(key)).transpose(self._order).reshape(self.shape)

    def _picked(self, region: Region) -> list[range]:
        picks = list(self.picks)
        for part, axis in zip(region, self.axes, strict=True):
            if axis is not None:
                picks[axis] = picks[axis][part]
        return picks

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        picks = self._picked(region)
        for box in self._dense_boxes(picks):
            yield self.source, _span([pick[part] for pick, part in zip(picks, box, strict=True)])

    def read(self, region: Region) -> ReadGenerator:
        picks = self._picked(region)
        counts = tuple(map(len, picks))
        if _skip_nothing(picks):
            values = yield from self._read_span(picks)
        else:
            values = np.empty(counts, self.dtype)
            for box in self._dense_boxes(picks):
                part_picks = [pick[part] for pick, part in zip(picks, box, strict=True)]
                values[box] = yield from self._read_span(part_picks)
        return values.transpose(self._order).reshape(region_shape(region))

    def _read_span(self, picks: list[range]) -> ReadGenerator:
        values = yield self.source, _span(picks)
        return slice_region(values, tuple(slice(None, None, pick.step) for pick in picks))

    def _dense_boxes(self, picks: list[range]) -> Iterable[Region]:
        """Boxes of `picks` whose spans in the source are small, and skip little."""
        if _skip_nothing(picks):
            return [full_region(tuple(map(len, picks)))]
        small = SMALL_GAP // self.dtype.itemsize if self.hints.is_remote else SMALL_SKIP
        tile, inner = [], 1
        for pick in reversed(picks):
            step = abs(pick.step)
            count = min(len(pick), max(1, BLOCK_SIZE // (inner * step)))
            tile.append(1 if (step - 1) * inner >= small else count)
            inner *= (tile[-1] - 1) * step + 1
        return split_by_grid(full_region(tuple(map(len, picks))), tuple(reversed(tile)))


def _skip_nothing(picks: list[range]) -> bool:
    return all(abs(pick.step) == 1 or len(pick) == 1 for pick in picks)


def _span(picks: list[range]) -> Region:
    return tuple([slice(min(p[0], p[-1]), max(p[0], p[-1]) + 1) for p in picks])


def _crosswise_tile(shape: Shape, fastest_first: list[int], budget: int) -> Shape:
    """A box with long runs both in C order and in the source's, whose axes are listed."""
    tile = [1] * len(shape)

    def lengthen(axes: Iterable[int], run: int) -> None:
        for axis in axes:
            room = budget // (prod(tile) // tile[axis])
            tile[axis] = max(tile[axis], min(shape[axis], run, room))
            if tile[axis] < shape[axis]:
                return
            run //= shape[axis]

    lengthen(fastest_first, isqrt(budget // 2))  # a short read costs less than a short write
    lengthen(reversed(range(len(shape))), budget)
    lengthen(fastest_first, budget)
    return tuple(tile)


class Reshaped(View):
    """The source's values, in C order, in another shape."""

    def __init__(self, source: Source, shape: Shape) -> None:
        super().__init__(source, shape)
        self._groups = list(_groups(shape, source.shape))

    def of(self, values: NDArray) -> NDArray:
        return values.reshape(self.shape, copy=False)

    def _twin(self) -> FileTensor | None:
        """The same bytes of a file, taken in this shape."""
        source = self.source
        if source.cached is not None or type(source) is not FileTensor:
            return None
        return FileTensor(source.file, source.offset, self.shape, self.dtype, source.name)

    def byte_range(self, region: Region) -> tuple[RandomAccessFile, int, int] | None:
        return None if (twin := self._twin()) is None else twin.byte_range(region)

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        if self._twin() is not None:
            return
        while gaps := self._small_gaps(region):
            axis, stop = gaps
            region = (*region[:axis], *full_region(self.shape[axis:stop]), *region[stop:])
        for parts in product(*self._runs(region)):
            yield self.source, tuple(part for _, box in parts for part in box)

    def read(self, region: Region) -> NDArray | ReadGenerator:
        source = self.source
        if source.cached is not None and source.cached.flags.c_contiguous:
            return slice_region(self.of(source.cached), region)
        if (twin := self._twin()) is not None:
            return twin.read(region)
        if gaps := self._small_gaps(region):
            return self._read_across_gaps(region, *gaps)
        return self._read_runs(region)

    def _small_gaps(self, region: Region) -> tuple[int, int] | None:
        """The start and stop of some axes that are better read in full."""
        for ours, _ in self._groups:
            shape, sizes = self.shape[ours], region_shape(region[ours])
            axis = run_axis(region[ours], shape)
            gap = prod(shape[axis:]) - prod(sizes[axis:])
            gap *= prod(region_shape(region[ours.stop :]))
            if prod(sizes[:axis]) > 1 and gap < SMALL_SKIP:
                return ours.start + axis, ours.stop
        return None

    def _runs(self, region: Region) -> list[list[tuple[slice, Region]]]:
        """Within each group of axes, the region is a sequence of boxes of the source."""
        return [
            list(_boxes(region[ours], self.shape[ours], self.source.shape[theirs]))
            for ours, theirs in self._groups
        ]

    def _read_across_gaps(self, region: Region, axis: int, stop: int) -> ReadGenerator:
        """Reads the axes from `axis` to `stop` in full."""
        out = np.empty(region_shape(region), self.dtype)
        rest = region[stop:]
        shape = (*self.shape[:stop], *region_shape(rest))
        for place, box, wanted in rows_around(region[:stop], shape, axis):
            out[place] = (yield self, (*box[:stop], *rest))[wanted]
        return out

    def _read_runs(self, region: Region) -> ReadGenerator:
        boxes = self._runs(region)
        sizes = tuple(prod(region_shape(region[ours])) for ours, _ in self._groups)
        out = None if all(len(run) == 1 for run in boxes) else np.empty(sizes, self.dtype)
        for parts in product(*boxes):
            values = yield self.source, tuple(part for _, box in parts for part in box)
            if out is None:
                if values.flags.c_contiguous or values.size <= BLOCK_SIZE:
                    return values.reshape(region_shape(region))
                out = np.empty(sizes, self.dtype)
            target = out[tuple(place for place, _ in parts)]
            copy_into(target.reshape(values.shape, copy=False), values)
        assert out is not None
        return out.reshape(region_shape(region))


def _groups(ours: Shape, theirs: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that have the same number of elements in both shapes."""
    i = j = 0
    while i < len(ours) or j < len(theirs):
        a, b = min(i + 1, len(ours)), min(j + 1, len(theirs))
        while (left := prod(ours[i:a])) != (right := prod(theirs[j:b])):
            a, b = (a + 1, b) if left < right else (a, b + 1)
        yield slice(i, a), slice(j, b)
        i, j = a, b


def _boxes(region: Region, shape: Shape, target: Shape) -> Iterator[tuple[slice, Region]]:
    """Boxes of `target` that cover a region of `shape` in C order, each with its place in it."""
    (starts, run), done = contiguous_runs(region, shape), 0
    for start in starts:
        for box in _run_as_boxes(start, start + run, target):
            count = prod(region_shape(box))
            yield slice(done, done + count), box
            done += count


def _run_as_boxes(start: int, stop: int, shape: Shape) -> Iterator[Region]:
    """The elements from `start` to `stop` in C order, as a few boxes."""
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
            for box in _run_as_boxes(column, end, shape[1:]):
                yield (slice(row, row + 1), *box)
            start += end - column


def apply_view(source: Source, step: ViewOp, argument: Any) -> Source:
    """A view of `source`, for a step that is known to be valid."""
    if (view := source.view(step, argument)) is not None:
        return view
    shape = step(shape_proxy(source.shape), argument).shape
    if 0 in shape:
        empty = InMemory(np.empty(shape, source.dtype))
        empty.pending = source.pending
        return empty
    if step is RESHAPE:
        if isinstance(source, Reshaped) and source.cached is None:
            source = source.source
        return source if shape == source.shape else Reshaped(source, shape)
    axes: Axes
    if isinstance(source, Selected) and source.cached is None:
        picks, axes, source = source.picks, source.axes, source.source
    else:
        picks, axes = tuple(map(range, source.shape)), tuple(range(len(source.shape)))
    if step is INDEX:
        picks, axes = _index(picks, axes, basic_key(argument))
    else:
        axes = axes[::-1] if argument is None else tuple(axes[i] for i in argument)
    return Selected(source, picks, axes)


def _index(old_picks: Picks, old_axes: Axes, key: tuple[Any, ...]) -> tuple[Picks, Axes]:
    gap = key.index(...)
    missing = len(old_axes) - sum(part is not None for part in key) + 1
    picks, left = list(old_picks), iter(old_axes)
    axes: list[int | None] = []
    for part in (*key[:gap], *[slice(None)] * missing, *key[gap + 1 :]):
        axis = None if part is None else next(left)
        if not isinstance(part, int):
            axes.append(axis)
        if axis is not None:
            picked = picks[axis][part]
            picks[axis] = range(picked, picked + 1) if isinstance(picked, int) else picked
    return tuple(picks), tuple(axes)

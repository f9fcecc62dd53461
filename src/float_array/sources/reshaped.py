"""A source in another shape, read as boxes of its own."""

from collections.abc import Iterator
from itertools import product
from math import prod

import numpy as np

from float_array.kernels.copying import copy_into
from float_array.kernels.dtypes import NDArray, Shape
from float_array.kernels.regions import Region, extent, run_axis, runs, whole
from float_array.sources.source import (
    BLOCK,
    Reading,
    Source,
    box_of,
    rows_around,
)
from float_array.sources.stored import FileTensor
from float_array.sources.views import SMALL_SKIP, View
from float_array.storage.bytes import Bytes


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
        if source.kept is not None or type(source) is not FileTensor:
            return None
        return FileTensor(source.file, source.offset, self.shape, self.dtype, source.name)

    def span(self, region: Region) -> tuple[Bytes, int, int] | None:
        return None if (twin := self._twin()) is None else twin.span(region)

    def needs(self, region: Region) -> Iterator[tuple[Source, Region]]:
        if self._twin() is not None:
            return
        while gaps := self._small_gaps(region):
            axis, stop = gaps
            region = (*region[:axis], *whole(self.shape[axis:stop]), *region[stop:])
        for parts in product(*self._runs(region)):
            yield self.source, tuple(part for _, box in parts for part in box)

    def read(self, region: Region) -> NDArray | Reading:
        source = self.source
        if source.kept is not None and source.kept.flags.c_contiguous:
            return box_of(self.of(source.kept), region)
        if (twin := self._twin()) is not None:
            return twin.read(region)
        if gaps := self._small_gaps(region):
            return self._read_across_gaps(region, *gaps)
        return self._read_runs(region)

    def _small_gaps(self, region: Region) -> tuple[int, int] | None:
        """The start and stop of some axes that are better read in full."""
        for ours, _ in self._groups:
            shape, sizes = self.shape[ours], extent(region[ours])
            axis = run_axis(region[ours], shape)
            gap = prod(shape[axis:]) - prod(sizes[axis:])
            if prod(sizes[:axis]) > 1 and gap * prod(extent(region[ours.stop :])) < SMALL_SKIP:
                return ours.start + axis, ours.stop
        return None

    def _runs(self, region: Region) -> list[list[tuple[slice, Region]]]:
        """Within each group of axes, the region is a sequence of boxes of the source."""
        return [
            list(_boxes(region[ours], self.shape[ours], self.source.shape[theirs]))
            for ours, theirs in self._groups
        ]

    def _read_across_gaps(self, region: Region, axis: int, stop: int) -> Reading:
        """Reads the axes from `axis` to `stop` in full."""
        out = np.empty(extent(region), self.dtype)
        rest = region[stop:]
        shape = (*self.shape[:stop], *extent(rest))
        for place, box, wanted in rows_around(region[:stop], shape, axis):
            out[place] = (yield self, (*box[:stop], *rest))[wanted]
        return out

    def _read_runs(self, region: Region) -> Reading:
        boxes = self._runs(region)
        sizes = tuple(prod(extent(region[ours])) for ours, _ in self._groups)
        out = None if all(len(run) == 1 for run in boxes) else np.empty(sizes, self.dtype)
        for parts in product(*boxes):
            values = yield self.source, tuple(part for _, box in parts for part in box)
            if out is None:
                if values.flags.c_contiguous or values.size <= BLOCK:
                    return values.reshape(extent(region))
                out = np.empty(sizes, self.dtype)
            target = out[tuple(place for place, _ in parts)]
            copy_into(target.reshape(values.shape, copy=False), values)
        assert out is not None
        return out.reshape(extent(region))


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
    (starts, run), done = runs(region, shape), 0
    for start in starts:
        for box in _run_as_boxes(start, start + run, target):
            count = prod(extent(box))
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
            yield (slice(row, row + rows), *whole(shape[1:]))
            start += rows * inner
        else:
            end = min(inner, column + stop - start)
            for box in _run_as_boxes(column, end, shape[1:]):
                yield (slice(row, row + 1), *box)
            start += end - column

"""Sources that are made of several parts: concatenations, and tensors stored in shards."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from math import prod

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, full_region, region_shape, relative_to
from float_array.kernels.copy import copy_into
from float_array.sources.base import ReadGenerator, Source


class Concatenated(Source):
    """Sources that are joined lazily along one axis."""

    def __init__(self, parts: list[Source], axis: int) -> None:
        self._parts, self._axis = parts, axis
        self._starts = list(accumulate((part.shape[axis] for part in parts), initial=0))
        first = parts[0].shape
        shape = (*first[:axis], self._starts[-1], *first[axis + 1 :])
        chunks = max(parts, key=lambda part: part.shape[axis]).hints.preferred_chunks
        super().__init__(shape, parts[0].dtype, parts, preferred_chunks=chunks)

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        axis = self._axis
        for part, begin, end in self._part_ranges(region[axis].start, region[axis].stop):
            yield part, (*region[:axis], slice(begin, end), *region[axis + 1 :])

    def read(self, region: Region) -> ReadGenerator:
        axis, before = self._axis, (slice(None),) * self._axis
        out, position = None, 0
        # Flatten nested concatenations here, or an array that a loop built by appending would be
        # copied once for each level of nesting.
        stack: list[tuple[Source, int, int]] = [(self, region[axis].start, region[axis].stop)]
        while stack:
            part, begin, end = stack.pop()
            if isinstance(part, Concatenated) and part._axis == axis:
                stack += reversed(list(part._part_ranges(begin, end)))
                continue
            values = yield part, (*region[:axis], slice(begin, end), *region[axis + 1 :])
            if out is None and not stack:
                return values
            out = np.empty(region_shape(region), self.dtype) if out is None else out
            copy_into(out[(*before, slice(position, position + end - begin))], values)
            position += end - begin
        assert out is not None
        return out

    def _part_ranges(self, position: int, end: int) -> Iterator[tuple[Source, int, int]]:
        """Yield the concatenated sources that hold the indices from `position` up to `end`.

        The indices are along the axis of concatenation. Each item is `(source, start, stop)`, where
        `start` and `stop` are indices within that source.
        """
        while position < end:
            i = bisect_right(self._starts, position) - 1
            start, stop = self._starts[i], min(end, self._starts[i + 1])
            yield self._parts[i], position - start, stop - start
            position = stop


def region_at(corner: Sequence[int], sizes: Sequence[int]) -> Region:
    """Return the region that starts at the index `corner` and has the shape `sizes`."""
    return tuple([slice(start, start + size) for start, size in zip(corner, sizes, strict=True)])


def covers_once(regions: Sequence[Region], shape: Shape) -> bool:
    """Return whether the regions cover every element of `shape` exactly once, and nothing else.

    The check is randomized, so that it takes linear time. Each boundary along each axis gets a
    random coordinate, and volumes are measured in those coordinates. If the regions fit, their
    volumes add up to that of the whole. Otherwise, the chance that they do is below 2**-57.
    """

    @cache
    def coordinate(axis: int, boundary: int) -> int:
        return int.from_bytes(os.urandom(8))

    def volume(region: Region) -> int:
        return prod([coordinate(i, x.stop) - coordinate(i, x.start) for i, x in enumerate(region)])

    return sum(map(volume, regions)) == volume(full_region(shape))


class Assembled(Source):
    """A tensor that is stored as rectangular parts, as the ranks of a training run save it.

    The caller must have checked that the parts' regions cover the shape exactly once.
    """

    def __init__(
        self, shape: Shape, dtype: DType, regions: Sequence[Region], parts: Sequence[Source]
    ) -> None:
        super().__init__(shape, dtype, parts, is_stored=True, reads_in_place=True)
        self._regions, self._parts = regions, parts
        bounds = np.array([[(x.start, x.stop) for x in region] for region in regions], np.int64)
        self._starts, self._stops = bounds.reshape(len(regions), len(shape), 2).T

    def _overlaps(self, region: Region) -> Iterator[tuple[Source, Region, Region]]:
        """Yield the source of each stored shard that overlaps `region`, with the overlap.

        The overlap is given twice: as a region of the shard, and as a region of the whole tensor.
        """
        overlaps = np.ones(len(self._parts), bool)
        for wanted, starts, stops in zip(region, self._starts, self._stops, strict=True):
            overlaps &= (starts < wanted.stop) & (stops > wanted.start)
        for i in np.flatnonzero(overlaps).tolist():
            pairs = zip(region, self._regions[i], strict=True)
            overlap = tuple([slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs])
            yield self._parts[i], relative_to(overlap, self._regions[i])[:-1], overlap

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return ((part, inner) for part, inner, _ in self._overlaps(region))

    def read(self, region: Region) -> ReadGenerator:
        out = np.empty(region_shape(region), self.dtype)
        for part, inner, overlap in self._overlaps(region):
            values = yield part, inner
            if overlap == region:
                return values
            copy_into(out[relative_to(overlap, region)], values)
        return out

    def read_into(self, region: Region, out: NDArray) -> None:
        for part, inner, overlap in self._overlaps(region):
            part.read_into(inner, out[relative_to(overlap, region)])

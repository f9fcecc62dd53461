"""Arrays joined end to end, lazily.

An array that is put together from boxes, as the ranks of a training run hold it.
"""

import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod

import numpy as np

from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, full_region, region_shape, relative_to
from float_array.kernels.copy import copy_into
from float_array.sources.base import ReadGenerator, Source


class Concatenated(Source):
    def __init__(self, parts: list[Source], axis: int) -> None:
        self._parts, self._axis = parts, axis
        self._starts = list(accumulate((part.shape[axis] for part in parts), initial=0))
        first = parts[0].shape
        shape = (*first[:axis], self._starts[-1], *first[axis + 1 :])
        chunks = max(parts, key=lambda part: part.shape[axis]).hints.preferred_chunks
        super().__init__(shape, parts[0].dtype, parts, preferred_chunks=chunks)

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        axis = self._axis
        for part, begin, end in self._spans(region[axis].start, region[axis].stop):
            yield part, (*region[:axis], slice(begin, end), *region[axis + 1 :])

    def read(self, region: Region) -> ReadGenerator:
        axis, before = self._axis, (slice(None),) * self._axis
        out, at = None, 0
        # It goes into nested ones itself, or a loop that appends would copy once for each level.
        stack: list[tuple[Source, int, int]] = [(self, region[axis].start, region[axis].stop)]
        while stack:
            part, begin, end = stack.pop()
            if isinstance(part, Concatenated) and part._axis == axis:
                stack += reversed(list(part._spans(begin, end)))
                continue
            values = yield part, (*region[:axis], slice(begin, end), *region[axis + 1 :])
            if out is None and not stack:
                return values
            out = np.empty(region_shape(region), self.dtype) if out is None else out
            copy_into(out[(*before, slice(at, at + end - begin))], values)
            at += end - begin
        assert out is not None
        return out

    def _spans(self, at: int, end: int) -> Iterator[tuple[Source, int, int]]:
        while at < end:
            i = bisect_right(self._starts, at) - 1
            start, stop = self._starts[i], min(end, self._starts[i + 1])
            yield self._parts[i], at - start, stop - start
            at = stop


def region_at(corner: Sequence[int], sizes: Sequence[int]) -> Region:
    return tuple([slice(at, at + size) for at, size in zip(corner, sizes, strict=True)])


def covers_once(boxes: Sequence[Region], shape: Shape) -> bool:
    """Whether each element lies in exactly one box, and no box reaches outside.

    Each cut along an axis gets a random number, and a box's volume is measured between those. The
    volumes add up to the whole's if the boxes fit, and otherwise by a chance of under 2**-57.
    """
    numbers: dict[tuple[int, int], int] = {}
    draw = random.Random().getrandbits  # not the generator that a training run has seeded

    def at(axis: int, cut: int) -> int:
        return numbers.setdefault((axis, cut), draw(64))

    def volume(box: Region) -> int:
        return prod([at(axis, part.stop) - at(axis, part.start) for axis, part in enumerate(box)])

    return sum(map(volume, boxes)) == volume(full_region(shape))


class Assembled(Source):
    """Stored parts, each with its box. The caller has seen that they cover the shape once."""

    def __init__(
        self, shape: Shape, dtype: DType, boxes: Sequence[Region], parts: Sequence[Source]
    ) -> None:
        super().__init__(shape, dtype, parts, is_stored=True, reads_in_place=True)
        self._boxes, self._parts = boxes, parts
        ends = [[(part.start, part.stop) for part in box] for box in boxes]
        self._starts, self._stops = np.array(ends, np.int64).reshape(len(boxes), len(shape), 2).T

    def _touched(self, region: Region) -> Iterator[tuple[Source, Region, Region]]:
        """Each part that has some of `region`, and that box: in the part, and in the whole."""
        touched = np.ones(len(self._parts), bool)
        for wanted, starts, stops in zip(region, self._starts, self._stops, strict=True):
            touched &= (starts < wanted.stop) & (stops > wanted.start)
        for i in np.flatnonzero(touched).tolist():
            pairs = zip(region, self._boxes[i], strict=True)
            shared = tuple([slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs])
            yield self._parts[i], relative_to(shared, self._boxes[i])[:-1], shared

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return ((part, box) for part, box, _ in self._touched(region))

    def read(self, region: Region) -> ReadGenerator:
        out = np.empty(region_shape(region), self.dtype)
        for part, box, shared in self._touched(region):
            values = yield part, box
            if shared == region:
                return values
            copy_into(out[relative_to(shared, region)], values)
        return out

    def read_into(self, region: Region, out: NDArray) -> None:
        for part, box, shared in self._touched(region):
            part.read_into(box, out[relative_to(shared, region)])

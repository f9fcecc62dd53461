"""Arrays joined end to end, lazily."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from float_array.kernels.copying import copy_into
from float_array.kernels.regions import Region, extent
from float_array.sources.source import Reading, Source


class Concatenated(Source):
    def __init__(self, parts: list[Source], axis: int) -> None:
        self._parts, self._axis = parts, axis
        self._starts = list(accumulate((part.shape[axis] for part in parts), initial=0))
        first = parts[0].shape
        super().__init__(
            (*first[:axis], self._starts[-1], *first[axis + 1 :]), parts[0].dtype, parts
        )
        self.tile = max(parts, key=lambda part: part.shape[axis]).tile

    def needs(self, region: Region) -> Iterator[tuple[Source, Region]]:
        axis = self._axis
        for part, begin, end in self._spans(region[axis].start, region[axis].stop):
            yield part, (*region[:axis], slice(begin, end), *region[axis + 1 :])

    def read(self, region: Region) -> Reading:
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
            out = np.empty(extent(region), self.dtype) if out is None else out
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

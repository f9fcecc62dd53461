"""Arrays joined end to end, lazily."""

from bisect import bisect_right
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

    def read(self, region: Region) -> Reading:
        axis, starts = self._axis, self._starts
        begin, end = region[axis].start, region[axis].stop
        out = None
        at = begin
        while at < end:
            i = bisect_right(starts, at) - 1
            stop = min(end, starts[i + 1])
            part = slice(at - starts[i], stop - starts[i])
            values = yield self._parts[i], (*region[:axis], part, *region[axis + 1 :])
            if out is None:
                if stop == end:
                    return values
                out = np.empty(extent(region), self.dtype)
            copy_into(out[(*[slice(None)] * axis, slice(at - begin, stop - begin))], values)
            at = stop
        assert out is not None
        return out

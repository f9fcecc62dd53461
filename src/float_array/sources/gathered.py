"""Some positions along one axis of a source, in any order."""

from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from float_array.kernels.dtypes import NDArray
from float_array.kernels.regions import Region, extent
from float_array.sources.ahead import needs_of
from float_array.sources.source import BLOCK, Reading, Source
from float_array.storage.ahead import ReadAhead

# Reading past this many elements costs about as much as one more read.
_SMALL_GAP = 2048


class Gathered(Source):
    """`positions` has one axis, and all its values are in range."""

    def __init__(self, source: Source, positions: Source, axis: int) -> None:
        shape = (*source.shape[:axis], *positions.shape, *source.shape[axis + 1 :])
        super().__init__(shape, source.dtype, [source, positions])
        self._source, self._positions, self._axis = source, positions, axis
        self.stored = source.stored

    def needs(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return iter(())  # known only once the positions are read

    def read(self, region: Region) -> Reading:
        axis, out = self._axis, np.empty(extent(region), self.dtype)
        inner = prod(out.shape[axis + 1 :])
        wanted = yield self._positions, (region[axis],)
        order = np.argsort(wanted, kind="stable")
        rising = wanted[order]
        # Neighbours are read together, a block at a time.
        blocks = rising // max(1, BLOCK * out.shape[axis] // out.size)
        apart = (np.diff(rising) > 1 + _SMALL_GAP // inner) | (np.diff(blocks) > 0)
        groups = list(pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(rising)]))
        spans = (slice(int(rising[start]), int(rising[stop - 1]) + 1) for start, stop in groups)
        boxes = [(*region[:axis], span, *region[axis + 1 :]) for span in spans]
        with ReadAhead(needs_of(self._source, box) for box in boxes if self.far):
            for (start, stop), box in zip(groups, boxes, strict=True):
                values = yield self._source, box
                picked = rising[start:stop] - box[axis].start
                out[along(axis, order[start:stop])] = values[along(axis, picked)]
        return out


def along(axis: int, positions: NDArray) -> Any:
    """The key that picks these positions along an axis."""
    return (*[slice(None)] * axis, positions)

"""Some positions along one axis of a source, in any order."""

from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, region_shape, relative_to, split_by_size
from float_array.sources.base import BLOCK_SIZE, ReadGenerator, Source
from float_array.sources.file import FileTensor
from float_array.sources.scan import ScanItem, prefetch
from float_array.sources.view_ops import TRANSPOSE
from float_array.sources.views import Selected, apply_view
from float_array.storage.remote.prefetch import SMALL_GAP

# Reading past this many elements costs about as much as one more read.
_SMALL_GAP = 2048


class Gathered(Source):
    """`positions` has one axis, and all its values are in range."""

    def __init__(self, source: Source, positions: Source, axis: int) -> None:
        shape = (*source.shape[:axis], *positions.shape, *source.shape[axis + 1 :])
        super().__init__(shape, source.dtype, [source, positions], is_stored=source.hints.is_stored)
        self._source, self._positions, self._axis = source, positions, axis

    def dependencies(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return iter(())  # known only once the positions are read

    def read(self, region: Region) -> ReadGenerator:
        wanted = yield self._positions, (region[self._axis],)
        has_whole_rows = self._axis == 0 and region_shape(region)[1:] == self.shape[1:]
        if has_whole_rows and isinstance(self._source, FileTensor):
            distinct, places = np.unique(wanted, return_inverse=True)
            if (rows := self._source.read_rows(distinct)) is not None:
                return rows[places]
        return (yield from self._read_groups(region, wanted))

    def _read_groups(self, region: Region, wanted: NDArray) -> ReadGenerator:
        axis, out = self._axis, np.empty(region_shape(region), self.dtype)
        inner = prod(out.shape[axis + 1 :])
        order = np.argsort(wanted, kind="stable")
        rising = wanted[order]
        # Neighbours are read together, a block at a time.
        blocks = rising // max(1, BLOCK_SIZE // inner)
        gap = SMALL_GAP // out.itemsize if self._source.hints.is_remote else _SMALL_GAP
        apart = (np.diff(rising) > 1 + gap // inner) | (np.diff(blocks) > 0)
        ends = [0, *(np.flatnonzero(apart) + 1).tolist(), len(rising)]
        reads = []
        for start, stop in pairwise(ends):
            span = slice(int(rising[start]), int(rising[stop - 1]) + 1)
            row_count = max(1, BLOCK_SIZE // (inner * (span.stop - span.start)))
            for rows in split_by_size(region[:axis], row_count):
                reads.append((slice(start, stop), (*rows, span, *region[axis + 1 :])))
        with prefetch(ScanItem("", [self._source], region=box) for _, box in reads):
            for group, box in reads:
                values = yield self._source, box
                place = out[relative_to(box[:axis], region[:axis])]
                picked = rising[group] - box[axis].start
                place[along(axis, order[group])] = values[along(axis, picked)]
        return out


def gather_source(source: Source, positions: Source, axis: int) -> Source:
    """A transpose is put off until afterwards, so that neighbours are those of its source."""
    if not isinstance(source, Selected) or None in source.axes:
        return Gathered(source, positions, axis)
    order = sorted(range(len(source.shape)), key=lambda i: source.axes[i] or 0)
    if order == sorted(order):
        return Gathered(source, positions, axis)
    taken = Gathered(apply_view(source, TRANSPOSE, order), positions, order.index(axis))
    return apply_view(taken, TRANSPOSE, [order.index(i) for i in range(len(order))])


def along(axis: int, positions: NDArray) -> Any:
    """The key that picks these positions along an axis."""
    return (*[slice(None)] * axis, positions)

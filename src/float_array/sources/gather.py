"""Lazy indexing by an array of positions along one axis, like `numpy.take`."""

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
from float_array.storage.remote.file import SMALL_GAP

# Reading past this many elements costs about as much as one more read.
_SMALL_GAP = 2048


class Gathered(Source):
    """A lazy `numpy.take(source, positions, axis)`. The positions must be 1-d and in range."""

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
            distinct, inverse = np.unique(wanted, return_inverse=True)
            if (rows := self._source.read_rows(distinct)) is not None:
                return rows[inverse]
        return (yield from self._read_groups(region, wanted))

    def _read_groups(self, region: Region, wanted: NDArray) -> ReadGenerator:
        """Read `region` of the result, which takes the input's indices `wanted` along one axis.

        The indices are sorted, and those that are close together are fetched in one read.
        """
        axis, out = self._axis, np.empty(region_shape(region), self.dtype)
        inner = prod(out.shape[axis + 1 :])
        order = np.argsort(wanted, kind="stable")
        ascending = wanted[order]
        blocks = ascending // max(1, BLOCK_SIZE // inner)
        gap = SMALL_GAP // out.itemsize if self._source.hints.is_remote else _SMALL_GAP
        starts_group = (np.diff(ascending) > 1 + gap // inner) | (np.diff(blocks) > 0)
        bounds = [0, *(np.flatnonzero(starts_group) + 1).tolist(), len(ascending)]
        reads = []
        for start, stop in pairwise(bounds):
            rows_range = slice(int(ascending[start]), int(ascending[stop - 1]) + 1)
            row_count = max(1, BLOCK_SIZE // (inner * (rows_range.stop - rows_range.start)))
            for rows in split_by_size(region[:axis], row_count):
                reads.append((slice(start, stop), (*rows, rows_range, *region[axis + 1 :])))
        remote_reads = reads if self._source.hints.is_remote else []
        with prefetch(ScanItem("", [self._source], region=block) for _, block in remote_reads):
            for group, block in reads:
                values = yield self._source, block
                target = out[relative_to(block[:axis], region[:axis])]
                offsets = ascending[group] - block[axis].start
                target[_index_along(axis, order[group])] = values[_index_along(axis, offsets)]
        return out


def gather_source(source: Source, positions: Source, axis: int) -> Source:
    """Return a lazy source for `numpy.take(source, positions, axis)`.

    If `source` is a transpose, the gather is done before the transpose, so that nearby positions
    are found in the order in which the values are stored.
    """
    if not isinstance(source, Selected) or None in source.axes:
        return Gathered(source, positions, axis)
    order = sorted(range(len(source.shape)), key=lambda i: source.axes[i] or 0)
    if order == sorted(order):
        return Gathered(source, positions, axis)
    gathered = Gathered(apply_view(source, TRANSPOSE, order), positions, order.index(axis))
    return apply_view(gathered, TRANSPOSE, [order.index(i) for i in range(len(order))])


def _index_along(axis: int, positions: NDArray) -> Any:
    """Return the index that selects `positions` along `axis`."""
    return (*[slice(None)] * axis, positions)

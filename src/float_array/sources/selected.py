"""Indexing and transposing, which merge into one selection."""

from collections.abc import Iterable, Iterator
from itertools import product
from math import isqrt, prod
from typing import TypeAlias

import numpy as np

from float_array.kernels.dtypes import NDArray, Shape
from float_array.kernels.regions import Region, extent, whole
from float_array.sources.source import (
    BLOCK,
    WIDE_BYTES,
    Reading,
    Source,
    box_of,
)
from float_array.sources.views import SMALL_SKIP, View
from float_array.storage.ahead import SMALL_GAP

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
        if source.tile is not None:
            self.tile = tuple(1 if axis is None else source.tile[axis] for axis in axes)
        elif long != sorted(long) and source.kept is None:
            # A run of a transpose touches every row of its source, and must be wide to be worth it.
            budget = WIDE_BYTES // self.dtype.itemsize
            self.piece = max(self.piece, budget)
            fastest_first = [axes.index(axis) for axis in sorted(long, reverse=True)]
            self.tile = _crosswise_tile(self.shape, fastest_first, budget)

    def of(self, values: NDArray) -> NDArray:
        key = [slice(p.start, p.stop if p.stop >= 0 else None, p.step) for p in self.picks]
        return box_of(values, tuple(key)).transpose(self._order).reshape(self.shape)

    def _picked(self, region: Region) -> list[range]:
        picks = list(self.picks)
        for part, axis in zip(region, self.axes, strict=True):
            if axis is not None:
                picks[axis] = picks[axis][part]
        return picks

    def needs(self, region: Region) -> Iterator[tuple[Source, Region]]:
        picks = self._picked(region)
        for box in self._dense_boxes(picks):
            yield self.source, _span([pick[part] for pick, part in zip(picks, box, strict=True)])

    def read(self, region: Region) -> Reading:
        picks = self._picked(region)
        counts = tuple(map(len, picks))
        if _skip_nothing(picks):
            values = yield from self._read_span(picks)
        else:
            values = np.empty(counts, self.dtype)
            for box in self._dense_boxes(picks):
                part_picks = [pick[part] for pick, part in zip(picks, box, strict=True)]
                values[box] = yield from self._read_span(part_picks)
        return values.transpose(self._order).reshape(extent(region))

    def _read_span(self, picks: list[range]) -> Reading:
        values = yield self.source, _span(picks)
        return box_of(values, tuple(slice(None, None, pick.step) for pick in picks))

    def _dense_boxes(self, picks: list[range]) -> Iterable[Region]:
        """Boxes of `picks` whose spans in the source are small, and skip little."""
        if _skip_nothing(picks):
            return [whole(tuple(map(len, picks)))]
        small = SMALL_GAP // self.dtype.itemsize if self.far else SMALL_SKIP
        tile, inner = [], 1
        for pick in reversed(picks):
            step = abs(pick.step)
            count = min(len(pick), max(1, BLOCK // (inner * step)))
            tile.append(1 if (step - 1) * inner >= small else count)
            inner *= (tile[-1] - 1) * step + 1
        parts = [
            [slice(i, min(i + size, len(pick))) for i in range(0, len(pick), size)]
            for pick, size in zip(picks, reversed(tile), strict=True)
        ]
        return product(*parts)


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

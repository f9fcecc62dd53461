"""An array that is put together from boxes, as the ranks of a training run hold it."""

import random
from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from float_array.kernels.copying import copy_into
from float_array.kernels.dtypes import DType, NDArray, Shape
from float_array.kernels.regions import Region, extent, whole, within
from float_array.sources.source import Reading, Source


def box_at(corner: Sequence[int], sizes: Sequence[int]) -> Region:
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

    return sum(map(volume, boxes)) == volume(whole(shape))


class Tiled(Source):
    """Stored parts, each with its box. The caller has seen that they cover the shape once."""

    stored = direct = True

    def __init__(
        self, shape: Shape, dtype: DType, boxes: Sequence[Region], parts: Sequence[Source]
    ) -> None:
        super().__init__(shape, dtype, parts)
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
            yield self._parts[i], within(shared, self._boxes[i])[:-1], shared

    def needs(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return ((part, box) for part, box, _ in self._touched(region))

    def read(self, region: Region) -> Reading:
        out = np.empty(extent(region), self.dtype)
        for part, box, shared in self._touched(region):
            values = yield part, box
            if shared == region:
                return values
            copy_into(out[within(shared, region)], values)
        return out

    def read_into(self, region: Region, out: NDArray) -> None:
        for part, box, shared in self._touched(region):
            part.read_into(box, out[within(shared, region)])

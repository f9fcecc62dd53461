"""The lazy parts of a quantized layer, each brought to the shape of its weight."""

import numpy as np

from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import Region, part_of
from float_array.errors import FormatError
from float_array.sources.base import ReadGenerator, Source


class Unpacked(Source):
    """Signed codes of 4 or 8 bits, from words of 32 in which they lie along `axis`.

    The first is in the lowest bits, and each is stored with half its range added.
    """

    def __init__(self, words: Source, bits: int, shape: Shape, axis: int) -> None:
        super().__init__(shape, np.dtype(np.int8), [words])
        self._words, self._bits, self._axis = words, bits, axis

    def read(self, region: Region) -> ReadGenerator:
        axis, count = self._axis, 32 // self._bits
        wanted, box = region[axis], list(region)
        box[axis] = slice(wanted.start // count, -(-wanted.stop // count))
        words = np.moveaxis((yield self._words, tuple(box)), axis, -1)
        codes = np.ascontiguousarray(words, "<i4").view(np.uint8)
        if self._bits == 4:  # each half of a byte moves to a byte of its own
            pairs = codes.astype("<u2")
            pairs |= pairs << 4
            pairs &= 0x0F0F
            codes = pairs.astype("<u2", copy=False).view(np.uint8)
        skip = wanted.start % count
        codes = codes[..., skip : skip + wanted.stop - wanted.start]
        signed: NDArray = (codes - np.uint8(1 << self._bits - 1)).view(np.int8)
        return np.moveaxis(signed, -1, axis)


class Spread(Source):
    """Each value of a grid, repeated over its block. The blocks at the far edges may be cut short.

    `groups`, if given, says which column of the grid each column takes; -1 is the usual one.
    """

    def __init__(self, grid: Source, block: Shape, shape: Shape, groups: Source | None) -> None:
        super().__init__(shape, grid.dtype, filter(None, [grid, groups]))
        self._grid, self._block, self._groups = grid, block, groups

    def read(self, region: Region) -> ReadGenerator:
        cells = [np.arange(r.start, r.stop) // n for r, n in zip(region, self._block, strict=True)]
        if self._groups is not None:
            groups = yield self._groups, part_of(region, self._groups.shape)
            cells[-1] = np.where(groups == -1, cells[-1], groups)
            if cells[-1].min() < 0 or cells[-1].max() >= self._grid.shape[-1]:
                raise FormatError("Its weight_g_idx names a group that has no scale.")
        box = tuple([slice(int(cell.min()), int(cell.max()) + 1) for cell in cells])
        values: NDArray = yield self._grid, box
        for axis in reversed(range(len(box))):  # so that the slow one has the least to do
            cell = cells[axis] - box[axis].start
            if self._groups is not None:
                values = values.take(cell, axis)
            elif self._block[axis] > 1:
                values = values.repeat(np.bincount(cell), axis)
        return values

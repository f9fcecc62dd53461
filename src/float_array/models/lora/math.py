"""The arithmetic of one LoRA layer, a block at a time."""

from functools import partial

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, NDArray
from float_array.base.regions import (
    Region,
    full_region,
    part_of,
    region_shape,
    relative_to,
    split_by_grid,
    split_by_size,
)
from float_array.kernels.casts import cast_block
from float_array.kernels.checked_cast import checked_cast, widen
from float_array.models.merge.average import summed
from float_array.sources.base import BLOCK_SIZE, ReadGenerator, Source
from float_array.sources.cached import cache_if_remote

# BLAS starts no threads of its own, beneath each of ours, for so few multiplications.
_SMALL_PRODUCT = 1 << 18
_CELL_ROWS, _CELL_COLUMNS = 16, 256

_STRIP = 4096  # columns whose factor is held at a time


class Update(Source):
    """`factor * (b @ a)`, or its transpose, for factors of a low rank.

    BLAS rounds by the shape of what it is given, so it is given the cells of one fixed grid, and
    a value is the same whichever box it is read in.
    """

    def __init__(self, a: Source, b: Source, factor: float, flipped: bool, dtype: DType) -> None:
        shape = (a.shape[1], b.shape[0]) if flipped else (b.shape[0], a.shape[1])
        self._a, self._b, self._factor, self._flipped = a, b, factor, flipped
        width = min(_CELL_COLUMNS, max(16, _SMALL_PRODUCT // (_CELL_ROWS * a.shape[0])), shape[1])
        self._cell = _CELL_ROWS, 1 << max(1, width).bit_length() - 1
        band = max(1, _CELL_ROWS * shape[1])
        size = min(band * max(2, BLOCK_SIZE // band), 4 * BLOCK_SIZE)
        super().__init__(shape, dtype, [a, b], preferred_size=size)

    def read(self, region: Region) -> ReadGenerator:
        around = tuple(
            slice(part.start - part.start % step, part.stop + -part.stop % step)
            for part, step in zip(region, self._cell, strict=True)
        )
        out = np.empty(region_shape(around), self.dtype)
        (height, width), rank = self._cell, self._a.shape[0]
        left = yield from self._side(0, around[0])
        with np.errstate(all="ignore"):
            left = (left * self._factor).reshape(-1, 1, height, rank)
        for strip in split_by_grid(around, (len(out), _STRIP)):
            right = (yield from self._side(1, strip[1])).reshape(rank, -1, width)
            cells = out[relative_to(strip, around)].reshape(
                len(left), height, -1, width, copy=False
            )
            with np.errstate(all="ignore"):
                np.matmul(left, right.swapaxes(0, 1), out=cells.swapaxes(1, 2))
        return np.asarray(out[relative_to(region, around)])

    def _side(self, axis: int, part: slice) -> ReadGenerator:
        """Rows of the left side or columns of the right, in C order, with zeros past the edge."""
        rank, inside = self._a.shape[0], slice(part.start, min(part.stop, self.shape[axis]))
        side = np.zeros((rank, part.stop - part.start), self.dtype, "C" if axis else "F")
        if axis == self._flipped:
            values = (yield self._b, (inside, slice(0, rank))).T
        else:
            values = yield self._a, (slice(0, rank), inside)
        side[:, : values.shape[1]] = cast_block(values, self.dtype)
        return side if axis else side.T


class Norms(Source):
    """Those of a matrix along an axis. The first read makes one pass, in a fixed order."""

    def __init__(self, matrix: Source, axis: int) -> None:
        shape = (1, matrix.shape[1]) if axis == 0 else (matrix.shape[0], 1)
        super().__init__(shape, matrix.dtype, [matrix], cost=0)  # the matrix is read only once
        self._matrix, self._axis = matrix, axis
        self._found: NDArray | None = None

    def read(self, region: Region) -> ReadGenerator:
        # With no lock: a thread that makes the same pass ends when one that waited would.
        squares = np.zeros(self.shape) if self._found is None else np.zeros(0)
        boxes = split_by_size(full_region(self._matrix.shape), self._matrix.hints.block_size)
        while self._found is None:
            check_cancelled()
            if (box := next(boxes, None)) is None:
                self._found = np.sqrt(squares).astype(self.dtype)
            else:
                values = np.square((yield self._matrix, box), order="C")
                squares[part_of(box, self.shape)] += values.sum(self._axis, keepdims=True)
        return self._found[region]


def folded(
    name: str,
    weight: BaseFloatArray,
    a: BaseFloatArray,
    b: BaseFloatArray,
    factor: float,
    flipped: bool,
    magnitude: BaseFloatArray | None,
) -> BaseFloatArray:
    """`weight + factor * (b @ a)`, rounded once. With a magnitude, each output has that norm.

    All are frozen. In a `flipped` weight, an output is a column.
    """
    wide = np.dtype(np.float64 if weight.dtype.itemsize > 4 else np.float32)
    sides = (cache_if_remote(x.reshape(x.shape[0], -1)._fa_source) for x in (a, b))
    update = wrap(Update(next(sides), next(sides), factor, flipped, wide))
    plain = weight.reshape(update.shape)
    if magnitude is None:
        return summed(name, [plain, update], (1.0, 1.0), weight.dtype).reshape(weight.shape)
    total = summed(name, [plain, update], (1.0, 1.0), wide)
    norms = wrap(Norms(total._fa_source, 0 if flipped else 1))
    total = blockwise(_rescaled, total, magnitude.reshape(norms.shape), norms, dtype=wide)
    result = blockwise(
        partial(checked_cast, dtype=weight.dtype, name=name), total, dtype=weight.dtype
    )
    return result.reshape(weight.shape)


def _rescaled(values: NDArray, magnitude: NDArray, norms: NDArray) -> NDArray:
    # An output that is all zeros has no direction, and stays as it is.
    with np.errstate(all="ignore"):
        scaled: NDArray = values * np.where(norms == 0, 1, widen(magnitude) / norms)
    return scaled

"""The arithmetic that merges one LoRA or DoRA layer into a weight, block by block."""

from functools import partial
from typing import Any

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled
from float_array.arrays.base import BaseFloatArray, wrap
from float_array.arrays.creation import blockwise
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import (
    Region,
    full_region,
    input_region,
    region_shape,
    relative_to,
    split_by_grid,
    split_by_size,
)
from float_array.kernels.casts import cast_block, checked_cast, widen
from float_array.models.merge.average import lazy_sum
from float_array.sources.base import BLOCK_SIZE, InMemory, ReadGenerator, Source
from float_array.sources.cached import cache_if_remote
from float_array.sources.view_ops import INDEX
from float_array.sources.views import apply_view

# Below this many multiplications BLAS uses one thread, so it does not compete with our threads.
_SMALL_PRODUCT = 1 << 18
_CELL_ROWS, _CELL_COLUMNS = 16, 256

_STRIP = 4096  # the number of columns of the right matrix that are in memory at once

_GROUP_BYTES = 3 << 20  # the size of the B matrices of the experts that are read together
_CACHED_GROUPS = 6  # enough for two parameters whose experts are read in alphabetical order


class LowRankUpdate(Source):
    """A lazy source for a LoRA layer's update: `scaling * (b @ a)`, or its transpose.

    The rounding errors of BLAS depend on the shapes of its operands. The product is therefore
    always computed in the cells of one fixed grid, so that a value is the same in every region that
    contains it.
    """

    def __init__(
        self, a: Source, b: Source, scaling: float, transposed: bool, dtype: DType
    ) -> None:
        shape = (a.shape[1], b.shape[0]) if transposed else (b.shape[0], a.shape[1])
        self._a, self._b, self._scaling, self._transposed = a, b, scaling, transposed
        width = min(_CELL_COLUMNS, max(16, _SMALL_PRODUCT // (_CELL_ROWS * a.shape[0])), shape[1])
        self._cell = _CELL_ROWS, 1 << max(1, width).bit_length() - 1
        super().__init__(shape, dtype, [a, b], preferred_size=_read_size(shape[1]))

    def read(self, region: Region) -> ReadGenerator:
        aligned = tuple(
            slice(part.start - part.start % step, part.stop + -part.stop % step)
            for part, step in zip(region, self._cell, strict=True)
        )
        out = np.empty(region_shape(aligned), self.dtype)
        (height, width), rank = self._cell, self._a.shape[0]
        left = yield from self._read_operand(0, aligned[0])
        with np.errstate(all="ignore"):
            left = (left * self._scaling).reshape(-1, 1, height, rank)
        for strip in split_by_grid(aligned, (len(out), _STRIP)):
            right = (yield from self._read_operand(1, strip[1])).reshape(rank, -1, width)
            target = out[relative_to(strip, aligned)]
            cells = target.reshape(len(left), height, -1, width, copy=False)
            with np.errstate(all="ignore"):
                np.matmul(left, right.swapaxes(0, 1), out=cells.swapaxes(1, 2))
        return np.asarray(out[relative_to(region, aligned)])

    def _read_operand(self, axis: int, part: slice) -> ReadGenerator:
        """Read the part of a LoRA matrix that is needed for some rows or columns of the update.

        For `axis` 0 that is rows `part` of the product's left matrix, and for `axis` 1 columns
        `part` of its right matrix. The result is C-contiguous, and padded with zeros past the
        matrix's end.
        """
        rank, inside = self._a.shape[0], slice(part.start, min(part.stop, self.shape[axis]))
        operand = np.zeros((rank, part.stop - part.start), self.dtype, "C" if axis else "F")
        if axis == self._transposed:
            values = (yield self._b, (inside, slice(0, rank))).T
        else:
            values = yield self._a, (slice(0, rank), inside)
        operand[:, : values.shape[1]] = cast_block(values, self.dtype)
        return operand if axis else operand.T


class GroupCache(dict[tuple[Source, int], NDArray]):
    """The most recently used groups of experts' B matrices, shared by all layers of an adapter."""

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupCache, ()


class ExpertUpdates(Source):
    """A lazy source for the LoRA updates of fused experts, with one matrix for each expert.

    PEFT stacks the experts along the rank. Expert `e` of `n` has the `e`th band of rows of A, but
    every `n`th column of B. Reading one expert's columns costs as much as reading all of B, so the
    columns of several experts are read together and cached.
    """

    def __init__(
        self,
        a: Source,
        b: Source,
        scaling: float,
        transposed: bool,
        shape: Shape,
        dtype: DType,
        cache: GroupCache,
    ) -> None:
        self._a, self._b, self._scaling, self._transposed = a, b, scaling, transposed
        self._rank, self._cache = a.shape[0] // shape[0], cache
        self._group_size = max(1, _GROUP_BYTES * shape[0] // max(1, b.nbytes))
        super().__init__(shape, dtype, [a, b], preferred_size=_read_size(shape[2]))

    def read(self, region: Region) -> ReadGenerator:
        updates = []
        for expert in range(region[0].start, region[0].stop):
            group, index = divmod(expert, self._group_size)
            a = apply_view(self._a, INDEX, slice(expert * self._rank, (expert + 1) * self._rank))
            b = InMemory((yield from self._read_group(group))[index])
            update = LowRankUpdate(a, b, self._scaling, self._transposed, self.dtype)
            updates.append((yield update, region[1:]))
        return updates[0][None] if len(updates) == 1 else np.stack(updates)

    def _read_group(self, group: int) -> ReadGenerator:
        """Read the B matrices of one group of experts, in the shape (experts, out, rank)."""
        # No lock is needed: at worst, two threads read the same group.
        cache, key, (rows, columns) = self._cache, (self._b, group), self._b.shape
        if (values := cache.get(key)) is None:
            count, first = self.shape[0], group * self._group_size
            experts = slice(first, min(count, first + self._group_size))
            values = np.empty((experts.stop - first, rows, self._rank), self._b.dtype)
            for band, _ in split_by_size(full_region(self._b.shape), max(columns, BLOCK_SIZE)):
                block = (yield self._b, (band, slice(0, columns))).reshape(-1, self._rank, count)
                values[:, band] = block[..., experts].transpose(2, 0, 1)
        cache.pop(key, None)
        cache[key] = values
        for old in list(cache)[:-_CACHED_GROUPS]:
            cache.pop(old, None)
        return values


def _read_size(columns: int) -> int:
    """Return how many values of an update to read at once, so that few cells are computed twice."""
    band = max(1, _CELL_ROWS * columns)
    return min(band * max(2, BLOCK_SIZE // band), 4 * BLOCK_SIZE)


class Norms(Source):
    """A lazy source for the Euclidean norms of a matrix along one axis.

    The first read computes and caches all the norms. It sums in a fixed order, so that the result
    is reproducible.
    """

    def __init__(self, matrix: Source, axis: int) -> None:
        shape = (1, matrix.shape[1]) if axis == 0 else (matrix.shape[0], 1)
        super().__init__(shape, matrix.dtype, [matrix], cost=0)  # the matrix is read only once
        self._matrix, self._axis = matrix, axis
        self._norms: NDArray | None = None

    def read(self, region: Region) -> ReadGenerator:
        # No lock is needed: a thread that repeats the pass finishes as soon as a waiting one would.
        squares = np.zeros(self.shape) if self._norms is None else np.zeros(0)
        blocks = split_by_size(full_region(self._matrix.shape), self._matrix.hints.block_size)
        while self._norms is None:
            check_cancelled()
            if (block := next(blocks, None)) is None:
                self._norms = np.sqrt(squares).astype(self.dtype)
            else:
                values = np.square((yield self._matrix, block), order="C")
                squares[input_region(block, self.shape)] += values.sum(self._axis, keepdims=True)
        return self._norms[region]


def merged_weight(
    name: str,
    weight: BaseFloatArray,
    a: BaseFloatArray,
    b: BaseFloatArray,
    scaling: float,
    transposed: bool,
    magnitude: BaseFloatArray | None,
) -> BaseFloatArray:
    """Return the lazy array `weight + scaling * (b @ a)`, rounded once to the weight's dtype.

    For DoRA, each output channel is then rescaled to the norm that `magnitude` gives. An output
    channel is a row of the weight, or a column if `transposed`. All inputs must be frozen.
    """
    wide = _wide_dtype(weight)
    source_a, source_b = (cache_if_remote(x.reshape(x.shape[0], -1)._fa_source) for x in (a, b))
    update = wrap(LowRankUpdate(source_a, source_b, scaling, transposed, wide))
    matrix = weight.reshape(update.shape)
    if magnitude is None:
        return lazy_sum(name, [matrix, update], (1.0, 1.0), weight.dtype).reshape(weight.shape)
    total = lazy_sum(name, [matrix, update], (1.0, 1.0), wide)
    norms = wrap(Norms(total._fa_source, 0 if transposed else 1))
    total = blockwise(_rescaled, total, magnitude.reshape(norms.shape), norms, dtype=wide)
    rounding = partial(checked_cast, dtype=weight.dtype, name=name)
    return blockwise(rounding, total, dtype=weight.dtype).reshape(weight.shape)


def merged_experts(
    name: str,
    weight: BaseFloatArray,
    a: BaseFloatArray,
    b: BaseFloatArray,
    scaling: float,
    transposed: bool,
    cache: GroupCache,
) -> BaseFloatArray:
    """Return the lazy sum of fused experts and their LoRA updates, rounded once to their dtype."""
    source_a, source_b = (cache_if_remote(x._fa_source) for x in (a, b))
    wide = _wide_dtype(weight)
    updates = ExpertUpdates(source_a, source_b, scaling, transposed, weight.shape, wide, cache)
    return lazy_sum(name, [weight, wrap(updates)], (1.0, 1.0), weight.dtype)


def _wide_dtype(weight: BaseFloatArray) -> DType:
    return np.dtype(np.float64 if weight.dtype.itemsize > 4 else np.float32)


def _rescaled(values: NDArray, magnitude: NDArray, norms: NDArray) -> NDArray:
    # An output channel that is all zeros has no direction, so it is not rescaled.
    with np.errstate(all="ignore"):
        scaled: NDArray = values * np.where(norms == 0, 1, widen(magnitude) / norms)
    return scaled

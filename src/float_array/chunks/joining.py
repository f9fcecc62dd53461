"""Arrays joined end to end, lazily."""

import operator
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from float_array.arrays.convert import asarray
from float_array.chunks.array import ChunkedFloatArray, source_of
from float_array.chunks.layout import Region, extent
from float_array.chunks.source import Reading, Source, copy_into
from float_array.errors import DTypeError, ShapeError


class _Concatenated(Source):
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


def _axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise ShapeError(f"Axis {axis} is out of range for {rank} dimensions.")
    return operator.index(axis) % rank


def concatenate(arrays: Iterable[Any], axis: int = 0) -> ChunkedFloatArray:
    """Arrays of one dtype, joined along an axis that they have.

    Lazy: it snapshots what is not frozen, and never waits. Raises ShapeError or DTypeError.
    """
    parts = [asarray(array) for array in arrays]
    if not parts:
        raise ShapeError("There are no arrays to join.")
    first = parts[0]
    axis = _axis(axis, first.ndim)
    for i, part in enumerate(parts):
        sizes = zip(part.shape, first.shape, strict=False)
        if part.ndim != first.ndim or any(a != b for k, (a, b) in enumerate(sizes) if k != axis):
            raise ShapeError(
                f"Array {i} has shape {part.shape} and array 0 has {first.shape}. "
                f"They may differ only along axis {axis}."
            )
        if part.dtype != first.dtype:
            raise DTypeError(
                f"Array {i} has dtype {part.dtype} and array 0 has {first.dtype}. "
                "Nothing is converted: use astype() first."
            )
    return ChunkedFloatArray(_Concatenated([source_of(part.snapshot()) for part in parts], axis))


def stack(arrays: Iterable[Any], axis: int = 0) -> ChunkedFloatArray:
    """Arrays of one shape and dtype, joined along a new axis. Lazy, as `concatenate` is."""
    parts = [asarray(array) for array in arrays]
    for i, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ShapeError(f"Array {i} has shape {part.shape}, but array 0 has {parts[0].shape}.")
    axis = _axis(axis, parts[0].ndim + 1) if parts else 0
    return concatenate((part[(*[slice(None)] * axis, None)] for part in parts), axis)

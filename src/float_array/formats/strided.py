"""Tensors whose layout in a file is not plain C order: strided, byte-swapped or negated."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TypeAlias

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.chunked import ChunkedFloatArray
from float_array.base.dtypes import DType, NDArray, Shape, is_extended
from float_array.base.regions import Region, region_shape, relative_to
from float_array.kernels.memory import as_readonly, bytes_of
from float_array.sources.base import BLOCK_SIZE, InMemory, ReadGenerator, Source
from float_array.sources.file import FileTensor
from float_array.sources.views import View
from float_array.storage.file import MemoryFile, RandomAccessFile

# Converts stored values to the real values. It must be a module-level function, to be picklable.
Decoder: TypeAlias = Callable[[NDArray], NDArray]

# Reading this many elements, only to drop them, costs about as much as one more read.
_SMALL_GAP = 1024


def byte_swapped(values: NDArray) -> NDArray:
    """Return a copy of `values` with the byte order of each value reversed."""
    if is_extended(values.dtype):  # each component of such a value has at most two bytes
        pairs = bytes_of(values).view(f"u{min(2, values.itemsize)}")
        return pairs.byteswap().view(values.dtype).reshape(values.shape)
    return values.byteswap()


def dense_strides(shape: Shape) -> Shape:
    """Return the strides of a C-contiguous array of `shape`, in elements."""
    return tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])


def storage_extent(shape: Shape, strides: Shape) -> int:
    """Return how many elements of storage a strided tensor covers, from its first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])


def strided_array(
    file: RandomAccessFile,
    offset: int,
    shape: Shape,
    strides: Shape,
    dtype: DType,
    name: str,
    decoders: Sequence[Decoder] = (),
) -> BaseFloatArray:
    """Return a lazy array for the strided tensor that starts at byte `offset` of `file`.

    The caller must have checked that the tensor fits in the file. `strides` are in elements, and
    none is negative. `decoders` are applied in order to the values that are read.
    """
    if 0 in shape:
        return ChunkedFloatArray(_dense_source(MemoryFile(b""), 0, shape, dtype, name))
    # Nearly every tensor is contiguous once its axes are sorted by stride.
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    order = sorted(axes, key=lambda axis: -strides[axis])
    sizes, steps = tuple([shape[i] for i in order]), tuple([strides[i] for i in order])
    if steps == dense_strides(sizes):
        source = _dense_source(file, offset, shape if order == axes else sizes, dtype, name)
    else:
        flat = _dense_source(file, offset, (storage_extent(sizes, steps),), dtype, name)
        source = _Strided(flat, sizes, steps)
    for decoder in decoders:
        source = _Decoded(source, decoder)
    array = ChunkedFloatArray(source)
    view = array if order == axes else array.transpose([order.index(axis) for axis in axes])
    return view if view.shape == shape else view.reshape(shape)


def _dense_source(
    file: RandomAccessFile, offset: int, shape: Shape, dtype: DType, name: str
) -> Source:
    if isinstance(file, MemoryFile):
        return InMemory(as_readonly(np.ndarray(shape, dtype, file.content, offset), True))
    return FileTensor(file, offset, shape, dtype, name)


class _Decoded(Source):
    """A source that converts stored values as they are read, for example by swapping bytes."""

    def __init__(self, source: Source, decoder: Decoder) -> None:
        super().__init__(source.shape, source.dtype, [source], is_stored=True)
        self.source, self._decoder = source, decoder

    def read(self, region: Region) -> ReadGenerator:
        return np.asarray(self._decoder((yield self.source, region)))


class _Strided(View):
    """A view of a flat source with arbitrary strides, which may skip or repeat elements."""

    def __init__(self, source: Source, shape: Shape, strides: Shape) -> None:
        super().__init__(source, shape)
        self._strides = strides

    def of(self, values: NDArray) -> NDArray:
        return self._strided_view(values, self.shape)

    def read(self, region: Region) -> ReadGenerator:
        out, parts = np.empty(region_shape(region), self.dtype), [region]
        while parts:
            part = parts.pop()
            sizes = region_shape(part)
            count, length = prod(sizes), storage_extent(sizes, self._strides)
            if length <= max(count, min(BLOCK_SIZE, _SMALL_GAP * count)):
                start = sum(p.start * step for p, step in zip(part, self._strides, strict=True))
                values = yield self.source, (slice(start, start + length),)
                out[relative_to(part, region)] = self._strided_view(values, sizes)
                continue
            # The gaps are too large to read through, so halve the axis that extends furthest.
            axis = max(range(len(part)), key=lambda i: (sizes[i] - 1) * self._strides[i])
            start, stop = part[axis].start, part[axis].stop
            for half in slice((start + stop) // 2, stop), slice(start, (start + stop) // 2):
                parts.append((*part[:axis], half, *part[axis + 1 :]))
        return out

    def _strided_view(self, flat: NDArray, shape: Shape) -> NDArray:
        strides = [stride * flat.itemsize for stride in self._strides]
        return np.ndarray(shape, self.dtype, bytes_of(flat), 0, strides)

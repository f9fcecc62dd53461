"""Tensors that do not lie in a file as they would in memory: strided, byte-swapped or negated."""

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

# Turns stored values into true ones. It has a name in its module, so that a recipe pickles.
Decoder: TypeAlias = Callable[[NDArray], NDArray]

# Reading this many elements, only to drop them, costs about as much as one more read.
_SMALL_GAP = 1024


def swapped(values: NDArray) -> NDArray:
    """The values whose bytes are these in the other order."""
    if is_extended(values.dtype):  # each is made of parts of at most two bytes
        pairs = bytes_of(values).view(f"u{min(2, values.itemsize)}")
        return pairs.byteswap().view(values.dtype).reshape(values.shape)
    return values.byteswap()


def dense_strides(shape: Shape) -> Shape:
    """The strides of C order, in elements."""
    return tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])


def reach(shape: Shape, strides: Shape) -> int:
    """The number of elements from a tensor's first to its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])


def laid_out(
    span: RandomAccessFile,
    skip: int,
    shape: Shape,
    strides: Shape,
    dtype: DType,
    name: str,
    decoders: Sequence[Decoder] = (),
) -> BaseFloatArray:
    """The tensor that starts `skip` bytes into `span`, where the caller has seen that it fits.

    `strides` count elements, and none is negative.
    """
    if 0 in shape:
        return ChunkedFloatArray(_values(MemoryFile(b""), 0, shape, dtype, name))
    # With its axes in the order of their strides, nearly every tensor is dense.
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    order = sorted(axes, key=lambda axis: -strides[axis])
    sizes, steps = tuple([shape[i] for i in order]), tuple([strides[i] for i in order])
    if steps == dense_strides(sizes):
        source = _values(span, skip, shape if order == axes else sizes, dtype, name)
    else:
        source = _Strided(_values(span, skip, (reach(sizes, steps),), dtype, name), sizes, steps)
    for decoder in decoders:
        source = _Decoded(source, decoder)
    array = ChunkedFloatArray(source)
    view = array if order == axes else array.transpose([order.index(axis) for axis in axes])
    return view if view.shape == shape else view.reshape(shape)


def _values(span: RandomAccessFile, skip: int, shape: Shape, dtype: DType, name: str) -> Source:
    if isinstance(span, MemoryFile):
        return InMemory(as_readonly(np.ndarray(shape, dtype, span.content, skip), True))
    return FileTensor(span, skip, shape, dtype, name)


class _Decoded(Source):
    def __init__(self, source: Source, decoder: Decoder) -> None:
        super().__init__(source.shape, source.dtype, [source], is_stored=True)
        self.source, self._decoder = source, decoder

    def read(self, region: Region) -> ReadGenerator:
        return np.asarray(self._decoder((yield self.source, region)))


class _Strided(View):
    """Any strides over a flat source: with gaps, with repeats, or both."""

    def __init__(self, source: Source, shape: Shape, strides: Shape) -> None:
        super().__init__(source, shape)
        self._strides = strides

    def of(self, values: NDArray) -> NDArray:
        return self._over(values, self.shape)

    def read(self, region: Region) -> ReadGenerator:
        out, boxes = np.empty(region_shape(region), self.dtype), [region]
        while boxes:
            box = boxes.pop()
            sizes = region_shape(box)
            count, length = prod(sizes), reach(sizes, self._strides)
            if length <= max(count, min(BLOCK_SIZE, _SMALL_GAP * count)):
                start = sum(p.start * step for p, step in zip(box, self._strides, strict=True))
                values = yield self.source, (slice(start, start + length),)
                out[relative_to(box, region)] = self._over(values, sizes)
                continue
            axis = max(range(len(box)), key=lambda i: (sizes[i] - 1) * self._strides[i])
            start, stop = box[axis].start, box[axis].stop
            for half in slice((start + stop) // 2, stop), slice(start, (start + stop) // 2):
                boxes.append((*box[:axis], half, *box[axis + 1 :]))
        return out

    def _over(self, flat: NDArray, shape: Shape) -> NDArray:
        strides = [stride * flat.itemsize for stride in self._strides]
        return np.ndarray(shape, self.dtype, bytes_of(flat), 0, strides)

"""Chunked arrays from a function, or from anything that can be sliced."""

from collections.abc import Callable
from itertools import product
from math import prod
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.convert import asarray
from float_array.arrays.protocol import is_float_array
from float_array.arrays.spec import Spec, as_spec
from float_array.chunks.array import DEFAULT_CHUNK_BYTES, ChunkedFloatArray, source_of
from float_array.chunks.layout import ChunkLayout, Region, chunk_shape_of, extent, grid_of, within
from float_array.chunks.memmaps import Memmapped, shared_map_of
from float_array.chunks.source import WIDE_BYTES, InMemory, Source
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.dtypes import NDArray, Shape
from float_array.kernels.memory import copy_of, is_usable, seal


class _Produced(Source):
    """The values that `fn(region)` gives. No region crosses the edge of a chunk."""

    def __init__(self, fn: Callable[[Region], Any], spec: Spec, chunk: Shape, name: str) -> None:
        super().__init__(spec.shape, spec.dtype)
        self._fn, self._chunk, self._name = fn, chunk, name
        size, widest = max(1, prod(chunk)), WIDE_BYTES // spec.dtype.itemsize
        self.piece = min(size, widest)
        if chunk != chunk_shape_of(spec.shape, size):
            self.tile, self.piece = chunk, widest

    def read(self, region: Region) -> NDArray:
        cuts = [
            [
                slice(max(start, part.start), min(start + size, part.stop))
                for start in range(part.start - part.start % size, part.stop, size)
            ]
            for part, size in zip(region, self._chunk, strict=True)
        ]
        if all(len(parts) == 1 for parts in cuts):
            return self._produce(region)
        out = np.empty(extent(region), self.dtype)
        for box in product(*cuts):
            out[within(box, region)] = self._produce(box)
        return out

    def _produce(self, region: Region) -> NDArray:
        values: NDArray = self._fn(region)
        _refuse_mask(values)
        # By way of our own arrays, since NumPy cannot take a tensor of bfloat16.
        foreign = hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray)
        values = asarray(values).data() if foreign else np.asarray(values)
        if not is_usable(values):
            values = copy_of(values)
        if values.shape != extent(region):
            raise ShapeError(
                f"{self._name} gave shape {values.shape} for {region}, not {extent(region)}."
            )
        if values.dtype != self.dtype:
            raise DTypeError(
                f"{self._name} gave dtype {values.dtype}, but the array's is {self.dtype}. "
                "Nothing is converted: change the one or the other."
            )
        return values


def _refuse_mask(values: object) -> None:
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):
        raise DTypeError("A masked array has no faithful form here. Pass x.filled(value).")


class _Sliced:
    """Slicing as a function that can be pickled."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def __call__(self, region: Region) -> Any:
        return self._source[region]


def from_chunks(
    fn: Callable[[Region], Any],
    shape: Any,
    dtype: Any = "float32",
    max_chunk_size: int | None = None,
) -> ChunkedFloatArray:
    """The lazy array whose values in a region are `fn(tuple of slices)`.

    `fn` is called from several threads, with a chunk or any box inside one. It must be pure: an
    element's value depends on its position alone.
    """
    spec = Spec(shape, dtype)
    if max_chunk_size is None:
        max_chunk_size = DEFAULT_CHUNK_BYTES // spec.dtype.itemsize
    name = f"{getattr(fn, '__name__', 'The function')}()"
    chunk = ChunkLayout(spec.shape, max_chunk_size).chunk_shape
    return ChunkedFloatArray(_Produced(fn, spec, chunk, name), max_chunk_size)


def chunked(
    source: Any, max_chunk_size: int | None = None, *, frozen: bool = True
) -> ChunkedFloatArray:
    """Anything with a shape, a dtype and slicing, read only where and when it is asked for.

    `frozen` promises that the source will not change. Without the promise, whatever would read it
    later copies it first. One of our own arrays knows whether it is frozen, and is held to that.
    """
    if isinstance(source, BaseFloatArray) or is_float_array(source) or not hasattr(source, "shape"):
        array = asarray(source)
        return ChunkedFloatArray(source_of(array.snapshot() if frozen else array), max_chunk_size)
    spec = as_spec(source)
    _refuse_mask(source)
    if isinstance(source, np.ndarray) and is_usable(source):
        if (shared := shared_map_of(source)) is not None:
            return ChunkedFloatArray(Memmapped(source, shared, frozen), max_chunk_size)
        return ChunkedFloatArray(InMemory(seal(source, frozen), frozen), max_chunk_size)
    if max_chunk_size is None:
        chunk = _natural_chunk(source, spec)
        max_chunk_size = max(1, prod(chunk))
    else:
        chunk = ChunkLayout(spec.shape, max_chunk_size).chunk_shape
    sliced = _Produced(_Sliced(source), spec, chunk, f"The {type(source).__name__}")
    sliced.frozen = frozen
    return ChunkedFloatArray(sliced, max_chunk_size)


def _natural_chunk(source: Any, spec: Spec) -> Shape:
    """A box of a few MiB, made of the source's own chunks, so that none is unpacked twice."""
    own: Any = getattr(source, "chunksize", None) or getattr(source, "chunks", None)
    ranked = isinstance(own, tuple) and len(own) == len(spec.shape)
    if not ranked or not all(isinstance(size, int) and size > 0 for size in own):
        own = (1,) * len(spec.shape)
    count = max(1, DEFAULT_CHUNK_BYTES // spec.dtype.itemsize // prod(own))
    counts = chunk_shape_of(grid_of(spec.shape, own), count)
    return tuple(min(n * size, most) for n, size, most in zip(counts, own, spec.shape, strict=True))

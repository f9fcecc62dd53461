"""Chunked arrays from a function, or from anything that can be sliced."""

from collections.abc import Callable
from itertools import product
from math import prod
from typing import Any

import numpy as np

from float_array.arrays.base import BaseFloatArray
from float_array.arrays.convert import asarray
from float_array.arrays.dtypes import NDArray, Shape
from float_array.arrays.memory import copy_of, is_usable, seal
from float_array.arrays.protocol import is_float_array
from float_array.arrays.spec import Spec, as_spec
from float_array.chunks.array import DEFAULT_CHUNK_BYTES, ChunkedFloatArray, source_of
from float_array.chunks.layout import ChunkLayout, Region, extent, within
from float_array.chunks.source import InMemory, Source
from float_array.errors import DTypeError, ShapeError

_MOST_PIECE_BYTES = 32 << 20


class _Produced(Source):
    """The values that `fn(region)` gives. No region crosses the edge of a chunk."""

    def __init__(self, fn: Callable[[Region], Any], spec: Spec, budget: int, name: str) -> None:
        super().__init__(spec.shape, spec.dtype)
        self._fn, self._name = fn, name
        self._chunk: Shape = ChunkLayout(spec.shape, budget).chunk_shape
        self.piece = min(budget, _MOST_PIECE_BYTES // spec.dtype.itemsize)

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
        values = np.asarray(self._fn(region))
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
    return ChunkedFloatArray(_Produced(fn, spec, max_chunk_size, name), max_chunk_size)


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
    if hasattr(source, "mask") and isinstance(source, np.ndarray):
        raise DTypeError("A masked array has no faithful form here. Pass x.filled(value).")
    if isinstance(source, np.ndarray) and is_usable(source):
        return ChunkedFloatArray(InMemory(seal(source, frozen), frozen), max_chunk_size)
    if max_chunk_size is None:
        max_chunk_size = _natural_size(source, spec)
    sliced = _Produced(_Sliced(source), spec, max_chunk_size, f"The {type(source).__name__}")
    sliced.frozen = frozen
    return ChunkedFloatArray(sliced, max_chunk_size)


def _natural_size(source: Any, spec: Spec) -> int:
    """A few MiB, in whole rows of the source's own chunks, so that none is unpacked twice."""
    budget = DEFAULT_CHUNK_BYTES // spec.dtype.itemsize
    own = getattr(source, "chunksize", None) or getattr(source, "chunks", None)
    if not own or not isinstance(own[0], int):
        return budget
    band = max(1, own[0] * prod(spec.shape[1:]))
    return min(max(1, budget // band) * band, _MOST_PIECE_BYTES // spec.dtype.itemsize)

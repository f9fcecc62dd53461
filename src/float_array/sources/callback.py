"""Sources whose values come from a user's function, or from slicing an HDF5 or Zarr array."""

import os
from collections.abc import Callable
from functools import partial
from itertools import product
from math import prod
from operator import mul
from typing import Any

import numpy as np

from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import (
    DEFAULT_CHUNK_BYTES,
    Region,
    chunk_shape_of,
    grid_of,
    region_shape,
    relative_to,
)
from float_array.base.spec import Spec, as_spec
from float_array.errors import DTypeError, ShapeError
from float_array.kernels.memory import as_readonly, copy_of, is_aligned_native
from float_array.sources.base import MAX_BLOCK_BYTES, InMemory, ReadHints, Source
from float_array.sources.file import Memmapped, read_only_file_of, shared_map_of
from float_array.sources.foreign.buffers import check_not_masked
from float_array.sources.foreign.from_tensor import from_tensor, is_from
from float_array.sources.foreign.reachability import is_immutable
from float_array.sources.materialize import values_of
from float_array.sources.pending import as_chunked
from float_array.storage.local_file import LocalFile


class CallbackSource(Source):
    """A source whose values come from calling `fn(region)`, such as a user's function.

    The array is divided into chunks of the shape `chunk`, and `fn` is never asked for a region that
    crosses a chunk boundary.
    """

    def __init__(self, fn: Callable[[Region], Any], spec: Spec, chunk: Shape, name: str) -> None:
        super().__init__(spec.shape, spec.dtype)
        self._fn, self._chunk, self._name = fn, chunk, name
        size, max_size = max(1, prod(chunk)), MAX_BLOCK_BYTES // spec.dtype.itemsize
        self.hints = ReadHints(min(size, max_size))
        if chunk != chunk_shape_of(spec.shape, size):
            self.hints = ReadHints(max_size, preferred_chunks=chunk)

    def read(self, region: Region) -> NDArray:
        ranges = [
            [
                slice(max(start, part.start), min(start + size, part.stop))
                for start in range(part.start - part.start % size, part.stop, size)
            ]
            for part, size in zip(region, self._chunk, strict=True)
        ]
        if all(len(parts) == 1 for parts in ranges):
            return self._produce(region)
        out = np.empty(region_shape(region), self.dtype)
        for part in product(*ranges):
            out[relative_to(part, region)] = self._produce(part)
        return out

    def _produce(self, region: Region) -> NDArray:
        values: NDArray = self._fn(region)
        check_not_masked(values)
        # Tensors do not go through np.asarray, which cannot convert bfloat16 ones.
        is_foreign = hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray)
        values = values_of(from_tensor(values)) if is_foreign else np.asarray(values)
        if not is_aligned_native(values):
            values = copy_of(values)
        if values.shape != region_shape(region):
            raise ShapeError(
                f"{self._name} gave shape {values.shape} for {region}, not {region_shape(region)}."
            )
        if values.dtype != self.dtype:
            raise DTypeError(
                f"{self._name} gave dtype {values.dtype}, but the array's is {self.dtype}. "
                "Values are not cast automatically, so make the two dtypes match."
            )
        return values


def _read_slice(array: Any, file: LocalFile | None, region: Region) -> Any:
    values = array[region]
    if file is not None:
        file.check_unchanged()
    return values


def _default_chunk_shape(source: Any, spec: Spec) -> Shape:
    """Return a chunk shape of a few MiB that is a multiple of the array's own chunk shape.

    With that shape, no stored chunk has to be decompressed twice.
    """
    stored_chunk: Any = getattr(source, "chunksize", None) or getattr(source, "chunks", None)
    has_same_ndim = isinstance(stored_chunk, tuple) and len(stored_chunk) == len(spec.shape)
    if not has_same_ndim or not all(isinstance(size, int) and size > 0 for size in stored_chunk):
        stored_chunk = (1,) * len(spec.shape)
    count = max(1, DEFAULT_CHUNK_BYTES // spec.dtype.itemsize // prod(stored_chunk))
    counts = chunk_shape_of(grid_of(spec.shape, stored_chunk), count)
    return tuple(map(min, map(mul, counts, stored_chunk), spec.shape))


def from_sliceable(source: Any, max_chunk_size: int | None, frozen: bool | None) -> Source:
    """Wrap an object that has a shape, a dtype and slicing as a chunked source, read on demand.

    If `frozen` is None, the source is frozen only if the object is known to be read-only.
    """
    spec = as_spec(source)
    check_not_masked(source)
    file = None
    if frozen is None:
        file = read_only_file_of(source)
        is_read_only = is_from(source, "h5py", "Dataset") and source.file.mode == "r"
        if is_read_only and os.path.isfile(source.file.filename):
            file = LocalFile.open(source.file.filename, mmap=False)
        frozen = bool(file or is_read_only or is_from(source, "jax", "Array"))
        frozen = frozen or is_immutable(source)
    if isinstance(source, np.ndarray) and is_aligned_native(source):
        values, mapping = as_readonly(source, frozen), shared_map_of(source)
        if mapping is None:
            return as_chunked(InMemory(values, frozen), max_chunk_size)
        return as_chunked(Memmapped(values, mapping, frozen, file), max_chunk_size)
    if max_chunk_size:
        chunk = chunk_shape_of(spec.shape, max_chunk_size)
    else:
        chunk = _default_chunk_shape(source, spec)
    read = partial(_read_slice, source, file)
    result = CallbackSource(read, spec, chunk, f"The {type(source).__name__}")
    result.frozen, result.max_chunk_size = frozen, max_chunk_size or max(1, prod(chunk))
    return result

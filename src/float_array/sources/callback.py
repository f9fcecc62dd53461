"""Values that a function gives, or that anything gives when it is sliced."""

import os
from collections.abc import Callable
from functools import partial
from itertools import product
from math import prod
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
from float_array.kernels.memory import as_readonly, copy_of, is_usable
from float_array.sources.base import MAX_BLOCK_BYTES, InMemory, ReadHints, Source
from float_array.sources.foreign.buffers import refuse_mask
from float_array.sources.foreign.from_tensor import from_exporter, is_from
from float_array.sources.foreign.reachability import is_immutable
from float_array.sources.materialize import values_of
from float_array.sources.file import Memmapped, read_only_file_of, shared_map_of
from float_array.sources.pending import as_chunked
from float_array.storage.local_file import LocalFile


class CallbackSource(Source):
    """The values that `fn(region)` gives. No region crosses the edge of a chunk."""

    def __init__(self, fn: Callable[[Region], Any], spec: Spec, chunk: Shape, name: str) -> None:
        super().__init__(spec.shape, spec.dtype)
        self._fn, self._chunk, self._name = fn, chunk, name
        size, widest = max(1, prod(chunk)), MAX_BLOCK_BYTES // spec.dtype.itemsize
        self.hints = ReadHints(min(size, widest))
        if chunk != chunk_shape_of(spec.shape, size):
            self.hints = ReadHints(widest, preferred_chunks=chunk)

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
        out = np.empty(region_shape(region), self.dtype)
        for box in product(*cuts):
            out[relative_to(box, region)] = self._produce(box)
        return out

    def _produce(self, region: Region) -> NDArray:
        values: NDArray = self._fn(region)
        refuse_mask(values)
        # Not by np.asarray, since NumPy cannot take a tensor of bfloat16.
        foreign = hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray)
        values = values_of(from_exporter(values)) if foreign else np.asarray(values)
        if not is_usable(values):
            values = copy_of(values)
        if values.shape != region_shape(region):
            raise ShapeError(
                f"{self._name} gave shape {values.shape} for {region}, not {region_shape(region)}."
            )
        if values.dtype != self.dtype:
            raise DTypeError(
                f"{self._name} gave dtype {values.dtype}, but the array's is {self.dtype}. "
                "Nothing is converted: change the one or the other."
            )
        return values


def _read_slice(array: Any, file: LocalFile | None, region: Region) -> Any:
    values = array[region]
    if file is not None:
        file.check_unchanged()
    return values


def _natural_chunk(source: Any, spec: Spec) -> Shape:
    """A box of a few MiB, made of the source's own chunks, so that none is unpacked twice."""
    own: Any = getattr(source, "chunksize", None) or getattr(source, "chunks", None)
    ranked = isinstance(own, tuple) and len(own) == len(spec.shape)
    if not ranked or not all(isinstance(size, int) and size > 0 for size in own):
        own = (1,) * len(spec.shape)
    count = max(1, DEFAULT_CHUNK_BYTES // spec.dtype.itemsize // prod(own))
    counts = chunk_shape_of(grid_of(spec.shape, own), count)
    return tuple(min(n * size, most) for n, size, most in zip(counts, own, spec.shape, strict=True))


def sliced(source: Any, budget: int | None, frozen: bool | None) -> Source:
    """Anything with a shape, a dtype and slicing, which is read only where it is asked for."""
    spec = as_spec(source)
    refuse_mask(source)
    found: Source
    file = None
    if frozen is None:
        file = read_only_file_of(source)
        is_read_only = is_from(source, "h5py", "Dataset") and source.file.mode == "r"
        if is_read_only and os.path.isfile(source.file.filename):
            file = LocalFile.open(source.file.filename, mmap=False)
        frozen = bool(file or is_read_only or is_from(source, "jax", "Array"))
        frozen = frozen or is_immutable(source)
    if isinstance(source, np.ndarray) and is_usable(source):
        shared = shared_map_of(source)
        values = as_readonly(source, frozen)
        found = (
            InMemory(values, frozen) if shared is None else Memmapped(values, shared, frozen, file)
        )
    else:
        chunk = chunk_shape_of(spec.shape, budget) if budget else _natural_chunk(source, spec)
        read = partial(_read_slice, source, file)
        found = CallbackSource(read, spec, chunk, f"The {type(source).__name__}")
        found.frozen = frozen
        found.max_chunk_size = budget = budget or max(1, prod(chunk))
    return as_chunked(found, budget)

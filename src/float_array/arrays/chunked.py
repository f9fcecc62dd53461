"""Lazy arrays that are read or computed one chunk at a time, and the layout of their chunks."""

import enum
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from float_array._runtime.imports import stable_path
from float_array._runtime.messages import format_size
from float_array.arrays.base import SourceArray, mark_non_differentiable, source_of, state_of
from float_array.base.dtypes import NDArray, Shape
from float_array.base.regions import (
    DEFAULT_CHUNK_BYTES,
    DEFAULT_MAX_CHUNK_SIZE,
    Region,
    chunk_shape_of,
    flat_position,
    full_region,
    grid_of,
    split_by_grid,
)
from float_array.base.spec import as_shape
from float_array.errors import ShapeError
from float_array.sources.materialize import persist_source
from float_array.sources.pending import as_chunked
from float_array.sources.scan import iter_regions


@stable_path
class StorageLevel(enum.Enum):
    """Where the values of a chunked array are stored.

    Attributes:
        MEMORY: The values are in memory, or are computed when they are read.
        MEMORY_AND_DISK: The values are in a file, and the operating system caches parts of it.
    """

    MEMORY = "memory"
    MEMORY_AND_DISK = "memory and disk"


class ChunkedFloatArray(SourceArray, form="chunked"):
    """A lazy array, which can be larger than memory because it is read one chunk at a time.

    Get one from `load`, `chunked`, `from_chunks`, `blockwise`, `concatenate` or `stack`, and not
    from the constructor. Its views are lazy too. `data()` builds the whole array in memory. Values
    from a file are then cached, but computed values are computed again on each call.
    """

    def __init__(self, source: Any, max_chunk_size: int | None = None) -> None:
        self._fa_source = as_chunked(source, check_max_chunk_size(max_chunk_size))

    @property
    def layout(self) -> "ChunkLayout":
        """The `ChunkLayout` that says how `chunks()` divides this array."""
        limit = self._fa_source.max_chunk_size or DEFAULT_CHUNK_BYTES // self.dtype.itemsize
        return ChunkLayout(self.shape, limit)

    @property
    def storage_level(self) -> StorageLevel:
        """Whether the values are in a file (`MEMORY_AND_DISK`) or not (`MEMORY`)."""
        is_stored = source_of(self).hints.is_stored
        return StorageLevel.MEMORY_AND_DISK if is_stored else StorageLevel.MEMORY

    def chunks(self) -> Iterator[tuple[Region, NDArray]]:
        """Iterate over the chunks in C order. Each step blocks while a chunk is read or computed.

        Returns:
            An iterator of `(region, values)`, where `region` is a tuple of slices and `values` is a
            read-only ndarray. The whole array is never built in memory.

        Raises:
            DonatedError: The array was donated to an op with `allow_inplace`.
        """
        source = self._fa_source
        source.resolve_nowait()  # raises DonatedError now, not at the first chunk
        return iter_regions(source, self.layout.regions())

    def describe(self) -> str:
        """Return the shape, chunk shape, chunk grid and storage as text. Reads no values."""
        layout = self.layout
        return (
            f"shape        {self.shape}, {self.dtype}, {format_size(self.nbytes)}\n"
            f"chunk shape  {layout.chunk_shape}\n"
            f"chunk grid   {layout.chunk_grid}, {layout.num_chunks:,} in all\n"
            f"storage      {self.storage_level.name} ({state_of(self)})"
        )

    def persist(
        self, storage: StorageLevel | None = None, directory: str | os.PathLike[str] | None = None
    ) -> "ChunkedFloatArray":
        """Compute the values once and store them, in memory or on disk. Blocks until that is done.

        On disk, the values go to a temporary file without a name, so nothing is left behind even if
        the process is killed. The only cache of that file is the operating system's page cache,
        which shrinks when memory is needed.

        Args:
            storage: Where to store the values. By default, they go to disk if `directory` is given
                or if they exceed the default `max_chunk_size` of `ChunkLayout`, and otherwise to
                memory.
            directory: The folder for the temporary file.

        Returns:
            A new chunked array that reads the stored values. No gradient passes through it.

        Raises:
            OSError: The disk is full.
        """
        source = self._fa_source
        if storage is None:
            on_disk = None if directory is None else True
        else:
            on_disk = StorageLevel(storage) is StorageLevel.MEMORY_AND_DISK
        stored = persist_source(source, on_disk, directory)
        result = ChunkedFloatArray(stored, source.max_chunk_size)
        return mark_non_differentiable(result, "persist", [self])


@stable_path
@dataclass(frozen=True, init=False)
class ChunkLayout:
    """The division of a shape into chunks of at most `max_chunk_size` elements.

    A chunk covers whole axes, starting from the last axis, for as long as they fit within the
    limit. So each chunk is a rectangular region that is also contiguous in C order.

    Args:
        shape: The shape of the whole array.
        max_chunk_size: The most elements in one chunk.

    Attributes:
        shape: The shape of the whole array.
        chunk_shape: The shape of a full chunk. Chunks at the end of an axis may be smaller.

    Raises:
        ShapeError: `max_chunk_size` is less than 1, or the shape is invalid.
    """

    shape: Shape
    chunk_shape: Shape

    def __init__(self, shape: Any, max_chunk_size: int = DEFAULT_MAX_CHUNK_SIZE) -> None:
        limit = check_max_chunk_size(max_chunk_size) or DEFAULT_MAX_CHUNK_SIZE
        object.__setattr__(self, "shape", as_shape(shape))
        object.__setattr__(self, "chunk_shape", chunk_shape_of(self.shape, limit))

    @property
    def chunk_grid(self) -> Shape:
        """The number of chunks along each axis."""
        return grid_of(self.shape, self.chunk_shape)

    @property
    def chunk_size(self) -> int:
        """The number of elements in a full chunk."""
        return prod(self.chunk_shape)

    @property
    def num_chunks(self) -> int:
        """The total number of chunks."""
        return prod(self.chunk_grid)

    def flat_index(self, *index: int) -> int:
        """Return an element's position in the whole array, counted in C order.

        Args:
            *index: The element's index, as one non-negative integer for each axis.

        Raises:
            IndexError: The index has the wrong length, or is outside the shape.
        """
        return flat_position(self._checked_index(index), self.shape)

    def flat_chunk_index(self, *index: int) -> int:
        """Return the position of the chunk that contains an element, counted in C order.

        Args:
            *index: The element's index, as one non-negative integer for each axis.

        Raises:
            IndexError: The index has the wrong length, or is outside the shape.
        """
        axes = zip(self._checked_index(index), self.chunk_shape, strict=True)
        return flat_position([i // size for i, size in axes], self.chunk_grid)

    def regions(self) -> Iterator[Region]:
        """Return an iterator over the region of each chunk, as a tuple of slices, in C order."""
        return split_by_grid(full_region(self.shape), self.chunk_shape)

    def _checked_index(self, index: Sequence[int]) -> list[int]:
        if len(index) != (ndim := len(self.shape)):
            raise IndexError(f"Shape {self.shape} takes {ndim} indices, not {len(index)}.")
        if not all(0 <= i < size for i, size in zip(index, self.shape, strict=True)):
            raise IndexError(f"Index {tuple(index)} is outside shape {self.shape}.")
        return [operator.index(i) for i in index]


def check_max_chunk_size(max_chunk_size: int | None) -> int | None:
    """Return a user's `max_chunk_size` as an int or None. Raises ShapeError if it is below 1."""
    limit = None if max_chunk_size is None else operator.index(max_chunk_size)
    if limit is not None and limit < 1:
        raise ShapeError(f"max_chunk_size counts elements and is at least 1, not {limit}.")
    return limit

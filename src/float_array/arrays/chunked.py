"""Arrays that are read or computed piece by piece."""

import enum
import os
from collections.abc import Iterator
from typing import Any

from float_array._runtime.imports import stable_path
from float_array._runtime.messages import format_size
from float_array.arrays.base import Handle, mark_non_differentiable, state_of
from float_array.arrays.chunk_layout import ChunkLayout, check_max_chunk_size
from float_array.base.dtypes import NDArray
from float_array.base.regions import DEFAULT_CHUNK_BYTES, Region
from float_array.sources.materialize import persist_source
from float_array.sources.pending import as_chunked
from float_array.sources.scan import iter_regions


@stable_path
class StorageLevel(enum.Enum):
    """Where a chunked array keeps its values."""

    MEMORY = "memory"
    MEMORY_AND_DISK = "memory and disk"


class ChunkedFloatArray(Handle, form="chunked"):
    """An array that is read or computed piece by piece, when its values are asked for.

    Get one from `load`, `chunked`, `from_chunks`, `blockwise`, `concatenate` or `stack`. Its views
    are lazy too. `data()` builds the whole array: a computed one each time, a stored one once.
    """

    def __init__(self, source: Any, max_chunk_size: int | None = None) -> None:
        self._fa_source = as_chunked(source, check_max_chunk_size(max_chunk_size))

    @property
    def layout(self) -> ChunkLayout:
        budget = self._fa_source.max_chunk_size or DEFAULT_CHUNK_BYTES // self.dtype.itemsize
        return ChunkLayout(self.shape, budget)

    @property
    def storage_level(self) -> StorageLevel:
        return (
            StorageLevel.MEMORY_AND_DISK if self._fa_source.hints.is_stored else StorageLevel.MEMORY
        )

    def chunks(self) -> Iterator[tuple[Region, NDArray]]:
        """Each region of the layout with its read-only values, one at a time. Waits."""
        source = self._fa_source
        source.resolve_nowait()  # refuses one that was given up
        return iter_regions(source, self.layout.regions())

    def describe(self) -> str:
        """The shape, chunk shape, grid and storage, as text. Reads nothing."""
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
        """Compute the values now, once, and keep them. Waits; raises OSError if the disk is full.

        They go to memory up to `ChunkLayout`'s default budget, and to disk beyond it or if a
        `directory` is given. The file has no name, so nothing is left however the process ends.
        Its only cache is the system's page cache, which shrinks when memory is needed.
        """
        source = self._fa_source
        if storage is None:
            on_disk = None if directory is None else True
        else:
            on_disk = StorageLevel(storage) is StorageLevel.MEMORY_AND_DISK
        kept = ChunkedFloatArray(persist_source(source, on_disk, directory), source.max_chunk_size)
        return mark_non_differentiable(kept, "persist", [self])

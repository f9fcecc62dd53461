"""`ChunkedFloatArray` is a lazy array that is read or computed one chunk at a time."""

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
    """Where the values of a chunked array are stored.

    Attributes:
        MEMORY: The values are in memory, or are computed when they are read.
        MEMORY_AND_DISK: The values are in a file, and the operating system caches parts of it.
    """

    MEMORY = "memory"
    MEMORY_AND_DISK = "memory and disk"


class ChunkedFloatArray(Handle, form="chunked"):
    """A lazy array, which can be larger than memory because it is read one chunk at a time.

    Get one from `load`, `chunked`, `from_chunks`, `blockwise`, `concatenate` or `stack`, and not
    from the constructor. Its views are lazy too. `data()` builds the whole array in memory. Values
    from a file are then cached, but computed values are computed again on each call.
    """

    def __init__(self, source: Any, max_chunk_size: int | None = None) -> None:
        self._fa_source = as_chunked(source, check_max_chunk_size(max_chunk_size))

    @property
    def layout(self) -> "ChunkLayout":
        """The `ChunkLayout` that `chunks()` follows."""
        limit = self._fa_source.max_chunk_size or DEFAULT_CHUNK_BYTES // self.dtype.itemsize
        return ChunkLayout(self.shape, limit)

    @property
    def storage_level(self) -> StorageLevel:
        """Whether the values are in a file (`MEMORY_AND_DISK`) or not (`MEMORY`)."""
        is_stored = self._fa_source.hints.is_stored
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

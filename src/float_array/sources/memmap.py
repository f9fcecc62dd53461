"""NumPy's memory maps, streamed without leaving their pages in the process."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, region_shape, relative_to, split_by_size
from float_array.kernels.copy import copy_into
from float_array.kernels.memory import address_of
from float_array.sources.base import BLOCK_SIZE, ReadHints, Source, slice_region
from float_array.storage.local_file import LocalFile
from float_array.system.memory import release_pages

# One fault can map the pages around it too, up to this many bytes.
_NEIGHBOURHOOD = 2 << 20


def shared_map_of(values: NDArray) -> mmap.mmap | None:
    """The map beneath a memmap, unless it is copy-on-write: those pages hold the only copy."""
    base: Any = values
    while isinstance(base, np.ndarray):
        if isinstance(base, np.memmap) and isinstance(base.base, mmap.mmap):
            return None if base.mode == "c" else base.base
        base = base.base
    return None


def read_only_file_of(values: object) -> LocalFile | None:
    """The file of a memmap that cannot write to it, by which to notice that another writer has."""
    if isinstance(values, np.memmap) and values.mode == "r" and values.filename:
        with suppress(OSError):
            return LocalFile.open(values.filename, mmap=False)
    return None


class _Pages:
    def __init__(self, shared: mmap.mmap) -> None:
        self._map = shared
        self._address = address_of(np.frombuffer(shared, np.uint8))

    def release(self, values: NDArray) -> None:
        """Leave those beneath `values` to the page cache."""
        low, high = byte_bounds(values)
        start = max(0, low - low % _NEIGHBOURHOOD - self._address)
        stop = high + -high % _NEIGHBOURHOOD - self._address
        release_pages(self._map, start, stop - start)


class Memmapped(Source):
    hints = ReadHints(is_stored=True)

    def __init__(
        self, values: NDArray, shared: mmap.mmap, frozen: bool, file: LocalFile | None
    ) -> None:
        super().__init__(values.shape, values.dtype)
        self.frozen = frozen
        self._values, self._file = values, file
        self._pages = _Pages(shared)

    def peek(self) -> NDArray:
        if self._file is not None:
            self._file.check_unchanged()
        return self._values

    def pickles_by_reference(self) -> bool:
        return False

    def read(self, region: Region) -> NDArray:
        out = np.empty(region_shape(region), self.dtype)
        for box in split_by_size(region, BLOCK_SIZE):
            values = slice_region(self.peek(), box)
            copy_into(out[relative_to(box, region)], values)
            self._pages.release(values)
        self.peek()  # which raises if the file changed meanwhile
        return out

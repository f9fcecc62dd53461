"""NumPy's memory maps, streamed without leaving their pages in the process."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from float_array.kernels.copying import copy_into
from float_array.kernels.dtypes import NDArray
from float_array.kernels.memory import address_of
from float_array.kernels.regions import Region, extent, split, within
from float_array.sources.source import BLOCK, Source, box_of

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


class _Pages:
    def __init__(self, shared: mmap.mmap) -> None:
        self._map = shared
        self._address = address_of(np.frombuffer(shared, np.uint8))

    def release(self, values: NDArray) -> None:
        """Leave those beneath `values` to the page cache."""
        low, high = byte_bounds(values)
        start = max(0, low - low % _NEIGHBOURHOOD - self._address)
        stop = high + -high % _NEIGHBOURHOOD - self._address
        with suppress(OSError):  # as for locked pages
            self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)


class Memmapped(Source):
    stored = True

    def __init__(self, values: NDArray, shared: mmap.mmap, frozen: bool) -> None:
        super().__init__(values.shape, values.dtype)
        self.frozen = frozen
        self._values = values
        self._pages = _Pages(shared)

    def resident(self) -> NDArray:
        return self._values

    def travels(self) -> bool:
        return False

    def read(self, region: Region) -> NDArray:
        out = np.empty(extent(region), self.dtype)
        for box in split(region, BLOCK):
            values = box_of(self._values, box)
            copy_into(out[within(box, region)], values)
            self._pages.release(values)
        return out

"""Tensors that lie in a file, or in any other bytes.

NumPy's memory maps, streamed without leaving their pages in the process.
"""

from math import prod
import numpy as np
from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import Region, contiguous_runs, full_region, region_shape, run_axis
from float_array.kernels.memory import bytes_of
from float_array.sources.base import ReadHints, Source, rows_around
from float_array.storage.file import RandomAccessFile
import mmap
from contextlib import suppress
from typing import Any
from numpy.lib.array_utils import byte_bounds
from float_array.base.dtypes import NDArray
from float_array.base.regions import Region, region_shape, relative_to, split_by_size
from float_array.kernels.copy import copy_into
from float_array.kernels.memory import address_of
from float_array.sources.base import BLOCK_SIZE, ReadHints, Source, slice_region
from float_array.storage.local_file import LocalFile
from float_array.system.memory import release_pages

# Reading past a gap of this many bytes costs about as much as one more system call.
_SMALL_GAP = 8192

_LOCAL = ReadHints(is_stored=True, reads_in_place=True)
_REMOTE = _LOCAL._replace(is_remote=True)


class FileTensor(Source):
    """Little-endian values in C order at `offset`.

    Streaming uses plain reads even where the file is mapped, so that no page stays resident.
    """

    readonly_view: NDArray | None = None

    def __init__(
        self, file: RandomAccessFile, offset: int, shape: Shape, dtype: DType, name: str
    ) -> None:
        super().__init__(shape, dtype)
        self.file, self.offset = file.unwrap(offset)
        self.name = name
        self.hints = _REMOTE if self.file.is_remote else _LOCAL
        self._length = prod(shape) * dtype.itemsize

    def peek(self) -> NDArray | None:
        aligned = self.offset % self.dtype.alignment == 0 and 0 not in self.shape
        # Asked each time, since that raises if the file has been rewritten.
        mapped = self.file.mapped(self.offset, self.offset + self._length) if aligned else None
        if mapped is not None and self.readonly_view is None:
            self.readonly_view = np.ndarray(self.shape, self.dtype, mapped, self.offset)
        return self.cached if self.readonly_view is None else self.readonly_view

    def pickles_by_reference(self) -> bool:
        return self.file.pickles_by_reference()

    def byte_range(self, region: Region) -> tuple[RandomAccessFile, int, int] | None:
        if self._has_small_gaps(region):
            axis = run_axis(region, self.shape)
            region = (*region[:axis], *full_region(self.shape[axis:]))
        starts, run = contiguous_runs(region, self.shape, self.dtype.itemsize)
        if run < prod(region_shape(region)) * self.dtype.itemsize:
            return None
        start = self.offset + next(starts)
        return self.file, start, start + run

    def _has_small_gaps(self, region: Region) -> bool:
        sizes, axis = region_shape(region), run_axis(region, self.shape)
        gap = prod(self.shape[axis:]) - prod(sizes[axis:])
        return prod(sizes[:axis]) > 1 and gap * self.dtype.itemsize < _SMALL_GAP

    def read_rows(self, positions: NDArray) -> NDArray | None:
        """Read the rows at these increasing positions, or return None if one read is faster."""
        run = prod(self.shape[1:]) * self.dtype.itemsize
        span = (int(positions[-1] - positions[0]) + 1) * run
        are_short_and_close = run < _SMALL_GAP // 2 and span < len(positions) * _SMALL_GAP
        if self.cached is not None or are_short_and_close:
            return None
        out = np.empty((len(positions), *self.shape[1:]), self.dtype)
        starts = (positions * run).tolist()
        self.file.read_runs(self.offset, starts, run, bytes_of(out).data, self.name)
        return out

    def read(self, region: Region) -> NDArray:
        out = np.empty(region_shape(region), self.dtype)
        self.read_into(region, out)
        return out

    def read_into(self, region: Region, out: NDArray) -> None:
        if self.cached is not None or not out.flags.c_contiguous:
            super().read_into(region, out)
            return
        shape, itemsize = self.shape, self.dtype.itemsize
        starts, run = contiguous_runs(region, shape, itemsize)
        if run < out.nbytes and self._has_small_gaps(region):
            for place, box, wanted in rows_around(region, shape, run_axis(region, shape)):
                out[place] = self.read(box)[wanted]
            return
        self.file.read_runs(self.offset, starts, run, bytes_of(out).data, self.name)


# One fault can map the pages around it too, up to this many bytes.
_FAULT_AROUND_BYTES = 2 << 20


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


class Memmapped(Source):
    hints = ReadHints(is_stored=True)

    def __init__(
        self, values: NDArray, shared: mmap.mmap, frozen: bool, file: LocalFile | None
    ) -> None:
        super().__init__(values.shape, values.dtype)
        self.frozen = frozen
        self._values, self._file = values, file
        self._map, self._map_address = shared, address_of(np.frombuffer(shared, np.uint8))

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
            low, high = byte_bounds(values)
            start = max(0, low - low % _FAULT_AROUND_BYTES - self._map_address)
            stop = high + -high % _FAULT_AROUND_BYTES - self._map_address
            release_pages(self._map, start, stop - start)
        self.peek()  # which raises if the file changed meanwhile
        return out

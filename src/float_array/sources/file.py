"""Sources whose values are stored in a file: a checkpoint's tensor, or a `numpy.memmap`."""

import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from float_array.base.dtypes import DType, NDArray, Shape
from float_array.base.regions import (
    Region,
    contiguous_runs,
    full_region,
    region_shape,
    relative_to,
    run_axis,
    split_by_size,
)
from float_array.kernels.copy import copy_into
from float_array.kernels.memory import address_of, bytes_of
from float_array.sources.base import BLOCK_SIZE, ReadHints, Source, rows_around, slice_region
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_file import LocalFile
from float_array.system import release_pages

# Reading past a gap of this many bytes costs about as much as one more system call.
_SMALL_GAP = 8192

_LOCAL = ReadHints(is_stored=True, reads_in_place=True)
_REMOTE = _LOCAL._replace(is_remote=True)


class FileTensor(Source):
    """A tensor that is stored at `offset` in a local or remote file, little-endian and in C order.

    Regions are read with ordinary reads even if the file is memory-mapped, so that streaming a
    tensor does not leave its pages in the process's memory.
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
        # Call `mapped` every time, because it raises if the file has been rewritten.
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
        starts, run_bytes = contiguous_runs(region, self.shape, self.dtype.itemsize)
        if run_bytes < prod(region_shape(region)) * self.dtype.itemsize:
            return None
        start = self.offset + next(starts)
        return self.file, start, start + run_bytes

    def _has_small_gaps(self, region: Region) -> bool:
        """Return whether `region` has gaps in the file that are cheaper to read than to skip."""
        sizes, axis = region_shape(region), run_axis(region, self.shape)
        gap = prod(self.shape[axis:]) - prod(sizes[axis:])
        return prod(sizes[:axis]) > 1 and gap * self.dtype.itemsize < _SMALL_GAP

    def read_rows(self, positions: NDArray) -> NDArray | None:
        """Read the tensor's rows at the increasing indices `positions`, skipping the others.

        Returns None if the tensor is cached in memory, or if the rows are so short and close
        together that reading the whole range is faster.
        """
        run_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        extent = (int(positions[-1] - positions[0]) + 1) * run_bytes
        are_short_and_close = run_bytes < _SMALL_GAP // 2 and extent < len(positions) * _SMALL_GAP
        if self.cached is not None or are_short_and_close:
            return None
        out = np.empty((len(positions), *self.shape[1:]), self.dtype)
        starts = (positions * run_bytes).tolist()
        self.file.read_runs(self.offset, starts, run_bytes, bytes_of(out).data, self.name)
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
        starts, run_bytes = contiguous_runs(region, shape, itemsize)
        if run_bytes < out.nbytes and self._has_small_gaps(region):
            for index, block, wanted in rows_around(region, shape, run_axis(region, shape)):
                out[index] = self.read(block)[wanted]
            return
        self.file.read_runs(self.offset, starts, run_bytes, bytes_of(out).data, self.name)


# One page fault can also map the neighbouring pages, up to this many bytes.
_FAULT_AROUND_BYTES = 2 << 20


def shared_map_of(values: NDArray) -> mmap.mmap | None:
    """Return the `mmap` behind a `numpy.memmap`, or None if there is none or it is copy-on-write.

    The pages of a copy-on-write mapping must not be released: they hold the only copy of any write.
    """
    base: Any = values
    while isinstance(base, np.ndarray):
        if isinstance(base, np.memmap) and isinstance(base.base, mmap.mmap):
            return None if base.mode == "c" else base.base
        base = base.base
    return None


def read_only_file_of(values: object) -> LocalFile | None:
    """Open the file of a read-only `numpy.memmap`, so that changes to the file can be detected."""
    if isinstance(values, np.memmap) and values.mode == "r" and values.filename:
        with suppress(OSError):
            return LocalFile.open(values.filename, mmap=False)
    return None


class Memmapped(Source):
    """A `numpy.memmap` whose pages are released after each read, to keep memory use low."""

    hints = ReadHints(is_stored=True)

    def __init__(
        self, values: NDArray, mapping: mmap.mmap, frozen: bool, file: LocalFile | None
    ) -> None:
        super().__init__(values.shape, values.dtype)
        self.frozen = frozen
        self._values, self._file = values, file
        self._map, self._map_address = mapping, address_of(np.frombuffer(mapping, np.uint8))

    def peek(self) -> NDArray:
        if self._file is not None:
            self._file.check_unchanged()
        return self._values

    def pickles_by_reference(self) -> bool:
        return False

    def read(self, region: Region) -> NDArray:
        out = np.empty(region_shape(region), self.dtype)
        for block in split_by_size(region, BLOCK_SIZE):
            values = slice_region(self.peek(), block)
            copy_into(out[relative_to(block, region)], values)
            low, high = byte_bounds(values)
            start = max(0, low - low % _FAULT_AROUND_BYTES - self._map_address)
            stop = high + -high % _FAULT_AROUND_BYTES - self._map_address
            release_pages(self._map, start, stop - start)
        self.peek()  # raises if the file changed during the read
        return out

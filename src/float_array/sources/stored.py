"""Tensors that lie in a file."""

import os
from math import prod

import numpy as np

from float_array._runtime.text import quoted
from float_array.kernels.dtypes import DType, NDArray, Shape
from float_array.kernels.memory import bytes_of
from float_array.kernels.regions import Region, extent, run_axis, runs
from float_array.sources.source import Source, rows_around
from float_array.storage.files import OpenFile

# Reading past a gap of this many bytes costs about as much as one more system call.
_SMALL_GAP = 8192


class FileTensor(Source):
    """Little-endian values in C order at `offset`.

    Streaming uses plain reads even where the file is mapped, so that no page stays resident.
    """

    stored = direct = True

    def __init__(self, file: OpenFile, offset: int, shape: Shape, dtype: DType, name: str) -> None:
        super().__init__(shape, dtype)
        self.file = file
        self.offset = offset
        self.name = name

    def resident(self) -> NDArray | None:
        if not self.file.mmap or self.offset % self.dtype.alignment or 0 in self.shape:
            return self.kept
        if self.sealed is None:
            self.sealed = np.ndarray(self.shape, self.dtype, self.file.mapped(), self.offset)
        return self.sealed

    def travels(self) -> bool:
        return self.file.is_at_its_path()

    def read(self, region: Region) -> NDArray:
        out = np.empty(extent(region), self.dtype)
        self.read_into(region, out)
        return out

    def read_into(self, region: Region, out: NDArray) -> None:
        if self.kept is not None or not out.flags.c_contiguous:
            super().read_into(region, out)
            return
        shape, itemsize = self.shape, self.dtype.itemsize
        starts, run = runs(region, shape, itemsize)
        axis = run_axis(region, shape)
        if run < out.nbytes and prod(shape[axis:]) * itemsize - run < _SMALL_GAP:
            for place, box, wanted in rows_around(region, shape, axis):
                out[place] = self.read(box)[wanted]
            return
        fd, preadv, buffer = self.file.descriptor.fd, os.preadv, bytes_of(out).data
        for at, start in zip(range(0, len(buffer), run), starts, strict=True):
            part = buffer[at : at + run]
            if (count := preadv(fd, (part,), self.offset + start)) != run:
                self.file.read_into(part[count:], self.offset + start + count, quoted(self.name))

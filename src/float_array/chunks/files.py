"""Tensors that lie in a file."""

import os
from math import prod

import numpy as np

from float_array._runtime.text import printable, quoted
from float_array.arrays.mapping import Descriptor, map_bytes
from float_array.chunks.layout import Region, extent, run_axis, runs
from float_array.chunks.source import Source, rows_around
from float_array.errors import FormatError
from float_array.kernels.dtypes import DType, NDArray, Shape
from float_array.kernels.memory import bytes_of

# Reading past a gap of this many bytes costs about as much as one more system call.
_SMALL_GAP = 8192


class OpenFile:
    """One version of a file: it stays open, whatever later happens to its name."""

    def __init__(self, descriptor: Descriptor, path: str, mmap: bool) -> None:
        self.descriptor = descriptor
        self.path = path
        self.name = printable(path)  # for messages
        self.size = descriptor.status.st_size
        self.mmap = mmap
        self._mapped: NDArray | None = None

    @classmethod
    def open(cls, path: str | os.PathLike[str], mmap: bool = True) -> "OpenFile":
        # Not blocking, since opening a named pipe would wait for a writer.
        return cls(Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK)), os.fspath(path), mmap)

    @classmethod
    def temporary(cls, folder: str | os.PathLike[str] | None) -> "OpenFile":
        """An empty file with no name, which goes with its last user however the process ends."""
        import tempfile  # slow to import

        if folder is None:  # /tmp is often memory
            on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
            folder = "/var/tmp" if on_disk else tempfile.gettempdir()
        with tempfile.TemporaryFile(dir=folder) as file:
            descriptor = Descriptor(os.dup(file.fileno()))
        return cls(descriptor, f"a temporary file in {folder} (set TMPDIR to move it)", False)

    def mapped(self) -> NDArray:
        """The whole file as sealed bytes."""
        if self._mapped is None:
            if os.fstat(self.descriptor.fd).st_size < self.size:
                raise self._shrunk("its end")
            self._mapped = map_bytes(self.descriptor.fd, self.size, self.descriptor)
        return self._mapped

    def read(self, offset: int, count: int) -> bytearray:
        """Exactly `count` bytes."""
        buffer = bytearray(count)
        self.read_into(memoryview(buffer), offset, f"byte {offset + count}")
        return buffer

    def read_into(self, buffer: memoryview, offset: int, what: str) -> None:
        while buffer:
            count = os.preadv(self.descriptor.fd, [buffer], offset)
            if not count:
                raise self._shrunk(what)
            buffer, offset = buffer[count:], offset + count

    def _shrunk(self, what: str) -> FormatError:
        return FormatError(
            f"{self.name} was cut short in place after it was opened, so {what} is gone. "
            "Load it again; materialize() guards against programs that rewrite files in place."
        )


class FileTensor(Source):
    """Little-endian values in C order at `offset`.

    Streaming uses plain reads even where the file is mapped, so that no page stays resident.
    """

    stored = True

    def __init__(self, file: OpenFile, offset: int, shape: Shape, dtype: DType, name: str) -> None:
        super().__init__(shape, dtype)
        self.file = file
        self.offset = offset
        self.name = name
        self._view: NDArray | None = None

    def resident(self) -> NDArray | None:
        if not self.file.mmap or self.offset % self.dtype.alignment or 0 in self.shape:
            return self.kept
        if self._view is None:
            self._view = np.ndarray(self.shape, self.dtype, self.file.mapped(), self.offset)
        return self._view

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

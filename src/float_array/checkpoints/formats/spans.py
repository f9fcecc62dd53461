"""Stretches of bytes that hold values: plain in a file, deflated in one, or in memory."""

import os
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from float_array._runtime.scope import sheltered, stop_if_asked
from float_array._runtime.text import quoted
from float_array.checkpoints.formats.problems import corrupt
from float_array.kernels.dtypes import DType, Shape
from float_array.kernels.memory import seal
from float_array.kernels.regions import Region
from float_array.sources.source import InMemory, Reading, Source
from float_array.sources.stored import FileTensor
from float_array.storage.files import OpenFile, write_bytes

_STEP_BYTES = 1 << 20


class Span(Protocol):
    @property
    def size(self) -> int: ...

    def head(self, count: int) -> bytes:
        """The first `count` bytes, or all if there are fewer."""

    def values(self, skip: int, shape: Shape, dtype: DType, name: str) -> Source:
        """Values in C order, `skip` bytes in. The caller has checked that they fit."""


@dataclass(frozen=True)
class Stored:
    file: OpenFile
    offset: int
    size: int

    def head(self, count: int) -> bytes:
        return bytes(self.file.read(self.offset, min(count, self.size)))

    def values(self, skip: int, shape: Shape, dtype: DType, name: str) -> Source:
        return FileTensor(self.file, self.offset + skip, shape, dtype, name)


class Held:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self.size = len(content)

    def head(self, count: int) -> bytes:
        return self._content[:count]

    def values(self, skip: int, shape: Shape, dtype: DType, name: str) -> Source:
        return InMemory(seal(np.ndarray(shape, dtype, self._content, skip), True))


@dataclass(frozen=True)
class Deflated:
    """A deflate stream cannot be read from its middle, so it is unpacked once, when first read."""

    packed: Stored
    size: int
    crc: int
    name: str
    scratch: "Scratch"
    place: int  # in the scratch file

    def head(self, count: int) -> bytes:
        return b"".join(self.inflate(min(count, self.size)))

    def values(self, skip: int, shape: Shape, dtype: DType, name: str) -> Source:
        return _Inflated(self, skip, shape, dtype)

    def inflate(self, count: int) -> Iterator[bytes]:
        """The first `count` bytes, in parts. If that is all, their checksum is tested too."""
        file, position = self.packed.file, self.packed.offset
        end, crc, left = position + self.packed.size, 0, count
        stream = zlib.decompressobj(-zlib.MAX_WBITS)
        while left:
            given = stream.unconsumed_tail or file.read(
                position, min(end - position, left + 512, _STEP_BYTES)
            )
            position += 0 if stream.unconsumed_tail else len(given)
            try:
                part = stream.decompress(given, min(left, _STEP_BYTES))
            except zlib.error as error:
                raise corrupt(file, f"{quoted(self.name)} cannot be unpacked ({error})") from None
            if not part and (stream.eof or not given):
                raise corrupt(file, f"{quoted(self.name)} unpacks to fewer than {self.size} bytes")
            crc, left = zlib.crc32(part, crc), left - len(part)
            yield part
        if count == self.size and crc != self.crc:
            raise corrupt(file, f"{quoted(self.name)} fails its checksum")


class Scratch:
    """One temporary file, with no name, for all that is unpacked from one archive."""

    def __init__(self) -> None:
        self._file: OpenFile | None = None
        self._filled: set[int] = set()
        self._locks: dict[tuple[int, int | None], threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, ()  # another process unpacks for itself

    def holding(self, member: Deflated) -> OpenFile:
        """The file, with `member` at its place."""
        if member.place not in self._filled:
            sheltered(self._fill, member)  # or a signal handler could wait for its own thread
        assert self._file is not None
        return self._file

    def _fill(self, member: Deflated) -> None:
        with self._lock(None):
            file = self._file = self._file or OpenFile.temporary(None)
        with self._lock(member.place):
            if member.place not in self._filled:
                position = member.place
                for part in member.inflate(member.size):
                    stop_if_asked()
                    try:
                        write_bytes(file.descriptor.fd, memoryview(part), position)
                    except OSError as error:
                        error.filename = file.path
                        raise
                    position += len(part)
                self._filled.add(member.place)

    def _lock(self, place: int | None) -> threading.Lock:
        # A fork may copy a lock while it is held. The child takes its own, and writes the same.
        return self._locks.setdefault((os.getpid(), place), threading.Lock())


class _Inflated(Source):
    stored = True

    def __init__(self, member: Deflated, skip: int, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype)
        self._member, self._skip = member, skip

    def travels(self) -> bool:
        return self._member.packed.file.is_at_its_path()

    def read(self, region: Region) -> Reading:
        member = self._member
        file, offset = member.scratch.holding(member), member.place + self._skip
        return (yield FileTensor(file, offset, self.shape, self.dtype, member.name), region)

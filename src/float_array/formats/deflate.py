"""A deflated member of a zip archive, as bytes that can be read at any offset."""

import os
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from float_array._runtime.cancel_scope import check_cancelled, run_shielded
from float_array._runtime.messages import quoted
from float_array.formats.validation import corrupt
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_file import LocalFile
from float_array.system.files import write_at

_STEP_BYTES = 1 << 20


@dataclass(eq=False)
class Deflated(RandomAccessFile):
    """A deflate stream cannot be read from its middle, so it is unpacked once, when first read."""

    packed: RandomAccessFile
    size: int
    crc: int
    member: str
    scratch: "Scratch"
    place: int  # in the scratch file

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        self.scratch.holding(self).read_into(self.place + offset, out, what)

    def head(self, count: int) -> bytes:
        return b"".join(self.inflate(min(count, self.size)))

    def pickles_by_reference(self) -> bool:
        return self.packed.pickles_by_reference()

    def inflate(self, count: int) -> Iterator[bytes]:
        """The first `count` bytes, in parts. If that is all, their checksum is tested too."""
        file, position, crc, left = self.packed, 0, 0, count
        stream = zlib.decompressobj(-zlib.MAX_WBITS)
        while left:
            given = stream.unconsumed_tail or file.read(
                position, min(file.size - position, left + 512, _STEP_BYTES)
            )
            position += 0 if stream.unconsumed_tail else len(given)
            try:
                part = stream.decompress(given, min(left, _STEP_BYTES))
            except zlib.error as error:
                raise corrupt(file, f"{quoted(self.member)} cannot be unpacked ({error})") from None
            if not part and (stream.eof or not given):
                raise corrupt(
                    file, f"{quoted(self.member)} unpacks to fewer than {self.size} bytes"
                )
            crc, left = zlib.crc32(part, crc), left - len(part)
            yield part
        if count == self.size and crc != self.crc:
            raise corrupt(file, f"{quoted(self.member)} fails its checksum")


class Scratch:
    """One temporary file, with no name, for all that is unpacked from one archive."""

    def __init__(self) -> None:
        self._file: LocalFile | None = None
        self._filled: set[int] = set()
        self._locks: dict[tuple[int, int | None], threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, ()  # another process unpacks for itself

    def holding(self, member: Deflated) -> LocalFile:
        """The file, with `member` at its place."""
        if member.place not in self._filled:
            run_shielded(self._fill, member)  # or a signal handler could wait for its own thread
        assert self._file is not None
        return self._file

    def _fill(self, member: Deflated) -> None:
        with self._lock(None):
            file = self._file = self._file or LocalFile.temporary(None)
        with self._lock(member.place):
            if member.place not in self._filled:
                position = member.place
                for part in member.inflate(member.size):
                    check_cancelled()
                    try:
                        write_at(file.descriptor.fd, memoryview(part), position)
                    except OSError as error:
                        error.filename = file.path
                        raise
                    position += len(part)
                self._filled.add(member.place)

    def _lock(self, place: int | None) -> threading.Lock:
        # A fork may copy a lock while it is held. The child takes its own, and writes the same.
        return self._locks.setdefault((os.getpid(), place), threading.Lock())

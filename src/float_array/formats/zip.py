"""Random access to the members of a zip archive. npz files and torch files are zip archives.

A compressed member is decompressed into a temporary file when it is first read.
"""

import json
import os
import struct
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled, run_shielded
from float_array._runtime.messages import quoted
from float_array.errors import FormatError
from float_array.formats.safetensors import checked_metadata
from float_array.formats.validation import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    Cursor,
    corrupt,
    over_limit,
    trailing_data,
    truncated,
)
from float_array.kernels.memory import ALIGNMENT
from float_array.storage.file import FileSlice, RandomAccessFile
from float_array.storage.local_file import LocalFile
from float_array.storage.remote.prefetch import Prefetcher, RangeRequest
from float_array.system import write_at
from float_array.weights.description import Damage

# The header before each member: a signature, and the lengths of the name and of the extra field.
LOCAL_HEADER = struct.Struct("<4s22xHH")

_END, _END_BYTES = b"PK\x05\x06", 22  # the end-of-central-directory record
_UNIX = 3  # in a member's "version made by" field
_TAIL_BYTES = _END_BYTES + (1 << 16)  # zipfile searches this many final bytes for that record
_LOCATOR, _ZIP64_END_BYTES = struct.Struct("<4s4xQ4x"), 56  # zip64 puts these two before the end
# The CRC of a small member, or of any member of a small file, is cheap and is verified at once.
_SMALL_MEMBER, _SMALL_FILE = 4096, 1 << 20
_STEP_BYTES = 1 << 20
_ENCRYPTED = 1
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = 0xD935  # the ID of the extra field that zip tools use for alignment
_MAX_DEFLATE_RATIO = 1032


def _find_damage(
    reference: "weakref.ref[RandomAccessFile]", start: int, member: zipfile.ZipInfo
) -> Damage | None:
    """Verify the CRC of an uncompressed zip member, and describe the corruption if it is wrong.

    Returns None if the CRC matches, or if the file has been closed. The reference to the file is
    weak, so that a materialized weight map does not keep its file open.
    """
    if (file := reference()) is None:
        return None
    stop, crc = start + member.file_size, 0
    with Prefetcher([[RangeRequest(file, start, stop)]], again=True):
        for at in range(start, stop, _STEP_BYTES):
            check_cancelled()
            part = np.empty(min(_STEP_BYTES, stop - at), np.uint8).data
            file.read_into(at, part, member.filename)
            crc = zlib.crc32(part, crc)
    cause = f"{quoted(member.filename)} fails its checksum"
    return None if crc == member.CRC else Damage(file, start, stop, corrupt(file, cause))


def _several_archives_error(file: RandomAccessFile) -> FormatError:
    return FormatError(
        f"{file.name} holds several archives, one after another, as a shard of a torch "
        "distributed checkpoint does. Load the folder of that checkpoint, or save each "
        "part to a file of its own."
    )


def _has_second_zip64_end(file: RandomAccessFile) -> bool:
    """Return whether a file is several zip64 archives of equal size, one after another.

    In that case the zip64 locator of the last archive points to the end of the first archive.
    """
    last = file.size - _END_BYTES
    if last < _LOCATOR.size:
        return False
    signature, record = _LOCATOR.unpack(file.read(last - _LOCATOR.size, _LOCATOR.size))
    end = record + _ZIP64_END_BYTES + _LOCATOR.size
    return signature == b"PK\x06\x07" and end < last and file.read(end, 4) == _END


def _header_range(member: zipfile.ZipInfo) -> tuple[int, int]:
    """Estimate the byte range that is read to open a member.

    The range covers the local header, and then all of a small member or the start of a large one.
    """
    header = LOCAL_HEADER.size + len(member.filename) + 128
    size = member.compress_size if member.compress_size <= _SMALL_MEMBER else 1024
    return member.header_offset, member.header_offset + header + size


class Archive:
    """A zip archive that is open for reading. Creating one validates the archive's directory.

    Attributes:
        trailing: An entry for the list of skipped items, if the file has data after the archive.
        unverified: For each opened member whose CRC was not verified, a function that verifies it.
    """

    def __init__(self, file: RandomAccessFile) -> None:
        self.file = file
        stream: Any = Cursor(file, "its zip directory", MAX_HEADER_BYTES)
        try:
            archive = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, ValueError, OSError, RuntimeError, struct.error) as error:
            if isinstance(error, FormatError) or getattr(error, "errno", None):
                raise
            if _has_second_zip64_end(file):  # newer versions of zipfile report this as corruption
                raise _several_archives_error(file) from None
            raise corrupt(file, f"its zip directory is truncated or unreadable ({error})") from None
        members = archive.infolist()
        if len(members) > MAX_TENSORS:
            raise over_limit(file, "members", MAX_TENSORS)
        if min((member.header_offset for member in members), default=0) > 0:
            raise _several_archives_error(file)
        self.comment = archive.comment
        end = file.size
        if file.read(end - len(self.comment) - _END_BYTES, 4) != _END:
            start = max(0, end - _TAIL_BYTES)
            end = start + file.read(start, end - start).rfind(_END) + _END_BYTES + len(self.comment)
        self.trailing = trailing_data(file, end)
        self.members: dict[str, zipfile.ZipInfo] = {}
        for member in members:
            if "\\" in member.orig_filename:  # on Windows, zipfile has turned these into slashes
                member.filename = member.orig_filename.partition("\0")[0]
            if self.members.setdefault(member.filename, member) is not member:
                raise corrupt(file, f"it has two members called {quoted(member.filename)}")
        for one, other in pairwise(sorted(members, key=lambda member: member.header_offset)):
            if one.header_offset + LOCAL_HEADER.size + one.compress_size > other.header_offset:
                raise corrupt(file, f"{quoted(one.filename)} overlaps {quoted(other.filename)}")
        file.will_read(map(_header_range, members))
        self._scratch, self._scratch_size = _ScratchFile(), 0
        self._opened: dict[str, RandomAccessFile] = {}
        self.unverified: list[Callable[[], Damage | None]] = []

    def open_member(self, name: str) -> RandomAccessFile:
        """Return the uncompressed content of a member, as a file that is read on demand."""
        if name not in self._opened:
            if (member := self.members.get(name)) is None:
                raise corrupt(self.file, f"its member {quoted(name)} is missing")
            opened = self._opened[name] = self._open(member)
            if isinstance(opened, FileSlice):  # a compressed member is verified when it is read
                if opened.size <= _SMALL_MEMBER or self.file.size <= _SMALL_FILE:
                    self._verify(name, opened.read(0, opened.size))
                elif member.CRC:
                    file, start = opened.unwrap(0)
                    self.unverified.append(partial(_find_damage, weakref.ref(file), start, member))
        return self._opened[name]

    def content(self, name: str) -> bytes:
        """Read a whole member, and verify its CRC."""
        opened = self.open_member(name)
        self._verify(name, content := opened.head(opened.size))
        return content

    def _verify(self, name: str, content: bytes | bytearray) -> None:
        crc = self.members[name].CRC
        if crc and zlib.crc32(content) != crc:  # torch has an option to write 0 for every CRC
            raise corrupt(self.file, f"{quoted(name)} fails its checksum")

    def _open(self, member: zipfile.ZipInfo) -> RandomAccessFile:
        file, name, size = self.file, member.filename, member.file_size
        if not 0 <= member.header_offset <= file.size - LOCAL_HEADER.size:
            raise corrupt(file, f"{quoted(name)} starts outside the file")
        header = file.read(member.header_offset, LOCAL_HEADER.size)
        signature, *lengths = LOCAL_HEADER.unpack(header)
        if signature != b"PK\x03\x04":
            raise corrupt(file, f"{quoted(name)} is not where its zip directory says")
        start = member.header_offset + LOCAL_HEADER.size + sum(lengths)
        stored = FileSlice(file, start, member.compress_size)
        if start + stored.size > file.size:
            raise truncated(file, quoted(name), start + stored.size)
        is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
        is_supported = is_deflated or member.compress_type == zipfile.ZIP_STORED
        if member.flag_bits & _ENCRYPTED or not is_supported:
            raise FormatError(
                f"{file.name} has {quoted(name)} encrypted, or compressed by a method other than "
                "deflate. Unzip it, and zip it again with the usual settings."
            )
        if size > _MAX_DEFLATE_RATIO * stored.size if is_deflated else size != stored.size:
            raise corrupt(file, f"{quoted(name)} claims {size} bytes, but occupies {stored.size}")
        if not is_deflated:
            return stored
        offset, self._scratch_size = self._scratch_size, self._scratch_size + size
        return DeflatedMember(stored, size, member.CRC, name, self._scratch, offset)


def read_metadata(archive: Archive, member: str, otherwise: bytes = b"{}") -> dict[str, str]:
    """Return a checkpoint's metadata from the JSON file `member` of its zip archive.

    If the archive has no such file, the JSON text `otherwise` is parsed instead.
    """
    text = otherwise
    if member in archive.members:
        limit = min(MAX_HEADER_BYTES, 100 * archive.file.size)
        if archive.open_member(member).size > limit:
            raise over_limit(archive.file, "bytes of metadata", limit)
        text = archive.content(member)
    try:
        metadata = json.loads(text)
    except (ValueError, RecursionError):
        metadata = None
    return checked_metadata(archive.file, metadata)


def new_member(name: str) -> zipfile.ZipInfo:
    """Return the ZipInfo for a new member, so that equal content gives equal files anywhere.

    The date is ZipInfo's fixed default. On Windows, ZipInfo would record another system and turn
    backslashes into slashes.
    """
    info = zipfile.ZipInfo(name)
    info.filename, info.create_system = name, _UNIX
    return info


def aligned_member(name: str, position: int) -> zipfile.ZipInfo:
    """Return the ZipInfo for a new member at `position`, padded so that its data is aligned.

    Aligned data can be memory-mapped.
    """
    info = new_member(name)
    start = position + LOCAL_HEADER.size + len(name.encode()) + _ZIP64_FIELD_BYTES + 6
    padding = -start % ALIGNMENT
    info.extra = struct.pack("<3H", _PADDING_FIELD, 2 + padding, ALIGNMENT) + bytes(padding)
    return info


@dataclass(eq=False)
class DeflatedMember(RandomAccessFile):
    """A compressed member of a zip archive, which can be read at any offset.

    A deflate stream can only be read from its start. So the first read decompresses the whole
    member into a temporary file, and all reads use that file.
    """

    compressed: RandomAccessFile
    size: int
    crc: int
    member: str
    scratch: "_ScratchFile"
    scratch_offset: int

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        self.scratch.file_with(self).read_into(self.scratch_offset + offset, out, what)

    def head(self, count: int) -> bytes:
        return b"".join(self.inflate(min(count, self.size)))

    def pickles_by_reference(self) -> bool:
        return self.compressed.pickles_by_reference()

    def inflate(self, count: int) -> Iterator[bytes]:
        """Yield the first `count` decompressed bytes in parts. A whole member's CRC is verified."""
        file, name, position, crc, left = self.compressed, quoted(self.member), 0, 0, count
        stream = zlib.decompressobj(-zlib.MAX_WBITS)
        while left:
            data: bytes | bytearray = stream.unconsumed_tail
            if not data:
                data = file.read(position, min(file.size - position, left + 512, _STEP_BYTES))
                position += len(data)
            try:
                part = stream.decompress(data, min(left, _STEP_BYTES))
            except zlib.error as error:
                raise corrupt(file, f"{name} cannot be decompressed ({error})") from None
            if not part and (stream.eof or not data):
                raise corrupt(file, f"{name} decompresses to fewer than {self.size} bytes")
            crc, left = zlib.crc32(part, crc), left - len(part)
            yield part
        if count == self.size and crc != self.crc:
            raise corrupt(file, f"{name} fails its checksum")


class _ScratchFile:
    """An unnamed temporary file that holds all the decompressed members of one zip archive."""

    def __init__(self) -> None:
        self._file: LocalFile | None = None
        self._filled: set[int] = set()
        self._locks: dict[tuple[int, int | None], threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _ScratchFile, ()  # each process decompresses into its own file

    def file_with(self, member: DeflatedMember) -> LocalFile:
        """Return the temporary file that holds the decompressed data of the zip `member`.

        The first call for each member decompresses it.
        """
        if member.scratch_offset not in self._filled:
            # On another thread, so that a signal handler that also reads cannot deadlock.
            run_shielded(self._fill, member)
        assert self._file is not None
        return self._file

    def _fill(self, member: DeflatedMember) -> None:
        with self._lock(None):
            file = self._file = self._file or LocalFile.temporary(None)
        with self._lock(member.scratch_offset):
            if member.scratch_offset not in self._filled:
                position = member.scratch_offset
                for part in member.inflate(member.size):
                    check_cancelled()
                    try:
                        write_at(file.descriptor.fd, memoryview(part), position)
                    except OSError as error:
                        error.filename = file.path
                        raise
                    position += len(part)
                self._filled.add(member.scratch_offset)

    def _lock(self, offset: int | None) -> threading.Lock:
        # A fork may copy a held lock, so a child uses new locks. At worst, both write equal bytes.
        return self._locks.setdefault((os.getpid(), offset), threading.Lock())

"""Where the members of a zip archive lie. npz and torch files are such archives."""

import json
import struct
import weakref
import zipfile
import zlib
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import quoted
from float_array.errors import FormatError
from float_array.formats.cursor import Cursor
from float_array.formats.deflate import Deflated, Scratch
from float_array.formats.validation import (
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    corrupt,
    over_limit,
    trailing,
    truncated,
)
from float_array.kernels.memory import ALIGNMENT
from float_array.storage.file import FileSlice, RandomAccessFile
from float_array.storage.remote.prefetch import Prefetcher, RangeRequest
from float_array.weights.description import Damage

# What stands before each member: a signature, and at its end the lengths of two more fields.
LOCAL_HEADER = struct.Struct("<4s22xHH")

_END, _END_BYTES = b"PK\x05\x06", 22  # the last record, before the comment
_TAIL_BYTES = _END_BYTES + (1 << 16)  # in which zipfile looks for it
_LOCATOR, _ZIP64_END_BYTES = struct.Struct("<4s4xQ4x"), 56  # the two records before it, in zip64
# Checksums are tested on opening where that costs about as much as finding the members.
_SMALL_MEMBER, _SMALL_FILE = 4096, 1 << 20
_STEP_BYTES = 1 << 20
_ENCRYPTED = 1
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = 0xD935  # the number under which zip tools know padding
_BEST_RATIO = 1032  # of deflate

AnyBytes = TypeVar("AnyBytes", bytes, bytearray)


def _test_crc(file: RandomAccessFile | None, start: int, member: zipfile.ZipInfo) -> Damage | None:
    """Of a stored member. With no file, no tensor can read from it any more."""
    if file is None:
        return None
    stop, crc = start + member.file_size, 0
    with Prefetcher([[RangeRequest(file, start, stop)]] if file.is_remote else [], again=True):
        for at in range(start, stop, _STEP_BYTES):
            check_cancelled()
            part = np.empty(min(_STEP_BYTES, stop - at), np.uint8).data
            file.read_into(at, part, member.filename)
            crc = zlib.crc32(part, crc)
    cause = f"{quoted(member.filename)} fails its checksum"
    return None if crc == member.CRC else Damage(file, start, stop, corrupt(file, cause))


def _crc_test(span: RandomAccessFile, member: zipfile.ZipInfo) -> Callable[[], Damage | None]:
    """It does not hold the file, or a materialized map would keep a replaced one on the disk."""
    file, start = span.unwrap(0)
    reference = weakref.ref(file)
    return lambda: _test_crc(reference(), start, member)


def _several(file: RandomAccessFile) -> FormatError:
    return FormatError(
        f"{file.name} holds several archives, one after another, as a shard of a torch "
        "distributed checkpoint does. Load the folder of that checkpoint, or save each "
        "part to a file of its own."
    )


def _ends_twice(file: RandomAccessFile) -> bool:
    """Whether the last archive's zip64 locator leads to the end of an earlier one, of its size."""
    last = file.size - _END_BYTES
    if last < _LOCATOR.size:
        return False
    signature, record = _LOCATOR.unpack(file.read(last - _LOCATOR.size, _LOCATOR.size))
    end = record + _ZIP64_END_BYTES + _LOCATOR.size
    return signature == b"PK\x06\x07" and end < last and file.read(end, 4) == _END


def _start_of(member: zipfile.ZipInfo) -> tuple[int, int]:
    """About where a member's own header lies, with all of a small member, or an array's header."""
    header = LOCAL_HEADER.size + len(member.filename) + 128
    size = member.compress_size if member.compress_size <= _SMALL_MEMBER else 1024
    return member.header_offset, member.header_offset + header + size


class Archive:
    """Reads only the directory, until a member is asked for."""

    def __init__(self, file: RandomAccessFile) -> None:
        self.file = file
        stream: Any = Cursor(file, "its zip directory", MAX_HEADER_BYTES)
        try:
            archive = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, ValueError, OSError, RuntimeError, struct.error) as error:
            if isinstance(error, FormatError) or getattr(error, "errno", None):
                raise
            if _ends_twice(file):  # which newer Pythons take for damage
                raise _several(file) from None
            raise corrupt(file, f"its zip directory is cut off or unreadable ({error})") from None
        members = archive.infolist()
        if len(members) > MAX_TENSORS:
            raise over_limit(file, "members", MAX_TENSORS)
        if min((member.header_offset for member in members), default=0) > 0:
            raise _several(file)
        self.comment = archive.comment
        end = file.size
        if file.read(end - len(self.comment) - _END_BYTES, 4) != _END:
            start = max(0, end - _TAIL_BYTES)
            end = start + file.read(start, end - start).rfind(_END) + _END_BYTES + len(self.comment)
        self.trailing = trailing(file, end)
        self.members: dict[str, zipfile.ZipInfo] = {}
        for member in members:
            if self.members.setdefault(member.filename, member) is not member:
                raise corrupt(file, f"it has two members called {quoted(member.filename)}")
        for one, other in pairwise(sorted(members, key=lambda member: member.header_offset)):
            if one.header_offset + LOCAL_HEADER.size + one.compress_size > other.header_offset:
                raise corrupt(file, f"{quoted(one.filename)} overlaps {quoted(other.filename)}")
        file.will_read(map(_start_of, members))
        self._scratch, self._scratch_size = Scratch(), 0
        self._spans: dict[str, RandomAccessFile] = {}
        self.unverified: list[Callable[[], Damage | None]] = []  # of members in use

    def byte_range(self, name: str) -> RandomAccessFile:
        if name not in self._spans:
            if name not in self.members:
                raise corrupt(self.file, f"its member {quoted(name)} is missing")
            span = self._spans[name] = self._locate(self.members[name])
            if isinstance(span, FileSlice):  # the others are tested as they are unpacked
                if span.size <= _SMALL_MEMBER or self.file.size <= _SMALL_FILE:
                    self._tested(name, span.read(0, span.size))
                elif self.members[name].CRC:
                    self.unverified.append(_crc_test(span, self.members[name]))
        return self._spans[name]

    def content(self, name: str) -> bytes:
        """A whole member, once it has passed its checksum."""
        span = self.byte_range(name)
        return self._tested(name, span.head(span.size))

    def _tested(self, name: str, content: AnyBytes) -> AnyBytes:
        crc = self.members[name].CRC
        if crc and zlib.crc32(content) != crc:  # torch can be told to leave them 0
            raise corrupt(self.file, f"{quoted(name)} fails its checksum")
        return content

    def _locate(self, member: zipfile.ZipInfo) -> RandomAccessFile:
        file, name, size = self.file, member.filename, member.file_size
        if not 0 <= member.header_offset <= file.size - LOCAL_HEADER.size:
            raise corrupt(file, f"{quoted(name)} starts outside the file")
        mark, *lengths = LOCAL_HEADER.unpack(file.read(member.header_offset, LOCAL_HEADER.size))
        if mark != b"PK\x03\x04":
            raise corrupt(file, f"{quoted(name)} is not where its zip directory says")
        start = member.header_offset + LOCAL_HEADER.size + sum(lengths)
        packed = FileSlice(file, start, member.compress_size)
        if start + packed.size > file.size:
            raise truncated(file, quoted(name), start + packed.size)
        stored = member.compress_type == zipfile.ZIP_STORED
        if member.flag_bits & _ENCRYPTED or not (
            stored or member.compress_type == zipfile.ZIP_DEFLATED
        ):
            raise FormatError(
                f"{file.name} has {quoted(name)} encrypted, or compressed by a method other than "
                "deflate. Unzip it, and zip it again with the usual settings."
            )
        if size != packed.size if stored else size > _BEST_RATIO * packed.size:
            raise corrupt(
                file, f"{quoted(name)} claims {size} bytes, but is stored in {packed.size}"
            )
        if stored:
            return packed
        place, self._scratch_size = self._scratch_size, self._scratch_size + size
        return Deflated(packed, size, member.CRC, name, self._scratch, place)


def metadata_in(archive: Archive, member: str, otherwise: bytes = b"{}") -> dict[str, str]:
    """The JSON of that member, if the archive has it."""
    text = otherwise
    if member in archive.members:
        if archive.byte_range(member).size > (
            limit := min(MAX_HEADER_BYTES, 100 * archive.file.size)
        ):
            raise over_limit(archive.file, "bytes of metadata", limit)
        text = archive.content(member)
    try:
        metadata = json.loads(text)
    except (ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict) or not all(type(v) is str for v in metadata.values()):
        raise corrupt(archive.file, "its metadata is not a map of strings to strings")
    return metadata


def aligned_member(name: str, position: int) -> zipfile.ZipInfo:
    """A member whose values can be mapped, with the fixed date that ZipInfo has by default."""
    info = zipfile.ZipInfo(name)
    start = position + LOCAL_HEADER.size + len(name.encode()) + _ZIP64_FIELD_BYTES + 6
    padding = -start % ALIGNMENT
    info.extra = struct.pack("<3H", _PADDING_FIELD, 2 + padding, ALIGNMENT) + bytes(padding)
    return info

"""Where the members of a zip archive lie. npz and torch files are such archives."""

import struct
import zipfile
from itertools import pairwise
from typing import Any

from float_array._runtime.text import quoted
from float_array.checkpoints.formats.cursor import Cursor
from float_array.checkpoints.formats.limits import MAX_HEADER_BYTES, MAX_TENSORS
from float_array.checkpoints.formats.problems import corrupt, cut_short, over_limit
from float_array.checkpoints.formats.spans import Deflated, Scratch, Span, Stored
from float_array.chunks.files import OpenFile
from float_array.errors import FormatError

# What stands before each member: a signature, and at its end the lengths of two more fields.
LOCAL_HEADER = struct.Struct("<4s22xHH")

_ENCRYPTED = 1
_BEST_RATIO = 1032  # of deflate


class Archive:
    """Reads only the directory, until a member is asked for."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        stream: Any = Cursor(file, "its zip directory", MAX_HEADER_BYTES)
        try:
            archive = zipfile.ZipFile(stream)
        except (zipfile.BadZipFile, ValueError, OSError, RuntimeError, struct.error) as error:
            if isinstance(error, FormatError) or getattr(error, "errno", None):
                raise
            raise corrupt(file, f"its zip directory is cut off or unreadable ({error})") from None
        members = archive.infolist()
        if len(members) > MAX_TENSORS:
            raise over_limit(file, "members", MAX_TENSORS)
        self.comment = archive.comment
        self.members: dict[str, zipfile.ZipInfo] = {}
        for member in members:
            if self.members.setdefault(member.filename, member) is not member:
                raise corrupt(file, f"it has two members called {quoted(member.filename)}")
        for one, other in pairwise(sorted(members, key=lambda member: member.header_offset)):
            if one.header_offset + LOCAL_HEADER.size + one.compress_size > other.header_offset:
                raise corrupt(file, f"{quoted(one.filename)} overlaps {quoted(other.filename)}")
        self._scratch, self._scratch_size = Scratch(), 0
        self._spans: dict[str, Span] = {}

    def span(self, name: str) -> Span:
        if name not in self._spans:
            if name not in self.members:
                raise corrupt(self.file, f"its member {quoted(name)} is missing")
            self._spans[name] = self._locate(self.members[name])
        return self._spans[name]

    def _locate(self, member: zipfile.ZipInfo) -> Span:
        file, name, size = self.file, quoted(member.filename), member.file_size
        if not 0 <= member.header_offset <= file.size - LOCAL_HEADER.size:
            raise corrupt(file, f"{name} starts outside the file")
        mark, *lengths = LOCAL_HEADER.unpack(file.read(member.header_offset, LOCAL_HEADER.size))
        if mark != b"PK\x03\x04":
            raise corrupt(file, f"{name} is not where its zip directory says")
        start = member.header_offset + LOCAL_HEADER.size + sum(lengths)
        packed = Stored(file, start, member.compress_size)
        if start + packed.size > file.size:
            raise cut_short(file, name, start + packed.size)
        stored = member.compress_type == zipfile.ZIP_STORED
        if member.flag_bits & _ENCRYPTED or not (
            stored or member.compress_type == zipfile.ZIP_DEFLATED
        ):
            raise FormatError(
                f"{file.name} has {name} encrypted, or compressed by a method other than deflate. "
                "Unzip it, and zip it again with the usual settings."
            )
        if size != packed.size if stored else size > _BEST_RATIO * packed.size:
            raise corrupt(file, f"{name} claims {size} bytes, but is stored in {packed.size}")
        if stored:
            return packed
        place, self._scratch_size = self._scratch_size, self._scratch_size + size
        return Deflated(packed, size, member.CRC, member.filename, self._scratch, place)

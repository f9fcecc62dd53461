"""What the publisher of a channel in memory tells its followers. It lies in shared memory too."""

import json
import os
import struct
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from float_array._runtime.cancel_scope import check_cancelled
from float_array.errors import PendingError
from float_array.storage.shm.proc_fd import ProcFd
from float_array.system.files import read_at, write_at

_HEAD = struct.Struct("<II")  # the length and the checksum of the text


class VersionEntry(NamedTuple):
    number: int
    pin: str | None
    segment: ProcFd
    token: str  # differs when the number is used again


class Manifest(NamedTuple):
    versions: list[VersionEntry]  # oldest first
    inodes: list[int]  # of the segments that may be filled again
    closed: bool = False

    def write(self, fd: int) -> None:
        text = json.dumps(self).encode()
        write_at(fd, memoryview(_HEAD.pack(len(text), zlib.crc32(text)) + text), 0)

    @classmethod
    def read(cls, fd: int, is_alive: Callable[[], bool]) -> "Manifest":
        """Takes no lock, which could hold the publisher back: it reads again after a torn read."""
        was_alive = True
        while True:
            content = read_at(fd, os.fstat(fd).st_size, 0)
            length, checksum = _HEAD.unpack_from(content)
            text = content[_HEAD.size : _HEAD.size + length]
            if zlib.crc32(text) == checksum:
                versions, inodes, closed = json.loads(text)
                notices = [
                    VersionEntry(n, pin, ProcFd(*at), token) for n, pin, at, token in versions
                ]
                return cls(notices, inodes, closed)
            if not was_alive:
                raise PendingError("The channel's publisher died in the middle of a publish.")
            was_alive = is_alive()
            check_cancelled()
            time.sleep(0)

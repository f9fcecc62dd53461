"""How the publisher of an in-memory channel tells its followers which versions exist.

The list of versions is a manifest in shared memory. A pipe wakes the followers when it changes.
"""

import json
import os
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.event_loops import readable
from float_array.errors import PendingError
from float_array.storage.mmap import Descriptor, ProcFd
from float_array.system import read_at, write_at
from float_array.system.shm.channels import EdgeWatcher, nonblocking_pipe

_HEADER = struct.Struct("<II")  # the length and the checksum of the manifest's JSON text

# The pipe closes when the publisher dies, which wakes the followers. But a child that was forked by
# C code may hold the pipe open, so followers also wake at this interval.
_MAX_WAIT_SECONDS = 1.0


class VersionEntry(NamedTuple):
    """One version in the manifest of an in-memory channel."""

    number: int
    pin: str | None
    segment: ProcFd
    token: str  # random, to tell apart two versions that had the same number


class Manifest(NamedTuple):
    """The list of an in-memory channel's versions, which its publisher writes for the followers."""

    versions: list[VersionEntry]  # oldest first
    spare_inodes: list[int]  # the segments that hold no version now, but may be refilled
    keep: int | None
    closed: bool = False

    def write(self, fd: int) -> None:
        text = json.dumps(self).encode()
        write_at(fd, memoryview(_HEADER.pack(len(text), zlib.crc32(text)) + text), 0)

    @classmethod
    def read(cls, fd: int, is_publisher_alive: Callable[[], bool]) -> "Manifest":
        """Read the manifest, and retry while its checksum shows that it is being rewritten.

        A lock would avoid the retries, but a stalled follower could then block the publisher.
        """
        was_alive = True
        while True:
            content = read_at(fd, os.fstat(fd).st_size, 0)
            length, checksum = _HEADER.unpack_from(content)
            text = content[_HEADER.size : _HEADER.size + length]
            if zlib.crc32(text) == checksum:
                versions, spare_inodes, keep, closed = json.loads(text)
                entries = [VersionEntry(n, pin, ProcFd(*at), id_) for n, pin, at, id_ in versions]
                return cls(entries, spare_inodes, keep, closed)
            if not was_alive:
                raise PendingError("The channel's publisher died in the middle of a publish.")
            was_alive = is_publisher_alive()
            check_cancelled()
            time.sleep(0)


class Notifier:
    """The pipe with which a publisher wakes all its followers.

    Followers watch the pipe for writes and never read it. The publisher removes its previous byte
    before it writes a new one, so the pipe never fills up and no follower can block the publisher.
    """

    def __init__(self) -> None:
        ends = nonblocking_pipe()
        self.read_end, self._write_end = (Descriptor(fd).close_in_children() for fd in ends)

    def notify(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.read_end.fd, 1)
        os.write(self._write_end.fd, b".")


class NotifierWatch:
    """Lets a follower of an in-memory channel sleep until the publisher signals through a pipe."""

    def __init__(self, pipe: Descriptor) -> None:
        self._pipe, self._edges = pipe, EdgeWatcher(pipe.fd)

    def wait(self, seconds: float) -> None:
        self._edges.wait(min(seconds, _MAX_WAIT_SECONDS))

    async def wait_async(self, seconds: float) -> None:
        await readable(self._edges.fd, min(seconds, _MAX_WAIT_SECONDS))
        self._edges.wait(0)

"""Open files."""

import os
import stat
from contextlib import suppress
from typing import Any

from float_array._runtime.text import printable, quoted
from float_array.errors import FormatError
from float_array.kernels.dtypes import NDArray
from float_array.storage.addresses import Address
from float_array.storage.bytes import Bytes
from float_array.storage.mapping import Descriptor, map_bytes


class OpenFile(Bytes):
    """One version of a file: it stays open, whatever later happens to its name."""

    def __init__(self, descriptor: Descriptor, path: str, mmap: bool) -> None:
        self.descriptor = descriptor
        self.path = path
        self.name = printable(path)
        self.size, self.version = descriptor.status.st_size, version_of(descriptor.status)
        self.mmap = mmap
        self._mapped: NDArray | None = None

    @classmethod
    def open(cls, path: str | os.PathLike[str], mmap: bool = True) -> "OpenFile":
        # Not blocking, since opening a named pipe would wait for a writer.
        file = cls(Descriptor(os.open(path, os.O_RDONLY | os.O_NONBLOCK)), os.fspath(path), mmap)
        if not stat.S_ISREG(file.descriptor.status.st_mode):
            raise FormatError(f"{file.name} is not a regular file. Copy its content to one first.")
        return file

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

    def travels(self) -> bool:
        try:
            return os.path.samestat(os.stat(self.path), self.descriptor.status)
        except OSError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the same version of the file, or raises."""
        place = os.path.realpath(self.path), os.uname().nodename, Address.of(self.descriptor)
        return _reopen, (*place, self.descriptor.status.st_mtime_ns)

    def mapped(self) -> NDArray | None:
        if self._mapped is None and self.mmap and self.size:
            if os.fstat(self.descriptor.fd).st_size < self.size:
                raise self._shrunk("its end")
            self._mapped = map_bytes(self.descriptor.fd, self.size, self.descriptor)
        return self._mapped

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        while out:
            count = os.preadv(self.descriptor.fd, (out,), offset)
            if count == len(out):
                return
            if not count:
                raise self._shrunk(quoted(what) if what else f"byte {offset + len(out)}")
            out, offset = out[count:], offset + count

    def _shrunk(self, what: str) -> FormatError:
        return FormatError(
            f"{self.name} was cut short in place after it was opened, so {what} is gone. "
            "Load it again; materialize() guards against programs that rewrite files in place."
        )


def version_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def write_bytes(fd: int, buffer: memoryview, offset: int) -> None:
    while buffer:
        count = os.pwrite(fd, buffer, offset)
        buffer, offset = buffer[count:], offset + count


def _reopen(path: str, host: str, address: Address, modified: int) -> OpenFile:
    here = host == os.uname().nodename  # some mounts number inodes anew on each host
    file = None
    with suppress(OSError):  # the sender's descriptor outlives the file's name
        file = OpenFile(address.open(os.O_RDONLY), path, mmap=False) if here else None
    try:
        file = file or OpenFile.open(path, mmap=False)
    except FileNotFoundError as error:
        error.add_note(f"A worker on {os.uname().nodename} needs this file, at the same path.")
        raise
    status = file.descriptor.status
    moved = here and status.st_ino != address.inode
    if moved or (status.st_size, status.st_mtime_ns) != (address.size, modified):
        raise FormatError(
            f"{printable(path)} is no longer the file that was loaded, so a worker cannot read it. "
            "Load it again."
        )
    return file

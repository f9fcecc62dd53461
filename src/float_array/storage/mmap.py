"""File descriptors that close themselves, and read-only memory maps of their contents.

`ProcFd` lets another process open such a descriptor, and so map the same file.
"""

import mmap
import os
import weakref
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from float_array._runtime.process_hooks import after_fork
from float_array.base.dtypes import NDArray
from float_array.kernels.memory import Memory, address_of
from float_array.system import max_open_files
from float_array.system.shm import (
    MAPS_READ_ONLY,
    descriptor_path,
    identify_path,
    is_page_writable,
    map_copy_on_write,
    map_for_reading,
    open_path,
    unmap,
)

_BYTE = np.dtype(np.uint8)


class Descriptor:
    """A file descriptor that is closed when this object is garbage collected."""

    fd = -1  # the value after closing
    lock: object = None  # a result of `lock_shared`, which the mappings from `map_range` hold too

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._status: os.stat_result | None = None

    @classmethod
    def open(cls, handle: "ProcFd", flags: int = os.O_RDONLY) -> Self:
        """Open a file that another process holds open, or raise OSError if it is gone or denied."""
        if handle.is_current():
            descriptor = cls(open_path(handle.path, flags))
            if handle.is_current(descriptor.fd):
                return descriptor
        raise OSError(f"{handle.path} cannot be opened from process {os.getpid()}.")

    @property
    def status(self) -> os.stat_result:
        """Return the result of `os.fstat`, which is cached at the first use."""
        if self._status is None:  # cached_property has a lock, which a fork could leave held
            self._status = os.fstat(self.fd)
        return self._status

    def map_range(self, start: int, stop: int) -> NDArray:
        """Return a byte range of the file as a writable, copy-on-write array."""
        skipped = start % mmap.ALLOCATIONGRANULARITY
        size = stop - start + skipped
        memory = _owning(map_copy_on_write(self.fd, size, start - skipped), size, self.lock, False)
        return memory.array((size,), _BYTE, writable=True)[skipped:]

    def close_in_children(self, close: bool = True) -> Self:
        """Close the descriptor in each forked child, so that no child holds its file or lock."""
        (_closed_in_children.add if close else _closed_in_children.discard)(self)
        return self

    def close(self, _close: Any = os.close) -> None:  # bound early, for interpreter exit
        fd = self.fd
        try:
            del self.fd  # succeeds in only one thread, so the descriptor is never closed twice
        except AttributeError:
            return
        _close(fd)

    __del__ = close


_closed_in_children: weakref.WeakSet[Descriptor] = weakref.WeakSet()


@after_fork
def _close_in_child() -> None:
    for descriptor in list(_closed_in_children):
        descriptor.close()


def descriptor_budget() -> int:
    """Return how many file descriptors any one of the library's caches may keep open."""
    return max(1, min(1024, (max_open_files() or 4096) // 4))


class Backing(Protocol):
    """The file or shared-memory segment that a memory map was made from."""

    def descriptor(self) -> Descriptor | None:
        """Return a descriptor with which another process can map it too, or None if closed."""


class Mapped(Memory):
    """A memory map of a file or shared-memory segment. With an `origin`, it starts at byte 0."""

    __slots__ = ("origin",)
    origin: Backing | None


def _owning(address: int, size: int, lock: object, frozen: bool) -> Mapped:
    """Return the base object of a new mapping, which removes the mapping when it is dropped."""
    memory = Mapped(address, lock, frozen)
    memory.origin = None
    weakref.finalize(memory, unmap, address, size).atexit = False
    return memory


def map_bytes(fd: int, size: int, origin: Backing | None, lock: object = None) -> NDArray:
    """Memory-map the first `size` bytes of a file, and hold `lock`, until the last view is dropped.

    No write to the mapping can change the file. On Linux and macOS it is copy-on-write, so a
    library that ignores the read-only flag does not crash. On Windows it is write-protected.
    """
    memory = _owning(map_for_reading(fd, size), size, lock, True)
    memory.origin = origin
    return memory.array((size,), _BYTE)


def is_write_protected(values: NDArray) -> bool:
    """Return whether a write that ignored the array's read-only flag would crash the process."""
    owner: Any = values
    while isinstance(owner, np.ndarray | memoryview | Memory):
        if isinstance(owner, Mapped):
            return MAPS_READ_ONLY and not is_page_writable(owner.address)
        if isinstance(owner, Memory):
            owner = owner.owner
        elif owner.flags.writeable if isinstance(owner, np.ndarray) else not owner.readonly:
            return False
        else:
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    is_writable = is_page_writable(address_of(values))
    return isinstance(owner, mmap.mmap) if is_writable is None else not is_writable


class ProcFd(NamedTuple):
    """A reference with which one process opens a file that another process has open.

    On Linux the path is like /proc/123/fd/4, and elsewhere only `open_path` understands it.
    Descriptor numbers are reused as soon as they are closed, so the path alone could lead to a
    different file. The device and the inode detect that. The path may also be a file's absolute
    path, which can be replaced in the same way.
    """

    path: str
    device: int
    inode: int
    size: int

    @classmethod
    def of(cls, descriptor: Descriptor, status: os.stat_result | None = None) -> "ProcFd":
        """Return a picklable reference with which other processes can open the same file.

        It is valid while `descriptor` stays open in this process.
        """
        status = status or descriptor.status
        path = descriptor_path(descriptor.fd)
        return cls(path, status.st_dev, status.st_ino, status.st_size)

    def is_current(self, fd: int | None = None) -> bool:
        """Return whether the path, or `fd` if given, still has the recorded device and inode."""
        try:
            if fd is None:
                return identify_path(self.path) == (self.device, self.inode)
            status = os.fstat(fd)
        except OSError:
            return False
        return (status.st_dev, status.st_ino) == (self.device, self.inode)

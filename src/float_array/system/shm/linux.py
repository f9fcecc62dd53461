"""Memory mappings and shared memory on Linux."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import resource
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from float_array.system.posix import open_file, try_lock, unlock
from float_array.system.shm.posix import *  # noqa: F403
from float_array.system.shm.posix import FIXED_ADDRESS, libc, map_file

if TYPE_CHECKING:  # `import float_array` does not import socket, which is slow
    import socket

HAS_MEMORY_CHANNELS = True
# Whether a process can open the file descriptors of another. See `descriptor_path`.
SHARES_DESCRIPTORS = os.path.isdir("/proc/self/fd")

# Without MAP_NORESERVE, Linux refuses a private mapping that is larger than memory.
_PRIVATE = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
# MADV_POPULATE_WRITE. It fails where a write would fault, and changes no value.
_POPULATE_WRITE = 23
_CLOSE_ON_EXEC = 1
_PAGES_PER_READ = 1 << 16


def map_for_reading(fd: int, size: int) -> int:
    """Map the first `size` bytes of a file so that no write reaches it, and return the address."""
    return map_file(None, fd, size, _PRIVATE)


def map_copy_on_write(fd: int, size: int, offset: int) -> int:
    """Map `size` bytes of a file so that writes stay in this process, and return the address.

    `offset` must be a multiple of `mmap.ALLOCATIONGRANULARITY`.
    """
    return map_file(None, fd, size, _PRIVATE, offset)


def map_shared(fd: int, size: int) -> int:
    """Map the first `size` bytes of a file so that writes reach it, and return the address."""
    return map_file(None, fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)


def make_private(address: int, fd: int, size: int) -> None:
    """In a forked child, replace a mapping from `map_shared` with a copy-on-write mapping."""
    map_file(address, fd, size, _PRIVATE | FIXED_ADDRESS)


def is_page_writable(address: int) -> bool | None:
    """Return whether a write at `address` would succeed, or None if the system cannot tell."""
    return _populate_for_write(address) if _can_probe_pages() else None


def _populate_for_write(address: int) -> bool:
    return not libc().madvise(address // mmap.PAGESIZE * mmap.PAGESIZE, 1, _POPULATE_WRITE)


@cache
def _can_probe_pages() -> bool:
    probe = np.zeros(1)
    return _populate_for_write(probe.ctypes.data)


def has_private_pages(address: int, size: int) -> bool:
    """Return whether a mapping may differ from its file, as after a write to a private page."""
    first, count = address // mmap.PAGESIZE, -(-size // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            for page in range(first, first + count, _PAGES_PER_READ):
                wanted = 8 * min(_PAGES_PER_READ, first + count - page)
                entries = os.pread(table.fileno(), wanted, 8 * page)
                # The top three bits of an entry mean present, swapped and file-backed.
                flags = np.frombuffer(entries, np.uint64) >> 61
                if len(entries) < wanted or ((flags == 0b100) | (flags == 0b010)).any():
                    return True
    except OSError:
        return True
    return False


def page_fault_mark() -> tuple[int, int] | None:
    """Return a value that changes with each page fault of this process, or None if there is none.

    The first write to a page of a copy-on-write mapping is a fault. So `has_private_pages`, which
    is slow, cannot have a new answer while this value stays the same.
    """
    usage = resource.getrusage(resource.RUSAGE_SELF)
    faults = usage.ru_minflt + usage.ru_majflt  # a sandbox may report 0
    return (os.getpid(), faults) if faults else None


def create_memory_file() -> int | None:
    """Create an empty file in memory that is deleted on closing, or return None if impossible."""
    # This calls libc because a Python that was built for an old glibc lacks os.memfd_create.
    if not hasattr(libc(), "memfd_create"):
        return None
    fd: int = libc().memfd_create(b"float-array", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "shared memory")
    return fd


def create_memory_path() -> str | None:
    """Create a memory file that stays open, and return its path in this process, or else None."""
    fd = create_memory_file()
    return None if fd is None else f"/proc/self/fd/{fd}"


def descriptor_path(fd: int) -> str:
    """Return a path with which any process of this user can open the file behind `fd`.

    Only `open_path` and `identify_path` are certain to understand it.
    """
    return f"/proc/{os.getpid()}/fd/{fd}"


def open_path(path: str, flags: int) -> int:
    """Open a result of `descriptor_path`, or an absolute path.

    The new descriptor may share its file position with the original one.
    """
    return open_file(path, flags)


def identify_path(path: str) -> tuple[int, int]:
    """Return the device and inode of the file that `open_path` would open, or raise OSError."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def reopen(fd: int) -> int:
    """Return another descriptor for reading the same file, which shares no lock with `fd`."""
    return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)


def lock_shared(fd: int) -> object:
    """Take a reader's lock on a file, which the system releases if this process dies.

    The lock is held for as long as the returned object exists. If the result is None, it is instead
    held by `fd`, by its duplicates in all processes, and by their mappings.
    """
    fcntl.flock(fd, fcntl.LOCK_SH)  # `has_shared_locks` holds its lock for only an instant
    return None


def has_shared_locks(fd: int) -> bool:
    """Return whether any process holds a `lock_shared` on a file. `fd` must not hold one."""
    if not try_lock(fd):
        return True
    unlock(fd)
    return False


def listen_locally() -> socket.socket:
    """Listen for connections from this machine, at a new address. Other users may connect too."""
    import socket

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(b"\0float-array-" + os.urandom(8).hex().encode())  # abstract, so it has no file
    listener.listen(socket.SOMAXCONN)
    return listener


def send_descriptor(connection: socket.socket, fd: int) -> None:
    """Send a duplicate of a file descriptor over a local socket.

    Where the duplicate holds no lock of `fd`, this blocks until the peer has closed the connection.
    So the peer can take a lock of its own before the sender's lock is released.
    """
    import socket

    socket.send_fds(connection, [b"."], [fd])

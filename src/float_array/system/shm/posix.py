"""The mappings and shared memory that Linux and macOS have in common."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `import float_array` does not import socket, which is slow
    import socket

MAPS_READ_ONLY = False  # whether a write to a mapping from `map_for_reading` is a crash
# Two byte ranges share one copy-on-write mapping if at most this many bytes are between them.
MAX_MAPPED_GAP = math.inf

FIXED_ADDRESS = 0x10  # MAP_FIXED, which the mmap module lacks


@cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


def map_file(wanted: int | None, fd: int, size: int, flags: int, offset: int = 0) -> int:
    """Map a file for reading and writing, and return the address.

    This calls libc because Python's `mmap.mmap` keeps a file descriptor open for each mapping.
    """
    address: int = libc().mmap(wanted, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, f"{os.strerror(code)} while mapping {size} bytes")
    return address


def unmap(address: int, size: int) -> None:
    """Remove a mapping that `map_for_reading`, `map_copy_on_write` or `map_shared` made."""
    libc().munmap(address, size)


def reserve_addresses(size: int) -> Any:
    """Return a buffer that takes no memory, for computing addresses. It must not be read."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)


def set_size(fd: int, size: int) -> None:
    """Extend an open file with zeros, without writing them."""
    os.ftruncate(fd, size)


def may_be_segment(status: os.stat_result) -> bool:
    """Return False if a file is certainly not a shared-memory segment."""
    return not status.st_nlink


def create_ticket() -> int:
    """Return a file descriptor from which all processes together can read exactly one byte.

    Reading from it never blocks.
    """
    reading, writing = os.pipe()
    try:
        os.set_blocking(reading, False)
        os.write(writing, b"\0")
    finally:
        os.close(writing)
    return reading


def connect_locally(address: Any) -> socket.socket:
    """Connect to the address of a socket that `listen_locally` returned in any process."""
    import socket

    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except BaseException:
        connection.close()
        raise
    return connection


def receive_descriptor(connection: socket.socket) -> int | None:
    """Receive a file descriptor from a local socket. Return None if the peer sent none."""
    import socket

    _, fds, _, _ = socket.recv_fds(connection, 1, 1)
    if not fds:
        return None
    os.set_inheritable(fds[0], False)
    return fds[0]

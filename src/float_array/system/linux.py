"""The system calls of Linux."""

import ctypes
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from float_array.system import posix
from float_array.system.posix import *  # noqa: F403

CORES = len(os.sched_getaffinity(0))

_NETWORK_DISK = re.compile(r"nfs|cifs|smb|fuse|9p|virtiofs|ceph|lustre|gpfs|beegfs|weka|panfs|afs")
_BUCKET_MOUNT = re.compile(r"fuse\b.*(gcsfuse|mountpoint-s3|s3fs|goofys|geesefs|blobfuse|rclone)")


def read_into_at(fd: int, out: memoryview, offset: int) -> int:
    """Read into `out` from `offset`, and return the number of bytes read, which may be fewer."""
    return os.preadv(fd, (out,), offset)


def start_writeback(fd: int, offset: int, count: int) -> None:
    """Ask the system to start writing a byte range to disk, where it has a call for that."""
    with suppress(OSError):  # this starts writing dirty pages, and leaves them in the cache
        os.posix_fadvise(fd, offset, count, os.POSIX_FADV_DONTNEED)


def sync_file(fd: int) -> None:
    """Block until the contents of a file would survive a power failure."""
    os.fsync(fd)


def sync_folder(path: str) -> None:
    """Block until the names in a folder would survive a power failure."""
    posix.sync_folder_with(os.fsync, path)


def large_temp_folder() -> str | None:
    """Return a folder on a disk for temporary files, if the usual one may be in memory."""
    return "/var/tmp" if os.access("/var/tmp", os.W_OK) else None


def send_from_file(socket_fd: int, file_fd: int, offset: int, count: int) -> int:
    """Send up to `count` bytes of a file to a non-blocking socket, and return how many were sent.

    The result is 0 if the socket is full, or if the system cannot do this. The socket refers to the
    file's pages, so a later write to the file can change bytes that the peer has not read yet.
    """
    try:
        return os.sendfile(socket_fd, file_fd, offset, count)
    except OSError:  # an ordinary write reports a real failure
        return 0


def _mount_of(device: int) -> str:
    """Return the type and source of a device's mount in the Linux mount table, or "" if unknown."""
    try:
        table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    except OSError:
        return ""
    row = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+ \S*)"
    return found[1] if (found := re.search(row, table, re.MULTILINE)) else ""


def is_network_disk(device: int, path: str) -> bool:
    """Return whether another machine could delete the file `path` while it is open here.

    `device` is the file's `st_dev`.
    """
    return bool(_NETWORK_DISK.match(_mount_of(device)))


def is_bucket_mount(device: int) -> bool:
    """Return whether the device is a mounted bucket, where files must be written in order.

    Such a mount also uploads a file again each time that it is synced.
    """
    return os.major(device) == 0 and bool(_BUCKET_MOUNT.match(_mount_of(device)))


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def trim_heap() -> None:
    """Return freed heap memory to the system. glibc otherwise keeps some for every thread."""
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def keep_freed_blocks() -> None:
    """Make glibc reuse freed allocations of up to 16 MiB, instead of unmapping each one.

    glibc raises its mmap threshold to the size of the largest mapped block that has been freed
    (see mallopt(3)), so this allocates and frees one. It touches no page, and makes a fused
    expression a third faster. Calling `mallopt` would switch that adjustment off for the whole
    process, and would override the user's own setting.
    """
    np.empty(16 << 20, np.uint8)

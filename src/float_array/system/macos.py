"""The system calls of macOS. `linux` states the contract of each function.

This file uses only calls that POSIX or Apple document, so other POSIX systems use it too.
"""

import errno
import fcntl
import os

from float_array.system import posix
from float_array.system.posix import *  # noqa: F403

CORES = os.cpu_count() or 1

_network_disks: dict[int, bool] = {}  # by device


def read_into_at(fd: int, out: memoryview, offset: int) -> int:
    return os.preadv(fd, (out[: posix.BYTES_PER_CALL],), offset)


def start_writeback(fd: int, offset: int, count: int) -> None:
    """Do nothing: macOS has no such call."""


def sync_file(fd: int) -> None:
    """Sync with F_FULLFSYNC, because `fsync` leaves the data in the drive's own cache."""
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    except OSError as error:
        # File systems without the call, such as SMB and FUSE ones, refuse it with various errors.
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
    os.fsync(fd)


def sync_folder(path: str) -> None:
    posix.sync_folder_with(sync_file, path)


def large_temp_folder() -> str | None:
    return None


def send_from_file(socket_fd: int, file_fd: int, offset: int, count: int) -> int:
    return 0


def is_network_disk(device: int, path: str) -> bool:
    """Ask `df -l`, which prints a row only for a local file system. Python lacks `statfs`."""
    import subprocess

    if device not in _network_disks:
        table = subprocess.run(
            ["/bin/df", "-Pl", os.path.abspath(path)], capture_output=True
        ).stdout
        if not os.path.exists(path):
            return True  # the safe answer
        _network_disks[device] = len(table.splitlines()) < 2
    return _network_disks[device]


def is_bucket_mount(device: int) -> bool:
    return False


def trim_heap() -> None:
    """Do nothing: the allocator returns freed pages by itself."""


def keep_freed_blocks() -> None:
    """Do nothing: the allocator already caches large blocks."""

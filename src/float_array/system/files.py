"""Positional reads and writes, syncing, locking and ownership of open files."""

import errno
import fcntl
import os
import resource
import stat
from contextlib import suppress

# Flags for `os.open`. NONBLOCKING keeps the call from waiting if the path is a named pipe.
NONBLOCKING = os.O_NONBLOCK
DIRECTORY = os.O_DIRECTORY
SYNCED_WRITES = os.O_DSYNC


def read_at(fd: int, count: int, offset: int) -> bytes:
    """Read up to `count` bytes at `offset`, without moving the file position."""
    return os.pread(fd, count, offset)


def read_into_at(fd: int, out: memoryview, offset: int) -> int:
    """Read into `out` from `offset`, and return the number of bytes read, which may be fewer."""
    return os.preadv(fd, (out,), offset)


def write_at(fd: int, content: bytes | memoryview, offset: int) -> None:
    """Write all of `content` at `offset`, without moving the file position."""
    while content:
        count = os.pwrite(fd, content, offset)
        content, offset = content[count:], offset + count


def copy_contents(source: int, target: int, size: int) -> None:
    """Append the first `size` bytes of one open file to another, inside the kernel."""
    done = 0
    while done < size:
        done += os.sendfile(target, source, done, size - done)


def start_writeback(fd: int, offset: int, count: int) -> None:
    """Ask the system to start writing a byte range to disk, where it has a call for that."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):  # this starts writing dirty pages, and leaves them in the cache
            os.posix_fadvise(fd, offset, count, os.POSIX_FADV_DONTNEED)


def sync_file(fd: int) -> None:
    """Block until the contents of a file would survive a power failure."""
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync does not flush the disk's own cache
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def sync_folder(path: str) -> None:
    """Block until the names in a folder would survive a power failure."""
    fd = os.open(path, os.O_RDONLY | DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
            raise
    finally:
        os.close(fd)


def copy_permissions(status: os.stat_result, fd: int) -> None:
    """Give an open file the owner, group and mode in `status`, as far as that is permitted."""
    for owner in (status.st_uid, -1):  # only root may change the owner, so then try the group alone
        with suppress(OSError):
            os.fchown(fd, owner, status.st_gid)
            break
    with suppress(OSError):
        os.fchmod(fd, stat.S_IMODE(status.st_mode))


def try_lock(fd: int) -> bool:
    """Take an exclusive `flock` without blocking. Return False if another holder has a lock."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock_shared(fd: int) -> None:
    """Take a shared `flock`, and block while another holder has an exclusive one."""
    fcntl.flock(fd, fcntl.LOCK_SH)


def unlock(fd: int) -> None:
    """Release the `flock` of an open file, for every duplicate of the descriptor."""
    fcntl.flock(fd, fcntl.LOCK_UN)


def lock_unused_byte(fd: int) -> None:
    """Take a byte-range lock on a random byte far past the file's end, so that it blocks nobody.

    On NFS, holding any such lock keeps a write from being widened over other hosts' bytes.
    """
    position = (1 << 62) + int.from_bytes(os.urandom(7))
    fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, position)


def max_open_files() -> int | None:
    """Return how many files this process may have open, or None if there is no limit."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if soft_limit < 0 else soft_limit

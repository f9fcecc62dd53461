"""The calls that Linux and macOS share. `linux` and `macos` add those in which they differ."""

import errno
import fcntl
import mmap
import os
import resource
import stat
from collections.abc import Callable
from contextlib import suppress


def long_path(path: str) -> str:
    """Return a form of `path` that system calls accept even if it, or a path inside it, is long."""
    return path


def open_file(path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> int:
    """Open a file as `os.open` does. The file can be renamed or removed while it is open.

    Opening a named pipe for reading does not wait for a writer.
    """
    return os.open(path, flags | os.O_NONBLOCK if flags == os.O_RDONLY else flags, mode)


def open_for_synced_writes(path: str) -> int:
    """Open an existing file so that each write blocks until it has reached the disk."""
    return os.open(path, os.O_WRONLY | os.O_DSYNC)


def open_folder(path: str) -> int:
    """Open a folder, for `try_lock`."""
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY)


def rename(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """Atomically rename a file or folder. A file replaces `target`, if nobody has that open."""
    os.rename(source, target)


def replace_file(source: str, target: str) -> None:
    """Rename the file `source` to `target`, even if an older `target` is open or mapped."""
    os.replace(source, target)


def replaced_name(name: str) -> str | None:
    """Return the name of the file that `replace_file` has moved aside under `name`, if it has."""
    return None


def remove_file(path: str | os.PathLike[str]) -> None:
    """Remove a file, even if it is open or mapped."""
    os.unlink(path)


def is_writable(path: str) -> bool:
    """Return whether this process may write to an existing file."""
    return os.access(path, os.W_OK, effective_ids=True)


def read_at(fd: int, count: int, offset: int) -> bytes:
    """Read up to `count` bytes at `offset`, without moving the file position."""
    return os.pread(fd, count, offset)


def write_at(fd: int, content: bytes | memoryview, offset: int) -> None:
    """Write all of `content` at `offset`, without moving the file position."""
    while content:
        count = os.pwrite(fd, content, offset)
        content, offset = content[count:], offset + count


def sync_folder(path: str) -> None:
    """Block until the names in a folder would survive a power failure."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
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


def map_anonymous(size: int) -> mmap.mmap:
    """Allocate private memory that returns to the system when it is dropped, unlike malloc's."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def release_pages(mapping: mmap.mmap, start: int, count: int) -> None:
    """Drop pages of a shared mapping from this process. They stay in the page cache."""
    with suppress(OSError):  # locked pages cannot be dropped
        mapping.madvise(mmap.MADV_DONTNEED, start, count)


def hostname() -> str:
    """Return the name of this machine."""
    return os.uname().nodename


def on_fork(**hooks: Callable[[], object]) -> None:
    """Register functions to run around a fork. The keywords are those of `os.register_at_fork`."""
    os.register_at_fork(**hooks)


def process_exists(pid: int) -> bool:
    """Return whether a process with this ID is running on this machine."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True

"""The calls that Linux and macOS share. `linux` and `macos` add those in which they differ."""

import errno
import fcntl
import mmap
import os
import resource
import stat
from collections.abc import Callable
from contextlib import suppress

Permissions = os.stat_result

# Whether any user can make a symlink to a folder, and replace it atomically.
CAN_SWITCH_SYMLINKS = True
# How often the main thread must wake from a lock to run signal handlers. None if signals wake it.
SIGNAL_POLL_SECONDS: float | None = None
# The signals, other than Ctrl-C, with which another program asks this process to exit.
TERMINATION_SIGNALS: tuple[str, ...] = ("SIGTERM",)
CUDA_DRIVER = "libcuda.so.1"
# On macOS, a read or write of more than INT_MAX bytes fails with EINVAL.
BYTES_PER_CALL = 1 << 30


def long_path(path: str) -> str:
    """Return a form of `path` that system calls accept even if it, or a path inside it, is long."""
    return path


def real_path(path: str) -> str:
    """Return the absolute form of `path` with its symlinks resolved."""
    return os.path.realpath(path)


def is_plain_name(name: str) -> bool:
    """Return whether `name`, which has no "/", names an ordinary file inside its own folder."""
    return name not in ("", ".", "..") and "\0" not in name


def stat_file(path: str) -> os.stat_result:
    """Return the status of a file or folder, even while `replace_file` is replacing it."""
    return os.stat(path)


def list_folder(path: str) -> list[str]:
    """List a folder, with "/" after each subfolder, and without the files that were removed."""
    with os.scandir(path) as entries:  # only a symlink costs a stat call
        return [
            x.name + "/" * (os.path.isdir(x) if x.is_symlink() else x.is_dir()) for x in entries
        ]


def open_file(path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> int:
    """Open a file as `os.open` does. The file can be renamed or removed while it is open.

    Opening a named pipe for reading does not wait for a writer.
    """
    return os.open(path, flags | os.O_NONBLOCK if flags == os.O_RDONLY else flags, mode)


def reopen_for_reading(fd: int) -> int:
    """Return a new descriptor of an open file, which `read_at` can use without disturbing `fd`."""
    return os.dup(fd)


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


def tidy_folder(path: str) -> None:
    """Finish or undo the `replace_file` and `remove_file` calls in a folder that were killed."""


def remove_file(path: str | os.PathLike[str]) -> None:
    """Remove a file, even if it is open or mapped."""
    os.unlink(path)


def remove_folder(path: str) -> None:
    """Remove a folder of files as far as that is allowed, even if some are open or mapped."""
    import shutil  # slow to import

    shutil.rmtree(path, ignore_errors=True)


def is_writable(path: str) -> bool:
    """Return whether this process may write to an existing file."""
    return os.access(path, os.W_OK, effective_ids=True)


def read_at(fd: int, count: int, offset: int) -> bytes:
    """Read up to `count` bytes at `offset`. Only Windows moves the file position."""
    return os.pread(fd, count, offset)


def write_at(fd: int, content: bytes | memoryview, offset: int) -> None:
    """Write all of `content` at `offset`. Only Windows moves the file position."""
    while content:
        count = os.pwrite(fd, content[:BYTES_PER_CALL], offset)
        content, offset = content[count:], offset + count


def sync_folder_with(sync: Callable[[int], None], path: str) -> None:
    """Call `sync` on a descriptor of a folder."""
    fd = open_folder(path)
    try:
        sync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
            raise
    finally:
        os.close(fd)


def read_permissions(path: str) -> Permissions:
    """Return who may use a file, in a form for `copy_permissions`."""
    return os.stat(path)


def copy_permissions(status: Permissions, fd: int, path: str) -> None:
    """Give the new file `path`, which is open as `fd`, these permissions, as far as allowed."""
    for owner in (status.st_uid, -1):  # only root may change the owner, so then try the group alone
        with suppress(OSError):
            os.fchown(fd, owner, status.st_gid)
            break
    with suppress(OSError):
        os.fchmod(fd, stat.S_IMODE(status.st_mode))


def try_lock(fd: int) -> bool:
    """Lock a folder until `fd` is closed, without blocking. Return False if it is locked."""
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


def process_exists(pid: int, since: float) -> bool:
    """Return whether the process that had this ID at the time `since` may still be running.

    Only Windows, which reuses an ID within seconds, looks at the time.
    """
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True

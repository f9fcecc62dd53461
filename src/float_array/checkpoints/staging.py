"""Files written out of sight, made durable, and then put in place by a rename."""

import errno
import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from float_array._runtime.scope import stop_if_asked
from float_array.storage.mapping import Descriptor

_STAGE_NAME = re.compile(r"\.float-array-[0-9a-f]{8}\.partial")


def _open_folder(path: str) -> Descriptor:
    return Descriptor(os.open(path, os.O_RDONLY | os.O_DIRECTORY)).close_in_children()


def sync_folder(path: str) -> None:
    """Make the names in a folder durable."""
    folder = _open_folder(path)
    try:
        os.fsync(folder.fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
            raise


def sync_file(fd: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops short of the disk
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def make_folder(path: str) -> None:
    """Create a folder and its parents, durably."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        sync_folder(os.path.dirname(path))


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Keep other savers, in any process, from changing the names in a folder."""
    descriptor = _open_folder(folder)
    try:
        while not _try_lock(descriptor):  # a blocking flock would be deaf to Ctrl-C
            stop_if_asked()
            time.sleep(0.002)
        yield
    finally:
        with suppress(OSError):  # closing is not enough: a child forked just now may have a copy
            fcntl.flock(descriptor.fd, fcntl.LOCK_UN)
        descriptor.close()


def _try_lock(descriptor: Descriptor) -> bool:
    try:
        fcntl.flock(descriptor.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # a file system without locks still serves one saver at a time
        return not isinstance(error, BlockingIOError)
    return True


def check_replaceable(path: str) -> os.stat_result | None:
    """The status of the file at `path`, if any. Raises where a plain write would."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file, so it cannot be replaced", path)
    if not os.access(path, os.W_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return status


class Stage:
    """A hidden folder beside the destination, locked for as long as its saver lives.

    Opening one removes those whose lock is free: the debris of savers that were killed.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.tag = os.urandom(4).hex()
        self.path = os.path.join(folder, f".float-array-{self.tag}.partial")

    def __enter__(self) -> Self:
        make_folder(self.folder)
        with locked(self.folder):
            for name in filter(_STAGE_NAME.fullmatch, os.listdir(self.folder)):
                with suppress(OSError):
                    other = _open_folder(os.path.join(self.folder, name))
                    fcntl.flock(other.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(os.path.join(self.folder, name))
            try:
                os.mkdir(self.path)
            except OSError as error:
                raise OSError(error.errno, error.strerror, self.folder) from None
            self._lock = _open_folder(self.path)
            _try_lock(self._lock)
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock.fd >= 0:  # or this is a forked child, and the stage is its parent's
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()

    def staged(self, name: str) -> str:
        return os.path.join(self.path, name)

    def final(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def create(self, name: str, like: os.stat_result | None = None) -> Descriptor:
        """A new, empty file with the mode and owner of the one it will replace, or of `like`."""
        old = check_replaceable(self.final(name)) or like
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        file = Descriptor(os.open(self.staged(name), flags, 0o666 if old is None else 0o600))
        if old is not None:
            for owner in (old.st_uid, -1):  # only root may give a file away; the group may do
                with suppress(OSError):
                    os.fchown(file.fd, owner, old.st_gid)
                    break
            with suppress(OSError):
                os.fchmod(file.fd, stat.S_IMODE(old.st_mode))
        return file.close_in_children()

    def write(self, name: str, content: bytes, like: os.stat_result | None = None) -> None:
        file = self.create(name, like)
        with open(file.fd, "wb", closefd=False) as stream:
            stream.write(content)
        sync_file(file.fd)

    def publish(self, *names: str) -> None:
        """Put staged files in place, each atomically, and make that durable."""
        for name in names:
            os.replace(self.staged(name), self.final(name))
        sync_folder(self.folder)

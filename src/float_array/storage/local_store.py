"""Local folders. Files are written out of sight, made durable, and put in place by a rename."""

import errno
import os
import re
import stat
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Self

from float_array._runtime.messages import printable
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_file import LocalFile, version_of
from float_array.storage.local_locks import (
    check_lock,
    create_owned,
    host_lock,
    locked,
    owned_name,
    remove_abandoned,
    remove_owned,
)
from float_array.storage.mmap import Descriptor
from float_array.storage.store import Listing, Store, Transaction
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.system.files import copy_permissions, sync_file, sync_folder
from float_array.system.mounts import refresh_names
from float_array.system.process import hostname

# What says that a path leads to nothing, as against to something that cannot be read.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.ESTALE)
# In the hub's cache: a repository's own folder, or the blobs that several share.
_CACHE = re.compile(
    r"/(model|dataset|space|kernel)s--[^/]+/(blobs|snapshots)/|/blobs/([0-9a-f]{2})/\3[0-9a-f]{62}$"
)


def make_folder(path: str) -> None:
    """Create a folder and its parents, durably."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        sync_folder(os.path.dirname(path))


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


class LocalStore(Store):
    holds_runs = True

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        return LocalFile.open(path, mmap)

    def version(self, path: str) -> Hashable:
        try:
            return version_of(os.stat(path))
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno not in _ABSENT:
                raise
            return None

    def names(self, folder: str) -> list[str] | None:
        try:
            with os.scandir(folder) as entries:  # only a link takes a stat
                return [
                    x.name + "/" * (os.path.isdir(x) if x.is_symlink() else x.is_dir())
                    for x in entries
                ]
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno not in _ABSENT:
                raise
            return None

    def cached_listing(self, path: str, soon: str = "") -> Store:
        refresh_names(path)
        return self

    def transaction(self, folder: str, like: Iterable[str] = ()) -> Transaction:
        return LocalTransaction(folder, like)

    def remove(self, *paths: str) -> None:
        for path in paths:
            check_lock(os.path.dirname(path))
            with suppress(FileNotFoundError):
                os.unlink(path)
                sync_folder(os.path.dirname(path))

    def locked(self, folder: str) -> AbstractContextManager[object]:
        return locked(folder)

    def seems_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def absolute(self, path: str) -> str:
        return str(Path(path).absolute())

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def target(self, path: str) -> str:
        """Through any symlink, but not through one into the hub's cache."""
        folder, name = os.path.split(path)
        if _CACHE.search(path := os.path.join(os.path.realpath(folder), name)):
            raise FormatError(
                f"{printable(path)} is in the hub's cache, whose files other programs share and "
                "trust. Save to a folder of your own."
            )
        return path if _CACHE.search(real := os.path.realpath(path)) else real


LOCAL = LocalStore()


class LocalTransaction(Transaction):
    """A hidden folder beside the destination, locked for as long as its saver lives.

    Opening one removes those of savers that were killed.
    """

    def __init__(self, folder: str, like: Iterable[str]) -> None:
        super().__init__(LOCAL, folder)
        self._replaced = like
        self.path = os.path.join(folder, owned_name(self.tag, "partial"))

    def __enter__(self) -> Self:
        make_folder(self.folder)
        self._like = next(filter(None, [check_replaceable(path) for path in self._replaced]), None)
        with host_lock(self.folder):
            remove_abandoned(self.folder)
            self._lock = create_owned(self.path)
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock.fd >= 0:  # or this is a forked child, and the stage is its parent's
            remove_owned(self.path)
        self._lock.close()

    def staged(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _create(self, name: str, like: os.stat_result | None) -> Descriptor:
        """A new, empty file with the mode and owner of the one it will replace, or of `like`."""
        old = check_replaceable(self.final(name)) or like
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        file = Descriptor(os.open(self.staged(name), flags, 0o666 if old is None else 0o600))
        if old is not None:
            copy_permissions(old, file.fd)
        return file.close_in_children()

    def reserve(self, name: str) -> str:
        self._create(name, self._like).close()
        return self.staged(name)

    def delegate(self, name: str) -> Callable[[FileWriter], None]:
        return partial(_fill_reserved, self.reserve(name))

    def write(
        self, name: str, content: FileWriter, advance: ProgressCallback = lambda _: None
    ) -> None:
        with closing(self._create(name, self._like)) as file:
            content.fill(file.fd, advance)
            sync_file(file.fd)

    def publish(self, *names: str) -> None:
        for name in names:
            check_lock(self.folder)
            os.replace(self.staged(name), self.final(name))
        sync_folder(self.folder)

    def unused_name(self, name: str, delegated: bool = False) -> str:
        return name  # `commit` clears the way

    def interim_names(self, parts: list[str]) -> list[str]:
        return [*map(self.temp_name, parts)]

    def commit(self, parts: list[str], index: str, listing: Listing, rivals: list[str]) -> set[str]:
        if any(os.path.lexists(self.final(part)) for part in parts):
            # The old version may need these names, so the new one goes live under others first.
            spare = {part: self.temp_name(part) for part in parts}
            self._like = os.stat(self.staged(index))
            self.write("interim", listing(spare))
            linked = self._publish_as(spare, index)
            self.store.remove(*rivals)
            if not linked:
                return set(spare.values())
        return super().commit(parts, index, listing, rivals)

    def _publish_as(self, spare: dict[str, str], index: str) -> bool:
        """False if the spare names must stay, as on a file system without hard links."""
        linked = True
        try:
            for part, other in spare.items():
                try:
                    os.link(self.staged(part), self.final(other))
                except OSError:
                    linked = False
                    os.replace(self.staged(part), self.final(other))
            sync_folder(self.folder)
            os.replace(self.staged("interim"), self.final(index))
        except OSError:
            for other in spare.values():
                with suppress(OSError):
                    os.unlink(self.final(other))
            raise
        sync_folder(self.folder)
        return linked


def _fill_reserved(path: str, content: FileWriter) -> None:
    refresh_names(path)
    try:
        file = Descriptor(os.open(path, os.O_WRONLY))  # never creates: the save may have given up
    except FileNotFoundError as error:
        error.add_note(f"The worker on {hostname()} must see the folder at the same path.")
        raise
    content.fill(file.fd, lambda _: os.stat(path))  # and stops if it does so later
    sync_file(file.fd)
    file.close()

"""The store for local and network disks. It writes in a hidden folder, syncs, and then renames."""

import errno
import os
import re
import stat
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Self

from float_array._runtime.messages import printable, quoted
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_commit import RenameCommitter
from float_array.storage.local_file import LocalFile, create_file, make_folder, version_of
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
from float_array.storage.mounts import refresh_names
from float_array.storage.store import (
    Committer,
    IndexBuilder,
    RunReader,
    Store,
    Transaction,
    join_path,
)
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.system import (
    Permissions,
    hostname,
    is_plain_name,
    is_writable,
    list_folder,
    long_path,
    open_file,
    read_permissions,
    real_path,
    remove_file,
    replace_file,
    stat_file,
    sync_file,
    sync_folder,
    tidy_folder,
)

# The errors which mean that a path does not exist, rather than that it cannot be read.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.ESTALE)
# A path in the Hugging Face cache: in the folder of a repository, or among the shared blobs.
_HUB_CACHE = re.compile(
    r"/(model|dataset|space|kernel)s--[^/]+/(blobs|snapshots)/|/blobs/([0-9a-f]{2})/\3[0-9a-f]{62}$"
)


def _is_in_hub_cache(path: str) -> bool:
    return bool(_HUB_CACHE.search(path.replace(os.sep, "/")))


def check_replaceable(path: str) -> Permissions | None:
    """Return the permissions of the file at `path`, if any. Raise if it could not be written to."""
    try:
        status, permissions, may_write = stat_file(path), read_permissions(path), is_writable(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file, so it cannot be replaced", path)
    if not may_write:
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return permissions


class LocalStore(Store):
    """The file system of this machine, including any mounted network disks."""

    holds_runs = True

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        return LocalFile.open(path, mmap)

    def version(self, path: str) -> Hashable:
        try:
            return version_of(stat_file(path))
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno not in _ABSENT:
                raise
            return None

    def names(self, folder: str) -> list[str] | None:
        try:
            return list_folder(folder)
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
                remove_file(path)
                sync_folder(os.path.dirname(path))

    def locked(self, folder: str) -> AbstractContextManager[object]:
        return locked(folder)

    def committer(self, root: str, run: RunReader) -> Committer:
        if os.path.exists(long_path(root)) and not self.seems_folder(root):
            raise NotADirectoryError(errno.ENOTDIR, "A channel needs a folder, not the file", root)
        return RenameCommitter(self, long_path(root), run)

    def seems_folder(self, path: str) -> bool:
        return os.path.isdir(long_path(path))

    def absolute(self, path: str) -> str:
        return str(Path(path).absolute())

    def real(self, path: str) -> str:
        return real_path(path)

    def link_target(self, path: str) -> str | None:
        with suppress(OSError):
            return os.readlink(long_path(path))
        return None

    def target(self, path: str) -> str:
        """Return the file that a save to `path` replaces, following symlinks.

        A link into the Hugging Face cache is not followed, and a path inside it raises FormatError.
        """
        folder, name = os.path.split(path)
        if _is_in_hub_cache(path := os.path.join(real_path(folder), name)):
            raise FormatError(
                f"{printable(path)} is in the Hugging Face cache, whose files other programs share "
                "and trust. Save to a folder of your own."
            )
        for part in Path(path).parts[1:]:
            if part != ".." and not is_plain_name(part):
                raise FormatError(
                    f"{printable(path)} cannot be saved, because this system does not allow "
                    f"{quoted(part)} as the name of a file or folder. Choose another name."
                )
        return path if _is_in_hub_cache(real := real_path(path)) else real


LOCAL = LocalStore()


class LocalTransaction(Transaction):
    """Stages files in a hidden subfolder, which is locked for as long as the writer lives.

    Entering a transaction also removes the hidden folders of writers that were killed.
    """

    def __init__(self, folder: str, like: Iterable[str]) -> None:
        super().__init__(LOCAL, folder)
        self._replaced = like
        self.path = long_path(os.path.join(folder, owned_name(self.tag, "partial")))

    def __enter__(self) -> Self:
        make_folder(self.folder)
        self._like = next(filter(None, [check_replaceable(path) for path in self._replaced]), None)
        with host_lock(self.folder):
            remove_abandoned(self.folder)
            tidy_folder(self.folder)
            self._lock = create_owned(self.path)
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock.fd >= 0:  # in a forked child it is closed, and the parent owns the folder
            remove_owned(self.path)
        self._lock.close()

    def staged(self, name: str) -> str:
        return long_path(join_path(self.path, name))

    def _create_staged(self, name: str) -> Descriptor:
        like = check_replaceable(self.final(name)) or self._like
        try:
            return create_file(self.staged(name), like)
        except FileExistsError:
            raise FormatError(
                f"{printable(self.final(name))} differs only in case from another file of this "
                "save, and this disk cannot hold both. Rename or remove one of them in the source."
            ) from None

    def reserve(self, name: str) -> str:
        self._create_staged(name).close()
        return self.staged(name)

    def delegate(self, name: str) -> Callable[[FileWriter], None]:
        return partial(_fill_reserved, self.reserve(name))

    def write(
        self, name: str, content: FileWriter, advance: ProgressCallback = lambda _: None
    ) -> None:
        with closing(self._create_staged(name)) as file:
            content.fill(file.fd, advance)
            sync_file(file.fd)

    def publish(self, *names: str) -> None:
        for name in names:
            check_lock(self.folder)
            replace_file(self.staged(name), self.final(name))
        sync_folder(self.folder)

    def unused_name(self, name: str, delegated: bool = False) -> str:
        return name  # `commit` frees this name first

    def interim_names(self, shards: list[str]) -> list[str]:
        return [*map(self.temp_name, shards)]

    def commit(
        self, shards: list[str], index: str, build_index: IndexBuilder, superseded: list[str]
    ) -> set[str]:
        if any(os.path.lexists(long_path(self.final(shard))) for shard in shards):
            # The old checkpoint needs these names, so first commit under temporary names.
            temporary = {shard: self.temp_name(shard) for shard in shards}
            self._like = read_permissions(self.staged(index))
            self.write("interim", build_index(temporary))
            linked = self._publish_as(temporary, index)
            self.store.remove(*superseded)
            if not linked:
                return set(temporary.values())
        return super().commit(shards, index, build_index, superseded)

    def _publish_as(self, temporary: dict[str, str], index: str) -> bool:
        """Commit a sharded checkpoint with its shards under `temporary` file names.

        This frees the usual names, which the old checkpoint was using. Return False if the
        temporary names must stay, as on a file system without hard links.
        """
        linked = True
        try:
            for shard, name in temporary.items():
                try:
                    os.link(self.staged(shard), long_path(self.final(name)))
                except OSError:
                    linked = False
                    replace_file(self.staged(shard), self.final(name))
            sync_folder(self.folder)
            replace_file(self.staged("interim"), self.final(index))
        except OSError:
            for name in temporary.values():
                with suppress(OSError):
                    remove_file(self.final(name))
            raise
        sync_folder(self.folder)
        return linked


def _fill_reserved(path: str, content: FileWriter) -> None:
    """Write and sync `content` in a worker, into an empty file that the saving process created."""
    refresh_names(path)
    try:
        file = Descriptor(open_file(path, os.O_WRONLY))  # no O_CREAT: the save may have failed
    except FileNotFoundError as error:
        error.add_note(f"The worker on {hostname()} must see the folder at the same path.")
        raise
    content.fill(file.fd, lambda _: os.stat(path))  # raises if the save fails in the meantime
    sync_file(file.fd)
    file.close()

"""The store for local and network disks. It writes in a hidden folder, syncs, and then renames."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import log, printable
from float_array.errors import FormatError
from float_array.storage.file import MemoryFile, RandomAccessFile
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
from float_array.storage.store import (
    LATEST,
    MANIFEST,
    Committer,
    IndexBuilder,
    Location,
    NewVersion,
    Removal,
    RunReader,
    Store,
    Transaction,
    conflict_message,
    folder_taken_error,
)
from float_array.storage.writable import CopyWriter, FileWriter, ProgressCallback
from float_array.system.files import copy_permissions, sync_file, sync_folder
from float_array.system.mounts import is_network_disk, refresh_names
from float_array.system.process import hostname

# The errors which mean that a path does not exist, rather than that it cannot be read.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.ESTALE)
# A path in the Hugging Face cache: in the folder of a repository, or among the shared blobs.
_HUB_CACHE = re.compile(
    r"/(model|dataset|space|kernel)s--[^/]+/(blobs|snapshots)/|/blobs/([0-9a-f]{2})/\3[0-9a-f]{62}$"
)
# The hidden folders of a channel. "coming" is a version that is being written, and its number is
# the lowest whose commit makes it obsolete. "trash" holds the versions that one writer is removing.
# "going" is a single version that is being deleted, as float-array 0.2.0 names it.
_HIDDEN = re.compile(r"\.float-array-([0-9]+)-[0-9a-f]{8}\.(coming|going|trash)")
# A copy of a removed version, which the symlink `latest` points to until there is a new version.
_DETACHED = re.compile(r"\.float-array-[0-9]+-[0-9a-f]{8}\.detached")


def make_folder(path: str) -> None:
    """Create a folder and its parents, durably."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        sync_folder(os.path.dirname(path))


def check_replaceable(path: str) -> os.stat_result | None:
    """Return the status of the file at `path`, if any. Raise if it could not be written to."""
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


def _create(path: str, like: os.stat_result | None) -> Descriptor:
    """Create an empty file, with the owner and mode in `like` if that is given."""
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    file = Descriptor(os.open(path, flags, 0o666 if like is None else 0o600))
    if like is not None:
        copy_permissions(like, file.fd)
    return file.close_in_children()


class LocalStore(Store):
    """The file system of this machine, including any mounted network disks."""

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
            with os.scandir(folder) as entries:  # only a symlink costs a stat call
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

    def committer(self, root: str, run: RunReader) -> Committer:
        if os.path.exists(root) and not os.path.isdir(root):
            raise NotADirectoryError(errno.ENOTDIR, "A channel needs a folder, not the file", root)
        return RenameCommitter(root, run)

    def seems_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def absolute(self, path: str) -> str:
        return str(Path(path).absolute())

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def link_target(self, path: str) -> str | None:
        with suppress(OSError):
            return os.readlink(path)
        return None

    def target(self, path: str) -> str:
        """Return the file that a save to `path` replaces, following symlinks.

        A link into the Hugging Face cache is not followed, and a path inside it raises FormatError.
        """
        folder, name = os.path.split(path)
        if _HUB_CACHE.search(path := os.path.join(os.path.realpath(folder), name)):
            raise FormatError(
                f"{printable(path)} is in the Hugging Face cache, whose files other programs share "
                "and trust. Save to a folder of your own."
            )
        return path if _HUB_CACHE.search(real := os.path.realpath(path)) else real


LOCAL = LocalStore()


class LocalTransaction(Transaction):
    """Stages files in a hidden subfolder, which is locked for as long as the writer lives.

    Entering a transaction also removes the hidden folders of writers that were killed.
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
        if self._lock.fd >= 0:  # in a forked child it is closed, and the parent owns the folder
            remove_owned(self.path)
        self._lock.close()

    def staged(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _create_staged(self, name: str) -> Descriptor:
        return _create(self.staged(name), check_replaceable(self.final(name)) or self._like)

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
            os.replace(self.staged(name), self.final(name))
        sync_folder(self.folder)

    def unused_name(self, name: str, delegated: bool = False) -> str:
        return name  # `commit` frees this name first

    def interim_names(self, shards: list[str]) -> list[str]:
        return [*map(self.temp_name, shards)]

    def commit(
        self, shards: list[str], index: str, build_index: IndexBuilder, superseded: list[str]
    ) -> set[str]:
        if any(os.path.lexists(self.final(shard)) for shard in shards):
            # The old checkpoint needs these names, so first commit under temporary names.
            temporary = {shard: self.temp_name(shard) for shard in shards}
            self._like = os.stat(self.staged(index))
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
                    os.link(self.staged(shard), self.final(name))
                except OSError:
                    linked = False
                    os.replace(self.staged(shard), self.final(name))
            sync_folder(self.folder)
            os.replace(self.staged("interim"), self.final(index))
        except OSError:
            for name in temporary.values():
                with suppress(OSError):
                    os.unlink(self.final(name))
            raise
        sync_folder(self.folder)
        return linked


def _fill_reserved(path: str, content: FileWriter) -> None:
    """Write and sync `content` in a worker, into an empty file that the saving process created."""
    refresh_names(path)
    try:
        file = Descriptor(os.open(path, os.O_WRONLY))  # no O_CREAT: the save may have failed
    except FileNotFoundError as error:
        error.add_note(f"The worker on {hostname()} must see the folder at the same path.")
        raise
    content.fill(file.fd, lambda _: os.stat(path))  # raises if the save fails in the meantime
    sync_file(file.fd)
    file.close()


class RenameCommitter:
    """Commits and removes a channel's versions on a file system, with one rename each.

    It uses no locks, because not all network disks share them. Each writer renames versions from or
    into a hidden folder that only it uses. Another writer stops it by renaming that hidden folder,
    after which any delayed rename fails.
    """

    poll_seconds = 0.05

    def __init__(self, root: str, run: RunReader) -> None:
        self._root, self._run = root, run

    def loses_open_files(self) -> bool:
        try:
            return is_network_disk(os.stat(self._root).st_dev)
        except OSError:
            return False

    def _hidden(self, number: int, kind: str) -> str:
        return os.path.join(self._root, f".float-array-{number}-{os.urandom(4).hex()}.{kind}")

    def commit(self, version: NewVersion) -> None:
        final, files = os.path.join(self._root, str(version.number)), version.files(None)
        obsolete_at = version.number if version.base is None else version.base + 1
        staging = self._hidden(obsolete_at, "coming")
        LOCAL.target(os.path.join(final, MANIFEST))  # raises inside the Hugging Face cache
        make_folder(self._root)
        try:
            with files.explain_errors():
                os.mkdir(staging)
                for name, content in files.contents.items():
                    _write_new(staging, name, b"" if name in files.delegated else content)
                files.write_delegated({x: os.path.join(staging, x) for x in files.delegated})
                _write_new(staging, MANIFEST, files.manifest())
                for folder, _, _ in os.walk(staging):
                    sync_folder(folder)
                self._revoke(-1)
                version.check()  # the rename alone would also accept a number that was pruned
                check_cancelled()
                os.rename(staging, final)
        except OSError as error:
            was_revoked = isinstance(error, FileNotFoundError) and not os.path.lexists(staging)
            shutil.rmtree(staging, ignore_errors=True)
            version.check()  # if another publisher took the number, report that instead
            if os.path.lexists(final):
                raise folder_taken_error(version.number, final) from error
            if was_revoked:
                raise TimeoutError(conflict_message(self._root)) from error
            raise
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        sync_folder(self._root)
        with suppress(OSError):  # the version is committed, and the next publish retries this
            self._revoke(version.number)

    @contextmanager
    def removing(self, is_rollback: bool) -> Iterator[Removal]:
        os.mkdir(trash := self._hidden(0, "trash"))

        def remove(number: int) -> None:
            try:
                os.rename(os.path.join(self._root, str(number)), os.path.join(trash, str(number)))
            except FileNotFoundError:
                if not os.path.isdir(trash):
                    raise TimeoutError(conflict_message(self._root)) from None
            sync_folder(self._root)

        def replace_manifest(number: int, content: bytes) -> None:
            folder = os.path.join(self._root, str(number))
            try:
                if not os.path.islink(folder):
                    written = _write_new(trash, MANIFEST, content)
                    os.rename(written, os.path.join(folder, MANIFEST))
                    sync_folder(folder)
            except FileNotFoundError:
                raise TimeoutError(conflict_message(self._root)) from None

        try:
            newest = self._run.newest_number()
            self._revoke(1 << 64 if is_rollback else newest, trash)
            files = _RunFiles(self._root, trash, self._run)
            yield Removal(remove, replace_manifest, files.update, files)
        finally:
            self._empty_trash(trash)

    def _revoke(self, newest: int, own_trash: str = "") -> None:
        """Make other writers of this channel fail, by renaming and deleting their hidden folders.

        This stops every other writer that is removing versions, and each publish in progress that
        can no longer succeed once the version number `newest` exists.
        """
        for match in filter(None, map(_HIDDEN.fullmatch, os.listdir(self._root))):
            path, number, kind = os.path.join(self._root, match[0]), int(match[1]), match[2]
            if path == own_trash or (kind == "coming" and number > newest):
                continue
            try:
                os.rename(path, path := self._hidden(number, kind))
            except (FileNotFoundError, PermissionError):
                continue
            if kind == "coming":
                shutil.rmtree(path, ignore_errors=True)
            elif kind == "going":
                self._delete(path, number)
            else:
                self._empty_trash(path)

    def _empty_trash(self, trash: str) -> None:
        with suppress(OSError):
            for entry in [*os.scandir(trash)]:
                if entry.name.isdecimal():
                    self._delete(entry.path, int(entry.name))
                elif entry.is_dir(follow_symlinks=False):  # a copy that `_RunFiles` made
                    shutil.rmtree(entry.path, ignore_errors=True)
                else:
                    os.unlink(entry.path)
            os.rmdir(trash)

    def _delete(self, path: str, number: int) -> None:
        """Delete the files that a channel wrote in the folder of a pruned or rolled-back version.

        The folder has been moved to the hidden `path`. If a user's files remain, it is moved back.
        """
        try:
            if os.path.islink(path):  # the target of the link belongs to another run
                os.unlink(path)
                return
            for name in self._run.published_files(Location(LOCAL, path)):
                _unlink_inside(path, name)
            if not (others := os.listdir(path)):
                os.rmdir(path)
            elif not all(x.startswith(".nfs") for x in others):  # NFS deletes these by itself
                name = str(number)
                if number > self._run.newest_number():  # the number will be used again
                    name += f".rolled-back-{os.urandom(4).hex()}"
                    log.warning("Other files of version %d are now in %s.", number, name)
                os.rename(path, os.path.join(self._root, name))
        except FileNotFoundError:  # another writer is deleting it
            pass
        except OSError as error:
            root = printable(self._root)
            log.warning("Version %d of %s was not deleted: %s", number, root, error)


def may_replace_latest(root: str) -> bool:
    """Return whether the name `latest` in a channel's folder is unused, or links to a version."""
    if (target := LOCAL.link_target(path := os.path.join(root, LATEST))) is None:
        return not os.path.lexists(path)
    return target.isdecimal() or bool(_DETACHED.fullmatch(target))


class _RunFiles:
    """Changes the files and symlinks that are next to the versions in a channel's folder.

    Each new entry is created in the writer's hidden folder `trash`, and then renamed to its final
    name. Another writer stops this one by renaming `trash`, so a paused writer changes nothing.
    """

    def __init__(self, root: str, trash: str, run: RunReader) -> None:
        self._root, self._trash, self._run = root, trash, run

    @contextmanager
    def _detecting_conflicts(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if os.path.isdir(self._trash):
                raise
            raise TimeoutError(conflict_message(self._root)) from None

    def update(self, name: str, update: Callable[[bytes | None], bytes]) -> None:
        final, old = Path(self._root, name), None
        with suppress(FileNotFoundError):
            old = final.read_bytes()
        if (content := update(old)) != old:
            with self._detecting_conflicts():
                os.rename(_write_new(self._trash, name, content), final)

    def point_latest_to(self, number: int) -> None:
        self._point_latest_to(str(number))

    def detach_latest(self, number: int) -> None:
        name = self._copy(number, f".float-array-{number}-{os.urandom(4).hex()}.detached")
        self._point_latest_to(name)

    def set_aside(self, number: int) -> str:
        return self._copy(number, f"{number}.replaced-{os.urandom(4).hex()}")

    def _point_latest_to(self, target: str) -> None:
        final, staged = os.path.join(self._root, LATEST), os.path.join(self._trash, LATEST)
        with self._detecting_conflicts():
            if LOCAL.link_target(final) != target and may_replace_latest(self._root):
                os.symlink(target, staged)
                os.rename(staged, final)
                sync_folder(self._root)  # before the link's old target is removed
            for name in filter(_DETACHED.fullmatch, os.listdir(self._root)):
                if name != target:
                    os.rename(os.path.join(self._root, name), os.path.join(self._trash, name))

    def _copy(self, number: int, name: str) -> str:
        """Copy a version to the new folder `name`, with hard links if the file system has them."""
        source, staging = Location(LOCAL, self._root).child(str(number)), Path(self._trash, name)
        with self._detecting_conflicts():
            staging.mkdir()
            for file in self._run.published_files(source):
                try:
                    os.link(source.child(file).path, _make_parents(str(staging), file))
                except OSError:
                    _write_new(str(staging), file, CopyWriter(source.child(file).open()))
            for folder, _, _ in os.walk(staging):
                sync_folder(folder)
            os.rename(staging, os.path.join(self._root, name))
        sync_folder(self._root)
        return name


def _make_parents(staging: str, name: str) -> str:
    """Create the subfolders of `staging` that the file `name` needs, and return the file's path."""
    for folder in reversed(Path(name).parents[:-1]):
        Path(staging, folder).mkdir(exist_ok=True)
    return os.path.join(staging, name)


def _write_new(staging: str, name: str, content: bytes | FileWriter) -> str:
    """Write and sync a new file inside the folder `staging`, and return the file's path.

    This never creates `staging` itself, because another writer may have renamed that folder in
    order to make this write fail.
    """
    writer = CopyWriter(MemoryFile(content)) if isinstance(content, bytes) else content
    with closing(_create(path := _make_parents(staging, name), like=None)) as file:
        writer.fill(file.fd, lambda _: check_cancelled())
        sync_file(file.fd)
    return path


def _unlink_inside(folder: str, name: str) -> None:
    """Delete a file and the subfolders that this empties, but never through a symlink."""
    parents = [Path(folder, parent) for parent in Path(name).parents[:-1]]
    if not any(parent.is_symlink() for parent in parents):
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))
        with suppress(OSError):
            for parent in parents:
                parent.rmdir()

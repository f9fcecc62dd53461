"""Commits and removes the versions of a channel in a local folder, by renaming.

Windows and SMB shares deny the rename of a folder while a file in it is open, but they allow the
rename of that file. Where a folder's rename is denied, its files are therefore moved one by one.
"""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import log, printable
from float_array.storage.file import MemoryFile
from float_array.storage.local_file import create_file, make_folder
from float_array.storage.store import (
    LATEST,
    MANIFEST,
    Location,
    NewVersion,
    Removal,
    RunReader,
    Store,
    conflict_message,
    folder_taken_error,
    join_path,
)
from float_array.storage.writable import CopyWriter, FileWriter
from float_array.system import (
    CAN_SWITCH_SYMLINKS,
    is_network_disk,
    long_path,
    rename,
    replace_file,
    sync_file,
    sync_folder,
    tidy_folder,
)

# The hidden folders of a channel. "coming" is a version that is being written, and its number is
# the lowest whose commit makes it obsolete. "trash" holds the versions that one writer is removing.
# "going" is a single version that is being deleted, as float-array 0.2.0 names it. "gone" is not a
# folder, but a file of a removed version that could not be deleted while it was in use.
_HIDDEN = re.compile(r"\.float-array-([0-9]+)-[0-9a-f]{8}\.(coming|going|trash|gone)")
# A copy of a removed version, which the symlink `latest` points to until there is a new version.
_DETACHED = re.compile(r"\.float-array-[0-9]+-[0-9a-f]{8}\.detached")
# The text file that holds the target of `latest`, on a system that cannot switch a symlink.
_LATEST_FILE = ".latest"

# In a trash folder, "12.split" holds the manifest of a version whose other files are still in "12".
_SPLIT = ".split"
_STOPPED = "stopped"  # in a trash folder that could not be renamed, this tells its writer to stop


class RenameCommitter:
    """Commits and removes a channel's versions on a file system, with one rename each.

    It uses no locks, because not all network disks share them. Each writer renames versions from or
    into a hidden folder that only it uses. Another writer stops it by renaming that hidden folder,
    after which any delayed rename fails.
    """

    poll_seconds = 0.05

    def __init__(self, store: Store, root: str, run: RunReader) -> None:
        self._store, self._root, self._run = store, root, run

    def loses_open_files(self) -> bool:
        try:
            return is_network_disk(os.stat(self._root).st_dev, self._root)
        except OSError:
            return False

    def _hidden(self, number: int, kind: str) -> str:
        return os.path.join(self._root, f".float-array-{number}-{os.urandom(4).hex()}.{kind}")

    def commit(self, version: NewVersion) -> None:
        final, files = os.path.join(self._root, str(version.number)), version.files(None)
        obsolete_at = version.number if version.base is None else version.base + 1
        staging = self._hidden(obsolete_at, "coming")
        self._store.target(os.path.join(final, MANIFEST))  # raises inside the Hugging Face cache
        make_folder(self._root)
        try:
            with files.explain_errors():
                os.mkdir(staging)
                for name, content in files.contents.items():
                    _write_new(staging, name, b"" if name in files.delegated else content)
                files.write_delegated({x: join_path(staging, x) for x in files.delegated})
                _write_new(staging, MANIFEST, files.manifest())
                for folder, _, _ in os.walk(staging):
                    sync_folder(folder)
                self._revoke(-1)
                version.check()  # the rename alone would also accept a number that was pruned
                check_cancelled()
                _rename_to_free_name(staging, final)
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
            _check_not_stopped(trash)
            try:
                self._move_to_trash(number, trash)
            except FileNotFoundError:
                if not os.path.isdir(trash):
                    raise TimeoutError(conflict_message(self._root)) from None
            sync_folder(self._root)

        def replace_manifest(number: int, content: bytes) -> None:
            folder = os.path.join(self._root, str(number))
            try:
                if self._store.link_target(folder) is None:
                    _replace(trash, os.path.join(folder, MANIFEST), content)
                    sync_folder(folder)
            except FileNotFoundError:
                raise TimeoutError(conflict_message(self._root)) from None

        try:
            tidy_folder(self._root)
            newest = self._run.newest_number()
            self._revoke(1 << 64 if is_rollback else newest, trash)
            files = _RunFiles(self._store, self._root, trash, self._run)
            yield Removal(remove, replace_manifest, files.update, files)
        finally:
            self._empty_trash(trash)

    def _move_to_trash(self, number: int, trash: str) -> None:
        """Hide a version from readers with one rename, of its folder or else of its manifest."""
        folder, target = os.path.join(self._root, str(number)), os.path.join(trash, str(number))
        try:
            os.rename(folder, target)
        except PermissionError as error:
            if not _may_be_in_use(error) or self._store.link_target(folder) is not None:
                raise
            if not self._run.published_files(Location(self._store, folder)):
                raise
            tidy_folder(folder)
            Path(split := target + _SPLIT).mkdir(exist_ok=True)
            _check_not_stopped(trash)
            rename(os.path.join(folder, MANIFEST), os.path.join(split, MANIFEST))
            sync_folder(split)
            sync_folder(folder)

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
                if kind == "gone":
                    os.unlink(path)
                    continue
                take = self._take_trash if kind == "trash" else _take_folder
                take(path, path := self._hidden(number, kind))
            except (FileNotFoundError, PermissionError):
                continue
            if kind == "coming":
                shutil.rmtree(path, ignore_errors=True)
            elif kind == "going":
                self._delete(path, number)
            else:
                self._empty_trash(path)

    def _take_trash(self, trash: str, target: str) -> None:
        """Rename another writer's trash folder. If a file in it is open, tell the writer to stop.

        A writer looks for that request after it has closed its files, and before each change.
        """
        try:
            os.rename(trash, target)
        except PermissionError as error:
            if not _may_be_in_use(error):
                raise
            Path(trash, _STOPPED).mkdir(exist_ok=True)
            for entry in [*os.scandir(trash)]:
                if entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        self._discard(entry.path)
            os.rename(trash, target)

    def _discard(self, path: str) -> None:
        """Move a file that may be in use out of its folder, and delete it now or later."""
        os.rename(path, gone := self._hidden(0, "gone"))
        with suppress(OSError):
            os.unlink(gone)

    def _unlink(self, path: str) -> None:
        """Delete a file, and free its name at once even if the file is in use."""
        try:
            os.unlink(path)
        except PermissionError as error:
            if not _may_be_in_use(error):
                raise
        if os.path.lexists(path):
            self._discard(path)

    def _empty_trash(self, trash: str) -> None:
        with suppress(OSError):
            for entry in [*os.scandir(trash)]:
                if entry.name.isdecimal():
                    self._delete(entry.path, int(entry.name))
                elif entry.name.endswith(_SPLIT):
                    self._delete_split(entry.path, int(entry.name.removesuffix(_SPLIT)))
                elif entry.is_dir(follow_symlinks=False):  # a copy that `_RunFiles` made
                    shutil.rmtree(entry.path, ignore_errors=True)
                else:
                    self._unlink(entry.path)
            os.rmdir(trash)

    def _delete_split(self, split: str, number: int) -> None:
        """Delete the files of a version whose manifest alone was moved, to the folder `split`.

        If another program prevents that, the manifest remains, and the next writer tries again.
        """
        folder, trash = os.path.join(self._root, str(number)), os.path.dirname(split)
        is_reused = number > self._run.newest_number()
        move = rename if is_reused else os.rename  # only a rollback needs the name at once

        def discard(path: str) -> None:  # through `trash`, so that another writer can stop this
            move(path, moved := os.path.join(trash, os.urandom(8).hex()))
            self._discard(moved)

        try:
            # No new version can take the folder's name until the last of these files is gone.
            names = self._run.published_files(Location(self._store, split))
            names = [x for x in names[:-1] if os.path.lexists(long_path(join_path(folder, x)))]
            if os.path.lexists(os.path.join(split, MANIFEST)) and self._is_unpublished(folder):
                # Shards go before their index and config, so that no reader takes a part for all.
                names.sort(key=lambda x: not self._run.is_unique_name(x))
                for name in names:
                    self._remove_inside(folder, name, discard)
                with suppress(OSError):
                    os.rmdir(folder)
                if is_reused and self._is_unpublished(folder) and os.listdir(folder):
                    move(folder, others := split.removesuffix(_SPLIT))
                    self._delete(others, number)
            with suppress(FileNotFoundError):
                self._unlink(os.path.join(split, MANIFEST))
            os.rmdir(split)
        except PermissionError as error:
            if is_reused:
                text = "Version %d of %s is in use, so its number is not free yet: %s"
                log.warning(text, number, printable(self._root), error)

    def _is_unpublished(self, folder: str) -> bool:
        names = self._store.names(folder)
        return names is not None and MANIFEST not in names

    def _remove_inside(self, folder: str, name: str, remove: Callable[[str], None]) -> None:
        """Remove a file and the subfolders that this empties, but never through a link."""
        parents = [Path(folder, parent) for parent in Path(name).parents[:-1]]
        if all(self._store.link_target(str(parent)) is None for parent in parents):
            with suppress(FileNotFoundError):
                remove(long_path(join_path(folder, name)))
            with suppress(OSError):
                for parent in parents:
                    os.rmdir(long_path(str(parent)))

    def _delete(self, path: str, number: int) -> None:
        """Delete the files that a channel wrote in the folder of a pruned or rolled-back version.

        The folder has been moved to the hidden `path`. If a user's files remain, it is moved back.
        """
        try:
            if self._store.link_target(path) is not None:  # its target belongs to another run
                os.unlink(path)
                return
            tidy_folder(path)
            for name in self._run.published_files(Location(self._store, path)):
                self._remove_inside(path, name, self._unlink)
            if not (others := os.listdir(path)):
                os.rmdir(path)
            elif not all(x.startswith(".nfs") for x in others):  # NFS deletes these by itself
                name = str(number)
                if number > self._run.newest_number():  # the number will be used again
                    name += f".rolled-back-{os.urandom(4).hex()}"
                    log.warning("Other files of version %d are now in %s.", number, name)
                rename(path, os.path.join(self._root, name))
        except FileNotFoundError:  # another writer is deleting it
            pass
        except OSError as error:
            root = printable(self._root)
            log.warning("Version %d of %s was not deleted: %s", number, root, error)


def _may_be_in_use(error: PermissionError) -> bool:
    """Return whether an open file can be the cause. A sticky or immutable folder gives EPERM."""
    return error.errno == errno.EACCES


def _take_folder(folder: str, target: str) -> None:
    """Rename the hidden folder of a version that another writer is writing or deleting."""
    try:
        os.rename(folder, target)
    except PermissionError:
        # A publish checks for conflicts after it has written the manifest. From then on it may be
        # retrying its own rename because of a virus scanner, so retry for just as long.
        if not os.path.lexists(os.path.join(folder, MANIFEST)):
            raise
        rename(folder, target)


def _check_not_stopped(trash: str) -> None:
    if os.path.lexists(os.path.join(trash, _STOPPED)):
        raise TimeoutError(conflict_message(os.path.dirname(trash)))


def _rename_to_free_name(folder: str, target: str) -> None:
    """Rename a folder. Of all that may be at `target`, replace only an empty folder."""
    with suppress(FileNotFoundError):  # Windows would replace a file, but not an empty folder
        if os.path.islink(target) or os.listdir(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        os.rmdir(target)
    rename(folder, target)


def _replace(trash: str, path: str, content: bytes) -> None:
    """Atomically replace a small file, unless another writer has stopped the owner of `trash`."""
    written = _write_new(trash, os.path.basename(path), content)
    _check_not_stopped(trash)
    try:
        rename(written, path)  # unlike `replace_file`, this is one step for other programs too
    except PermissionError:
        replace_file(written, path)


def latest_target(store: Store, root: str) -> str | None:
    """Return the name of the folder that `latest` means in a channel's local folder, if any."""
    if (target := store.link_target(os.path.join(root, LATEST))) is not None:
        return target
    return _target_in_file(store, root)


def _target_in_file(store: Store, root: str) -> str | None:
    """Return the text of the file `.latest`, or None if a mirror did not write such a file."""
    try:
        target = store.open(os.path.join(root, _LATEST_FILE), False).head(100).decode()
    except (OSError, ValueError):
        return None
    return target if _is_own_target(target) else None


def _is_own_target(target: str) -> bool:
    return target.isdecimal() or bool(_DETACHED.fullmatch(target))


def may_replace_latest(store: Store, root: str) -> bool:
    """Return whether the name `latest` in a channel's folder is unused, or links to a version."""
    needs_file = not CAN_SWITCH_SYMLINKS and os.path.lexists(os.path.join(root, _LATEST_FILE))
    if needs_file and _target_in_file(store, root) is None:
        return False
    if (target := store.link_target(path := os.path.join(root, LATEST))) is None:
        return not os.path.lexists(path)
    return _is_own_target(target)


class _RunFiles:
    """Changes the files and symlinks that are next to the versions in a channel's folder.

    Each new entry is created in the writer's hidden folder `trash`, and then renamed to its final
    name. Another writer stops this one by renaming `trash`, so a paused writer changes nothing.
    """

    def __init__(self, store: Store, root: str, trash: str, run: RunReader) -> None:
        self._store, self._root, self._trash, self._run = store, root, trash, run

    @contextmanager
    def _detecting_conflicts(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            _check_not_stopped(self._trash)
            if os.path.isdir(self._trash):
                raise
            raise TimeoutError(conflict_message(self._root)) from None

    def update(self, name: str, update: Callable[[bytes | None], bytes]) -> None:
        final, old = Location(self._store, self._root).child(name), None
        with suppress(FileNotFoundError):
            old = final.read()
        if (content := update(old)) != old:
            with self._detecting_conflicts():
                _replace(self._trash, final.path, content)

    def point_latest_to(self, number: int) -> None:
        self._point_latest_to(str(number))

    def detach_latest(self, number: int) -> None:
        name = self._copy(number, f".float-array-{number}-{os.urandom(4).hex()}.detached")
        self._point_latest_to(name)

    def set_aside(self, number: int) -> str:
        return self._copy(number, f"{number}.replaced-{os.urandom(4).hex()}")

    def _point_latest_to(self, target: str) -> None:
        store, root = self._store, self._root
        with self._detecting_conflicts():
            if latest_target(store, root) != target and may_replace_latest(store, root):
                self._switch_latest(target)
                sync_folder(root)  # before the link's old target is removed
            for name in filter(_DETACHED.fullmatch, os.listdir(root)):
                if name != target:
                    _check_not_stopped(self._trash)
                    with suppress(PermissionError):  # it is in use, and the next call tries again
                        os.rename(os.path.join(root, name), os.path.join(self._trash, name))

    def _switch_latest(self, target: str) -> None:
        """Write the symlink or the file for `latest`, and remove one that another system wrote."""
        link, file = os.path.join(self._root, LATEST), os.path.join(self._root, _LATEST_FILE)
        staged = os.path.join(self._trash, LATEST)
        if CAN_SWITCH_SYMLINKS:
            os.symlink(target, staged)
            _check_not_stopped(self._trash)
            os.rename(staged, link)
            if _target_in_file(self._store, self._root) is not None:
                rename(file, staged)
        else:
            _replace(self._trash, file, target.encode())
            if os.path.lexists(link):
                rename(link, staged)

    def _copy(self, number: int, name: str, may_link: bool = True) -> str:
        """Copy a version to the new folder `name`, with hard links if the file system has them."""
        source = Location(self._store, self._root).child(str(number))
        staging = Path(self._trash, f"{os.urandom(4).hex()}.copy")
        with self._detecting_conflicts():
            staging.mkdir()
            for file in self._run.published_files(source):
                path = _make_parents(str(staging), file)
                if may_link:
                    with suppress(OSError):
                        os.link(long_path(source.child(file).path), path)
                if not os.path.lexists(path):
                    _write_new(str(staging), file, CopyWriter(source.child(file).open()))
            for folder, _, _ in os.walk(staging):
                sync_folder(folder)
            _check_not_stopped(self._trash)
            try:
                rename(staging, os.path.join(self._root, name))
            except PermissionError as error:
                if not (may_link and _may_be_in_use(error)):
                    raise
                return self._copy(number, name, may_link=False)  # a linked file is open elsewhere
        sync_folder(self._root)
        return name


def _make_parents(staging: str, name: str) -> str:
    """Create the subfolders of `staging` that the file `name` needs, and return the file's path."""
    for folder in reversed(Path(name).parents[:-1]):
        Path(long_path(os.path.join(staging, folder))).mkdir(exist_ok=True)
    return long_path(join_path(staging, name))


def _write_new(staging: str, name: str, content: bytes | FileWriter) -> str:
    """Write and sync a new file inside the folder `staging`, and return the file's path.

    This never creates `staging` itself, because another writer may have renamed that folder in
    order to make this write fail.
    """
    writer = CopyWriter(MemoryFile(content)) if isinstance(content, bytes) else content
    with closing(create_file(path := _make_parents(staging, name), like=None)) as file:
        writer.fill(file.fd, lambda _: check_cancelled())
        sync_file(file.fd)
    return path

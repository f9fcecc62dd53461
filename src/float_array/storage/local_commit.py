"""Commits and removes the versions of a channel in a local folder, by renaming."""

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
)
from float_array.storage.writable import CopyWriter, FileWriter
from float_array.system import is_network_disk, sync_file, sync_folder

# The hidden folders of a channel. "coming" is a version that is being written, and its number is
# the lowest whose commit makes it obsolete. "trash" holds the versions that one writer is removing.
# "going" is a single version that is being deleted, as float-array 0.2.0 names it.
_HIDDEN = re.compile(r"\.float-array-([0-9]+)-[0-9a-f]{8}\.(coming|going|trash)")
# A copy of a removed version, which the symlink `latest` points to until there is a new version.
_DETACHED = re.compile(r"\.float-array-[0-9]+-[0-9a-f]{8}\.detached")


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
            files = _RunFiles(self._store, self._root, trash, self._run)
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
            for name in self._run.published_files(Location(self._store, path)):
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


def may_replace_latest(store: Store, root: str) -> bool:
    """Return whether the name `latest` in a channel's folder is unused, or links to a version."""
    if (target := store.link_target(path := os.path.join(root, LATEST))) is None:
        return not os.path.lexists(path)
    return target.isdecimal() or bool(_DETACHED.fullmatch(target))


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
            if self._store.link_target(final) != target and may_replace_latest(
                self._store, self._root
            ):
                os.symlink(target, staged)
                os.rename(staged, final)
                sync_folder(self._root)  # before the link's old target is removed
            for name in filter(_DETACHED.fullmatch, os.listdir(self._root)):
                if name != target:
                    os.rename(os.path.join(self._root, name), os.path.join(self._trash, name))

    def _copy(self, number: int, name: str) -> str:
        """Copy a version to the new folder `name`, with hard links if the file system has them."""
        source, staging = (
            Location(self._store, self._root).child(str(number)),
            Path(self._trash, name),
        )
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
    with closing(create_file(path := _make_parents(staging, name), like=None)) as file:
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

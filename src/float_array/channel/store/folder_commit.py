"""Versions in a local folder, which come and go by one rename each.

Not all network disks share locks, so none is used. A writer works through a hidden folder of its
own, and another revokes it by renaming that folder, after which its late renames fail.
"""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.failure import log
from float_array._runtime.messages import printable
from float_array.channel.store.commit import NewVersion, Removal, in_the_way
from float_array.checkpoints.runs import MANIFEST, Run, read_manifest
from float_array.checkpoints.save_plan import naming_file
from float_array.errors import FormatError
from float_array.formats.flat_writer import Plan
from float_array.storage.file import MemoryFile
from float_array.storage.local_store import LOCAL, make_folder
from float_array.storage.mmap import Descriptor
from float_array.storage.store import Location
from float_array.storage.writable import CopyWriter, FileWriter
from float_array.system.files import sync_file, sync_folder
from float_array.system.mounts import is_network_disk

# A version that is being written, with the least number that would overtake it; one that is being
# deleted; and a folder into which a writer moves the versions that it removes.
_HIDDEN = re.compile(r"\.float-array-([0-9]+)-[0-9a-f]{8}\.(coming|going|trash)")


class FolderCommitter:
    poll_seconds = 0.05

    def __init__(self, place: Location) -> None:
        self._path, self._run = place.path, Run(place)
        if os.path.exists(path := place.path) and not os.path.isdir(path):
            raise NotADirectoryError(errno.ENOTDIR, "A channel's place is a folder, unlike", path)

    def loses_open_files(self) -> bool:
        try:
            return is_network_disk(os.stat(self._path).st_dev)
        except OSError:
            return False

    def _hidden(self, number: int, kind: str) -> str:
        return os.path.join(self._path, f".float-array-{number}-{os.urandom(4).hex()}.{kind}")

    def add(self, version: NewVersion) -> None:
        final, files = os.path.join(self._path, str(version.number)), version.files(None)
        staging = self._hidden(
            version.number if version.needs is None else version.needs + 1, "coming"
        )
        LOCAL.target(os.path.join(final, MANIFEST))
        make_folder(self._path)
        ranks, shared = version.ranks, {}
        try:
            with naming_file(final, sum(files.manifest.files.values())):
                os.mkdir(staging)
                for name, content in files.contents.items():
                    if ranks is not None and isinstance(content.content, Plan):
                        shared[_write(staging, name, CopyWriter(MemoryFile(b"")))] = content
                    else:
                        _write(staging, name, content)
                if ranks is not None:
                    ranks.write({at: x.content for at, x in shared.items()}, _unless_stopped)
                    ranks.compute_checksums({at: x.checksums for at, x in shared.items()})
                _write(staging, MANIFEST, CopyWriter(MemoryFile(files.final_manifest())))
                for folder, _, _ in os.walk(staging):
                    sync_folder(folder)
                self._revoke(-1)
                version.check()  # a number that has been pruned could be claimed again
                check_cancelled()
                os.rename(staging, final)
        except OSError as error:
            was_revoked = isinstance(error, FileNotFoundError) and not os.path.lexists(staging)
            shutil.rmtree(staging, ignore_errors=True)
            version.check()  # if another publisher has won, that is the cause
            if os.path.lexists(final):
                raise in_the_way(version.number, final) from error
            if was_revoked:
                raise self._overtaken() from error
            raise
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        sync_folder(self._path)
        with suppress(OSError):  # the version is there, and the next publish does this again
            self._revoke(version.number)

    @contextmanager
    def removing(self, is_rollback: bool) -> Iterator[Removal]:
        os.mkdir(trash := self._hidden(0, "trash"))

        def remove(number: int) -> None:
            try:
                os.rename(os.path.join(self._path, str(number)), os.path.join(trash, str(number)))
            except FileNotFoundError:
                if not os.path.isdir(trash):
                    raise self._overtaken() from None
            sync_folder(self._path)

        def replace_manifest(number: int, content: bytes) -> None:
            folder = os.path.join(self._path, str(number))
            try:
                if not os.path.islink(folder):
                    written = _write(trash, MANIFEST, CopyWriter(MemoryFile(content)))
                    os.rename(written, os.path.join(folder, MANIFEST))
                    sync_folder(folder)
            except FileNotFoundError:
                raise self._overtaken() from None

        try:
            newest = self._run.newest()
            self._revoke(1 << 64 if is_rollback else newest.number if newest else -1, trash)
            yield Removal(remove, replace_manifest)
        finally:
            self._empty_trash(trash)

    def _overtaken(self) -> TimeoutError:
        return TimeoutError(
            f"Another writer changed {printable(self._path)} during this call. Retry, and keep to "
            "one writer at a time."
        )

    def _revoke(self, newest: int, own_trash: str = "") -> None:
        """Stop other removals and the publishes that `newest` overtook, and delete their files."""
        for match in filter(None, map(_HIDDEN.fullmatch, os.listdir(self._path))):
            path, number, kind = os.path.join(self._path, match[0]), int(match[1]), match[2]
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
            for name in filter(str.isdecimal, os.listdir(trash)):
                self._delete(os.path.join(trash, name), int(name))
            Path(trash, MANIFEST).unlink(missing_ok=True)
            os.rmdir(trash)

    def _delete(self, path: str, number: int) -> None:
        """Delete what the channel wrote in a removed version, and put the rest back in sight."""
        try:
            if os.path.islink(path):  # what it leads to belongs to another run
                os.unlink(path)
                return
            _delete_published_files(path)
            left = os.listdir(path)
            if not left:
                os.rmdir(path)
            elif not all(name.startswith(".nfs") for name in left):  # they go with their readers
                newest, name = self._run.newest(), str(number)
                if newest is None or number > newest.number:  # the number will be used again
                    name += f".rolled-back-{os.urandom(4).hex()}"
                    log.warning("Other files of version %d are now in %s.", number, name)
                os.rename(path, os.path.join(self._path, name))
        except FileNotFoundError:  # another writer is deleting it
            pass
        except OSError as error:
            log.warning(
                "Version %d of %s was not deleted: %s", number, printable(self._path), error
            )


def _unless_stopped(_: int) -> None:
    check_cancelled()


def _write(staging: str, name: str, content: FileWriter) -> str:
    """Never creates `staging` itself, which another writer may have taken away."""
    for folder in reversed(Path(name).parents[:-1]):
        Path(staging, folder).mkdir(exist_ok=True)
    path, flags = os.path.join(staging, name), os.O_RDWR | os.O_CREAT | os.O_EXCL
    with closing(Descriptor(os.open(path, flags, 0o666)).close_in_children()) as file:
        content.fill(file.fd, _unless_stopped)
        sync_file(file.fd)
    return path


def _delete_published_files(path: str) -> None:
    try:
        manifest = read_manifest(Location(LOCAL, path))
    except FormatError:  # then nothing here is known to be ours
        return
    for name in [*manifest.files, MANIFEST] if manifest else []:
        folders = [Path(path, folder) for folder in Path(name).parents[:-1]]
        if not any(folder.is_symlink() for folder in folders):
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(path, name))
            with suppress(OSError):
                for folder in folders:
                    folder.rmdir()

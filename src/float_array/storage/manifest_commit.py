"""Commits a channel's versions in a store that cannot rename a folder, such as a bucket.

A version appears or disappears with one write of its manifest. While its files are being written
or deleted, a placeholder stands in for the manifest, and an empty marker file next to its folder
tells the next writer where to clean up. That writer replaces the placeholder, so the conditional
write of a writer that was only paused fails. Weights have their usual file names only when a
number is first used, so a delayed upload or deletion never reaches the files of a later version.
"""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import log
from float_array.storage.file import MemoryFile
from float_array.storage.remote.lock import LockLost
from float_array.storage.remote.object_writes import Conflict, Meta, RemoteObject
from float_array.storage.store import (
    MANIFEST,
    Committer,
    Location,
    NewVersion,
    Removal,
    RunReader,
    Store,
    folder_taken_error,
    is_relative,
)
from float_array.storage.writable import CopyWriter, FileWriter

PLACEHOLDER = b'{"pending":'  # a folder whose manifest starts like this is not a version

# A marker says that a version is being written ("coming") or deleted ("going"). A "used" marker
# records the highest number that was given up, until the run has passed that number.
# Markers start with "_", because a listing that must skip a key such as "run//log" omits ".".
_MARKER = re.compile(r"[._]float-array-([0-9]+)-[0-9a-f]{8}\.(coming|going|used)")


class LockingStore(Store, ABC):
    """A base class for writable stores that support channels by locking the channel's folder.

    A subclass defines `locked`, and also `open`, `version`, `names`, `transaction` and `remove`.
    """

    holds_runs = True

    @abstractmethod
    def locked(self, folder: str) -> AbstractContextManager[object]:
        """Return a reentrant lock on `folder` that excludes the writers of all processes.

        The lock must not pass to another writer while the writes of its holder can still succeed.
        """

    def committer(self, root: str, run: RunReader) -> Committer:
        return ManifestCommitter(Location(self, root), run)


class _LockedFile:
    """A file in a locked folder, with the same methods as an object in a bucket (`RemoteObject`).

    The lock excludes other writers, so conditional writes and deletes need not check anything.
    """

    def __init__(self, location: Location) -> None:
        self._location = location

    def meta(self) -> Meta:
        return self._location.exists() or None

    meta_or_unknown = meta

    def read(self) -> tuple[Meta, bytes | None]:
        try:
            return True, self._location.read()
        except FileNotFoundError:
            return None, None

    def write(self, content: FileWriter) -> None:
        folder, name = os.path.split(self._location.path)
        with self._location.store.transaction(folder) as transaction:
            transaction.write(name, content, lambda _: check_cancelled())
            transaction.publish(name)

    def put(self, content: bytes, old: Meta = None) -> Meta:
        self.write(CopyWriter(MemoryFile(content)))
        return True

    def delete(self, old: Meta = None) -> None:
        self._location.store.remove(self._location.path)

    replace, delete_if = put, delete


class ManifestCommitter:
    """Commits a channel's versions by locking its folder and writing each manifest file last.

    If the lock can expire, as in a bucket, a subclass must override `_object` and `_upload` to make
    writes conditional, and `_renew_lock` and `_check_lock` to renew the lock.
    """

    poll_seconds = 1.0  # an object store charges for each request

    def __init__(self, root: Location, run: RunReader) -> None:
        self._root, self._store, self._run = root, root.store, run
        self._handled: set[str] = set()  # markers, which remain if we have no right to delete

    def _object(self, name: str) -> _LockedFile | RemoteObject:
        return _LockedFile(self._root.child(name))

    def _upload(self, name: str, content: FileWriter) -> None:
        _LockedFile(self._root.child(name)).write(content)

    def _renew_lock(self) -> None:
        """Renew the lock on the channel's folder, or raise LockLost if another writer took it.

        The default does nothing, which is right for a lock that cannot expire.
        """

    def _check_lock(self) -> None:
        """Renew the lock on the channel's folder, but only if it might expire soon."""

    def loses_open_files(self) -> bool:
        return True

    def commit(self, version: NewVersion) -> None:
        number, folder = version.number, self._root.child(str(version.number)).path
        with self._store.locked(self._root.path):
            markers = self._clean_up()
            version.check()
            is_reused = number <= max(markers.values(), default=-1)
            files = version.files(os.urandom(4).hex() if is_reused else None)
            # A user's own files may remain after a rollback. They do not block a reused number.
            existing = {*(self._store.names(folder) or ())} - {MANIFEST}
            needed = {"".join(name.partition("/")[:2]) for name in files.contents}
            if any(not is_reused or x in needed or self._run.is_weights_file(x) for x in existing):
                raise folder_taken_error(number, folder)
            markers[self._mark(number, "coming")] = number
            manifest, started = self._object(f"{number}/{MANIFEST}"), []
            try:
                old, content = manifest.read()
                self._renew_lock()
                if content is not None and not content.startswith(PLACEHOLDER):
                    raise folder_taken_error(number, folder)
                placeholder = manifest.replace(_placeholder(files.contents), old)
                started = [*files.contents]
                for name, file in files.contents.items():
                    self._upload(f"{number}/{name}", file)
                self._renew_lock()
                check_cancelled()
                manifest.replace(files.manifest(), placeholder)
            except BaseException as error:
                with suppress(OSError):
                    self._abort(version, started)
                if isinstance(error, Conflict | LockLost):
                    version.check()  # if another publisher took the number, report that instead
                raise
            with suppress(OSError):  # the version is committed, and the next writer retries this
                self._drop_markers(markers, number)

    def _abort(self, version: NewVersion, names: list[str]) -> None:
        """Clean up after a failed commit, which may have uploaded the files `names`."""
        try:
            self._renew_lock()
        except LockLost:  # the next writer has cleaned up, but an upload may have finished since
            _, content = self._object(f"{version.number}/{MANIFEST}").read()
            for name in () if version.id.encode() in (content or b"") else names:
                file = self._object(f"{version.number}/{name}")
                if self._run.is_unique_name(name):
                    file.delete()
                elif self._run.is_shard_index(name):  # it is ours if it lists one of our shards
                    meta, index = file.read()
                    if index and any(f'"{x}"'.encode() in index for x in names):
                        file.delete_if(meta)
            return
        self._drop_markers(self._clean_up(), self._run.newest_number())

    @contextmanager
    def removing(self, is_rollback: bool) -> Iterator[Removal]:
        with self._store.locked(self._root.path):
            markers = self._clean_up()
            yield Removal(partial(self._remove, markers), self._replace_manifest, self._update_file)
            with suppress(OSError):
                self._drop_markers(markers, self._run.newest_number())

    def _replace_manifest(self, number: int, content: bytes) -> None:
        old = (manifest := self._object(f"{number}/{MANIFEST}")).meta()
        self._renew_lock()
        manifest.replace(content, old)

    def _update_file(self, name: str, update: Callable[[bytes | None], bytes]) -> None:
        old, content = (file := self._object(name)).read()
        content = update(content)
        self._check_lock()
        try:
            file.replace(content, old)
        except Conflict:
            raise LockLost(self._root.path) from None
        # An ETag may be a hash of the content, so a delayed write can succeed after other writers
        # have restored the old content. The caller then gets an error, and updates the file again.
        self._check_lock()

    def _remove(self, markers: dict[str, int], number: int) -> None:
        old, content = (manifest := self._object(f"{number}/{MANIFEST}")).read()
        if content is None:
            self._renew_lock()
            return
        marker = self._mark(number, "going")
        self._renew_lock()
        try:
            manifest.replace(_placeholder(_files_in(content)), old)
        except Conflict:
            raise LockLost(self._root.path) from None
        if self._delete_files(number, "going"):
            markers[marker] = number

    def _mark(self, number: int, kind: str) -> str:
        self._object(name := f"_float-array-{number}-{os.urandom(4).hex()}.{kind}").put(b"")
        return name

    def _clean_up(self) -> dict[str, int]:
        """Delete the partly written or partly deleted versions that interrupted writers left.

        Writers flag such versions with empty marker files. Return each marker's version number, by
        the marker's name.
        """
        markers: dict[str, int] = {}
        for match in filter(None, map(_MARKER.fullmatch, self._store.names(self._root.path) or ())):
            name, number, kind = match[0], int(match[1]), match[2]
            if kind == "used" or (name not in self._handled and self._delete_files(number, kind)):
                markers[name] = number
            else:  # the marker must not be deleted, but its number still counts as used
                markers[""] = max(number, markers.get("", 0))
            self._handled.add(name)
        return markers

    def _delete_files(self, number: int, kind: str) -> bool:
        """Delete the files in the folder of version `number`, unless that version is committed.

        `kind` is "coming" if the folder was being written, or "going" if it was being deleted.
        Return False if some files could not be deleted.
        """
        manifest, folder = self._object(f"{number}/{MANIFEST}"), self._root.child(str(number))
        old, content = manifest.read()
        try:
            if content is not None and not content.startswith(PLACEHOLDER):
                if kind == "going":  # a new ETag makes the removal by a paused writer fail
                    manifest.replace(content + b" ", old)
                return True
            # Weights with no placeholder come from a delayed upload, or from float-array 0.2.0.
            unlisted = () if content else self._store.names(folder.path) or ()
            names = {*_files_in(content), *filter(self._run.is_weights_file, unlisted)}
            # A later version may use these names too, so they are deleted with a condition.
            reusable = {
                name: self._object(f"{number}/{name}").meta_or_unknown()
                for name in names
                if not self._run.is_unique_name(name)
            }
            self._renew_lock()
            placeholder = old and manifest.replace(_placeholder(names), old)
        except Conflict:  # the request of a paused writer has just taken effect
            return self._delete_files(number, kind)
        try:
            for name in names:
                if name not in reusable:
                    self._object(f"{number}/{name}").delete()
                elif reusable[name] is not None:
                    self._object(f"{number}/{name}").delete_if(reusable[name])
            if placeholder:
                self._check_lock()
                manifest.delete_if(placeholder)
        except Conflict:  # another writer has taken over
            return False
        except PermissionError as error:
            log.warning("Version %d was not deleted: %s", number, error)
            return False
        return True

    def _drop_markers(self, markers: dict[str, int], newest: int) -> None:
        """Delete the marker files that flagged versions as being written or deleted.

        If the highest marked number is above `newest`, leave a marker which records that the number
        was used, so that a later version with that number gets unique file names.
        """
        highest, retained = max(markers.values(), default=-1), None
        if highest > newest:
            used = (x for x, number in markers.items() if number == highest and x.endswith("used"))
            retained = next(used, None) or self._mark(highest, "used")
        for name in markers.keys() - {retained, ""}:
            self._check_lock()
            self._object(name).delete()


def _placeholder(names: Iterable[str]) -> bytes:
    return json.dumps({"pending": os.urandom(8).hex(), "files": sorted(names)}).encode()


def _files_in(content: bytes | None) -> list[str]:
    """Return the file names that a version's JSON manifest lists, or none if it is corrupt.

    `content` may also be the placeholder that replaces the manifest during a write or a deletion.
    """
    try:
        return [name for name in json.loads(content or b"")["files"] if is_relative(name)]
    except (ValueError, TypeError, KeyError, RecursionError):
        return []

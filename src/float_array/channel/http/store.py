"""A served run as a read-only store, so that the code which reads runs in folders can read it.

The version list gives the numbered folders, and a version's manifest gives the files in its folder.
"""

import os
import posixpath
import re
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from float_array._runtime.messages import log, printable
from float_array.channel.backend import require_channel_format
from float_array.channel.http.client import Client, Session
from float_array.channel.http.files import DownloadedFile, ServedFile
from float_array.checkpoints.runs import Manifest, checksums_of, parse_manifest
from float_array.checkpoints.version_list import MAX_LIST_BYTES, VERSION_LIST, VersionList
from float_array.errors import FormatError
from float_array.formats.validation import MAX_HEADER_BYTES, corrupt
from float_array.storage.file import MemoryFile, RandomAccessFile
from float_array.storage.remote.base import file_not_found
from float_array.storage.store import MANIFEST, Location, Store

_LIST_RETRY_SECONDS = 2.0  # for a call that must not wait long, such as `Channel.versions`
_MAX_CACHED_MANIFESTS = 8


def read_version_list(session: Session, query: dict[str, object]) -> tuple[VersionList, bytes]:
    """Download the version list with one attempt, and return it parsed and as it was sent."""
    client = session.client
    try:
        content = session.read(VERSION_LIST, query | _nonce(), MAX_LIST_BYTES)
    except FileNotFoundError:
        if not client.lacks_list:
            log.warning(
                "%s has no file %s, so it counts as a channel with no version yet. Check the URL. "
                "A run from float-array 0.2.0 has no such file, and needs `float-array serve`.",
                *(client.root, VERSION_LIST),
            )
        client.lacks_list = True
        return VersionList([], None, {}), b""
    return VersionList.parse(content, f"{client.root}/{VERSION_LIST}"), content


def _nonce() -> dict[str, object]:
    """Return a query that no cache has seen, because some caches ignore `Cache-Control`."""
    return {"nonce": os.urandom(8).hex()}


class _Published(NamedTuple):
    content: bytes
    manifest: Manifest


class ServedStore(Store):
    """The current content of a served run. Files are verified, and read in bounded memory."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._manifests: dict[int, _Published | None] = {}  # as they were last downloaded

    @property
    def root(self) -> Location:
        return Location(self, self._client.root)

    def version_list(self) -> VersionList:
        session = Session(self._client, _LIST_RETRY_SECONDS)
        return session.retry(partial(read_version_list, session, {}))[0]

    def _session(self) -> Session:
        return Session(self._client)

    def _manifest(self, number: int, fresh: bool) -> _Published | None:
        """Return a version's manifest, which is downloaded again if `fresh` is set."""
        if fresh or (found := self._manifests.get(number)) is None:
            found = self._download_manifest(number, _nonce())
            others = [x for x in self._manifests.items() if x[0] != number]
            self._manifests = dict([*others, (number, found)][-_MAX_CACHED_MANIFESTS:])
        return found

    def _download_manifest(self, number: int, query: dict[str, object]) -> _Published | None:
        name, session = f"{number}/{MANIFEST}", self._session()
        try:
            content = session.retry(partial(session.read, name, query, MAX_HEADER_BYTES))
        except FileNotFoundError:
            return None
        session.note_progress()
        if (manifest := parse_manifest(file := self._manifest_file(number, content))) is None:
            return None
        if not manifest.checksums:
            raise FormatError(
                f"{file.name} has no checksums, because float-array 0.2.0 wrote it, so a download "
                "could not be verified. Serve the run with `float-array serve`, which adds them."
            )
        if not re.fullmatch("[ -~]{1,200}", str(manifest.id)):
            raise corrupt(file, "its id is not a short ASCII string")
        return _Published(content, manifest)

    def _manifest_file(self, number: int, content: bytes) -> MemoryFile:
        file = MemoryFile(content)
        file.path = f"{self._client.root}/{number}/{MANIFEST}"
        file.name = printable(file.path)
        return file

    def _find(self, path: str) -> tuple[int, str, _Published | None]:
        """Return the number of the version that a path is in, the file name, and the manifest."""
        number, _, name = path.removeprefix(f"{self._client.root}/").partition("/")
        if not re.fullmatch("[0-9]{1,19}", number):
            return -1, name, None
        return int(number), name, self._manifest(int(number), fresh=name == MANIFEST)

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        number, name, found = self._find(path)
        if found is not None and name == MANIFEST:
            file = self._manifest_file(number, found.content)
            file.version = found.manifest.id
            return file
        if found is None or name not in found.manifest.files:
            raise file_not_found(path)
        return self._open_file(number, name, found.manifest)

    def _open_file(
        self, number: int, name: str, manifest: Manifest, kind: type[ServedFile] = ServedFile
    ) -> ServedFile:
        if (checksums := checksums_of(self.root.child(str(number)), manifest, name)) is None:
            raise corrupt(self._manifest_file(number, b""), "a file has no checksums")
        return kind(self._session(), f"{number}/{name}", manifest.id, checksums)

    def version(self, path: str) -> Hashable:
        _, name, found = self._find(path)
        return found.manifest.id if found and name in (MANIFEST, *found.manifest.files) else None

    def names(self, folder: str) -> list[str] | None:
        if folder.rstrip("/") == self._client.root:
            return [f"{number}/" for number in self.version_list().versions] or None
        _, name, found = self._find(folder)
        start, names = posixpath.join(name, ""), [*found.manifest.files, MANIFEST] if found else []
        below = [x.removeprefix(start) for x in names if x.startswith(start)]
        return sorted({"".join(x.partition("/")[:2]) for x in below}) or None

    def seems_folder(self, path: str) -> bool:
        return "/" not in path.removeprefix(self._client.root).strip("/")


class DownloadStore(ServedStore):
    """A served run as one download of a version sees it. Files are downloaded into memory.

    Each manifest and each file is downloaded once, so the view of a version never changes.

    Args:
        ids: The ID that the version list gave for a version, by number.
    """

    def __init__(self, session: Session, ids: dict[int, str]) -> None:
        super().__init__(session.client)
        self._shared_session, self._ids = session, ids
        self._files: dict[tuple[int, str], ServedFile] = {}

    def _session(self) -> Session:
        return self._shared_session

    def _manifest(self, number: int, fresh: bool) -> _Published | None:
        if number not in self._manifests:
            expected = self._ids.get(number)
            found = self._download_manifest(number, {"id": expected} if expected else _nonce())
            if found and expected not in (None, found.manifest.id):
                found = None
            self._manifests[number] = found
        return self._manifests[number]

    def is_current(self, number: int) -> bool:
        """Ask the server whether the version that this store has as `number` still exists."""
        now, seen = self._download_manifest(number, _nonce()), self._manifests.get(number)
        return now is not None and seen is not None and now.manifest.id == seen.manifest.id

    def _open_file(
        self, number: int, name: str, manifest: Manifest, kind: type[ServedFile] = DownloadedFile
    ) -> ServedFile:
        if (file := self._files.get((number, name))) is None:
            file = self._files[number, name] = super()._open_file(number, name, manifest, kind)
        require_channel_format(file)
        return file

    def forget_files(self) -> None:
        """Drop the open files. They refer to this store, so their memory would wait for the GC."""
        self._files = {}

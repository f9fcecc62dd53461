"""The base class of stores on a server, and a cache of their listings that saves requests."""

import errno
import hashlib
import posixpath
import re
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from typing import Any, TypeVar

from float_array.storage.file import RandomAccessFile
from float_array.storage.fileobj import spool_to_file
from float_array.storage.remote.cache import DownloadCacheStore
from float_array.storage.remote.errors import InvalidKey, NoCredentials, NoLength, Refused
from float_array.storage.remote.file import RemoteFile, version_from_metadata
from float_array.storage.remote.io_pool import gather
from float_array.storage.remote.obstore_client import Client, Options
from float_array.storage.store import Store

T = TypeVar("T")

# The first request for a file fetches this many bytes, which usually cover the whole header.
_HEAD_BYTES = 64 << 10
_JSON_BYTES = 8 << 20

_DATE_SECONDS = 1.1  # Last-Modified has a resolution of one second


class PartialListing(dict[str, Hashable]):
    """A folder listing that omits the names which sort before "0", such as hidden files."""


class _ContentVersion:
    """A hash of a remote file's content, to detect changes if the server sends no ETag or date.

    The hash is computed on the first comparison, which may download the file.
    """

    def __init__(self, compute: Callable[[], bytes]) -> None:
        self._compute = compute

    @cached_property
    def digest(self) -> bytes:
        return self._compute()

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, _ContentVersion) and self.digest == other.digest)

    def __hash__(self) -> int:
        return 0


class RemoteStore(Store):
    """A store on a server.

    A subclass defines `client_and_key`, and also `listing` if the server can list folders.
    """

    options: Options = {}  # noqa: RUF012
    is_immutable = False  # a path's content never changes, so it needs no ETag or date

    def client_and_key(self, path: str) -> tuple[Client, str]:
        """Return the client and object key for `path`. Raise FileNotFoundError if it has no key."""
        raise NotImplementedError

    def listing(self, folder: str) -> dict[str, Hashable] | None:
        """List `folder`, or return None if the server cannot list folders.

        The result maps each file name to the file's ETag (or else its date) and size, which change
        when the file is replaced. A subfolder's name ends with "/", and maps to None.
        """
        return None

    def using(self, options: Options, download: bool | None) -> Store:
        store = copy(self)
        store.options = dict(options)
        return DownloadCacheStore(store) if download else store

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        return gather(self.open_directly, [path])[0]

    def open_directly(self, path: str, size: int | None = None) -> RandomAccessFile:
        """Open a file on the calling thread, with one request for its first bytes.

        The whole file is downloaded if the server does not support range requests, or sends no
        ETag or date. The file's `size`, if known, is used to estimate the length of its header.
        """
        count = _HEAD_BYTES if size is None else min(max(size >> 8, 8 << 10), 4 * _HEAD_BYTES)
        count = _JSON_BYTES if path.endswith(".json") else count
        return self.client_and_key(path)[0].retry(partial(self._open, path, count))

    def _open(self, path: str, count: int | None) -> RandomAccessFile:
        client, key = self.client_and_key(path)
        try:
            reply, ranged = self._request_start(path, count)
        except NoLength:
            return self._local_copy(client.download(path, key), path, None)
        version = version_from_metadata(reply.meta)
        if isinstance(version[0], float) and abs(age := time.time() - version[0]) < _DATE_SECONDS:
            time.sleep(_DATE_SECONDS - age)  # until then, the file could change but keep its date
            reply, ranged = self._request_start(path, count)
            version = version_from_metadata(reply.meta)
        if ranged and (version[0] or self.is_immutable):
            head = b"".join(map(bytes, client.chunks(path, reply)))
            return RemoteFile(self.client_and_key, path, version[1], version, head)
        if ranged and count and count < version[1]:
            return self._open(path, None)
        return self._local_copy(client.chunks(path, reply), path, version if version[0] else None)

    def _local_copy(self, chunks: Iterable[Any], path: str, version: Hashable) -> RandomAccessFile:
        """Write a download to a temporary local file, and return that file.

        `version` is the remote file's ETag or date, and its size. If it is None, a hash of the
        content is used to detect changes instead.
        """
        hasher = hashlib.sha256()

        def hashed(chunk: Any) -> Any:
            hasher.update(chunk)
            return chunk

        file = spool_to_file(chunks if version else map(hashed, chunks), path)
        file.version = version or _ContentVersion(hasher.digest)
        return file

    def _request_start(self, path: str, count: int | None) -> tuple[Any, bool]:
        """Request the first `count` bytes of a file, or all of the file if that is not possible.

        Return the reply, and whether it is for a range. This uses GET and never HEAD, because a URL
        that is signed for GET does not allow HEAD.
        """
        client, key = self.client_and_key(path)
        try:
            if count is not None:
                return client.call_once(path, "get", key, options={"range": (0, count)}), True
        except Refused as refusal:
            if refusal.status not in (416, 501):  # the file is empty, or ranges are unsupported
                raise
        return client.call_once(path, "get", key), False

    def version(self, path: str) -> Hashable:
        try:  # ask for two bytes, because some servers mishandle a one-byte range of an empty file
            attempt = partial(self._request_start, path, 2)
            ((reply, _),) = gather(self.client_and_key(path)[0].retry, [attempt])
            version = version_from_metadata(reply.meta)
            if version[0]:
                return version
        except FileNotFoundError:
            return None
        except NoLength:
            pass
        return _ContentVersion(lambda: getattr(self.open(path, False).version, "digest", b""))

    def names(self, folder: str) -> list[str] | None:
        return sorted(gather(self.listing, [folder])[0] or ()) or None

    def map_concurrent(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return gather(fn, items)

    def cached_listing(self, path: str, soon: str = "") -> Store:
        return CachedListing(self, path, soon, {})


class CachedListing(Store):
    """A read-only view of a remote store that lists one folder once, and answers from that listing.

    Args:
        path: The folder to list. If `path` may be a file, it is opened at the same time.
        soon: A regular expression. The files whose names match it are opened at once, concurrently.
        earlier: Files that are already open, by path. Those that have not changed are reused.
    """

    def __init__(
        self, store: RemoteStore, path: str, soon: str, earlier: dict[str, RandomAccessFile]
    ) -> None:
        self._store, self._earlier, self.holds_runs = store, earlier, store.holds_runs
        self._folder = path.rstrip("/")
        self._opened: dict[str, RandomAccessFile] = {}
        self._versions: dict[str, Hashable] = {}
        self._listed: dict[str, Hashable] | None = None
        self._listing_error: Exception | None = None
        requests = [self._list]
        if not store.seems_folder(path):
            requests.append(partial(self._try_open, path))
        gather(lambda request: request(), requests)
        self.can_list = self._listed is not None
        names = self.names(path) or []
        if names and path in self._opened and not self._opened[path].size:
            del self._opened[path]  # some tools mark a folder with an empty object of its name
            self._versions[path] = None
        wanted = [name for name in names if soon and re.fullmatch(soon, name)]
        gather(self._try_open, [posixpath.join(self._folder, name) for name in wanted])

    def _list(self) -> None:
        try:
            self._listed = self._store.listing(self._folder)
        except NoCredentials:
            raise
        except (PermissionError, InvalidKey) as error:  # the files may still be readable
            self._listing_error = error.with_traceback(None)

    def _try_open(self, path: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            file = self._earlier.get(path)
            if file is None or file.version != self.version(path):
                file = self._open_listed(path)
            self._opened[path], self._versions[path] = file, file.version

    def cached_listing(self, path: str, soon: str = "") -> Store:
        return CachedListing(self._store, path, soon, self._opened)

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        if path in self._opened:
            # A copy, because `open_sibling` will refer to this store, and would form a cycle.
            file = copy(self._opened[path])
            file.version = self._opened[path].version
            return file
        if self._listing_error and path.rstrip("/") == self._folder and self.seems_folder(path):
            raise copy(self._listing_error)
        return gather(self._open_listed, [path])[0]

    def _open_listed(self, path: str) -> RandomAccessFile:
        folder, name = posixpath.split(path)
        known: Any = (self._listed or {}).get(name) if folder == self._folder else None
        file = self._store.open_directly(path, known and known[1])
        if known and not file.is_remote:
            file.version = known  # a server that decompresses a file reports another version
        return file

    def version(self, path: str) -> Hashable:
        folder, name = posixpath.split(path)
        unlisted = isinstance(self._listed, PartialListing) and name < "0"
        if self._listed is not None and folder == self._folder and not unlisted:
            return self._listed.get(name)
        if path not in self._versions:
            try:
                self._versions[path] = self._store.version(path)
            except PermissionError as error:  # how S3 reports a missing file if listing is denied
                if self._listed is not None or isinstance(error, NoCredentials):
                    raise
                self._versions[path] = None
        return self._versions[path]

    def names(self, folder: str) -> list[str] | None:
        if folder.rstrip("/") != self._folder:
            return self._store.names(folder)
        return sorted(self._listed or ()) or None

    def seems_folder(self, path: str) -> bool:
        listed = bool(self._listed) and path.rstrip("/") == self._folder
        return (listed and path not in self._opened) or self._store.seems_folder(path)

    def guess(self, paths: Iterable[str]) -> str | None:
        if self._listed is not None:
            return None
        paths = list(paths)
        return next((p for p, v in zip(paths, gather(self.version, paths), strict=True) if v), None)

    def map_concurrent(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return gather(fn, items)


def file_not_found(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file", path)

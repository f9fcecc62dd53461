"""What buckets and web sites have in common: files that a request opens, and lookups that cost."""

import errno
import hashlib
import os
import re
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from float_array.storage.file import RandomAccessFile
from float_array.storage.fileobj import spooled
from float_array.storage.remote.cache import DownloadCacheStore
from float_array.storage.remote.errors import InvalidKey, NoCredentials, NoLength, Refused
from float_array.storage.remote.file import RemoteFile, version_in
from float_array.storage.remote.io_pool import gather
from float_array.storage.remote.obstore_client import Client
from float_array.storage.remote.options import Options
from float_array.storage.store import Store

T = TypeVar("T")

# The first request for a file is for so much, in the hope that its header is no longer.
_HEAD_BYTES = 64 << 10
_JSON_BYTES = 8 << 20

_DATE_SECONDS = 1.1  # Last-Modified counts whole seconds


class PartialListing(dict[str, Hashable]):
    """A listing that lacks the names which sort before "0", such as those that start with a dot."""


class _ContentVersion:
    """For a server with no ETag or date: the hash of the file, downloaded when it is compared."""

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
    """A kind defines `route`, and `listing` if it has folders."""

    options: Options = {}  # noqa: RUF012
    is_immutable = False  # a path's content never changes, so it needs no ETag or date

    def route(self, path: str) -> tuple[Client, str]:
        """The client for a path, and the key there. Raises FileNotFoundError if it has none."""
        raise NotImplementedError

    def listing(self, folder: str) -> dict[str, Hashable] | None:
        """The version of each of `names`, with None for a folder. None if it cannot list."""
        return None

    def using(self, options: Options, download: bool | None) -> Store:
        store = copy(self)
        store.options = dict(options)
        return DownloadCacheStore(store) if download else store

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        return gather(self.opened, [path])[0]

    def opened(self, path: str, size: int | None = None) -> RandomAccessFile:
        """In one request, which also tells its size and its version.

        A file is downloaded whole if the server has no ranges, or cannot tell versions apart.
        """
        count = _HEAD_BYTES if size is None else min(max(size >> 8, 8 << 10), 4 * _HEAD_BYTES)
        client, _ = self.route(path)
        return client.retry(
            partial(self._open, path, _JSON_BYTES if ".json" in path[-5:] else count)
        )

    def _open(self, path: str, count: int | None) -> RandomAccessFile:
        client, key = self.route(path)
        try:
            reply, ranged = self._start_of(path, count)
        except NoLength:
            return self._downloaded(client.download(path, key), path, None)
        version = version_in(reply.meta)
        if isinstance(version[0], float) and abs(age := time.time() - version[0]) < _DATE_SECONDS:
            time.sleep(_DATE_SECONDS - age)  # the file could change again, and keep this date
            reply, ranged = self._start_of(path, count)
            version = version_in(reply.meta)
        if ranged and (version[0] or self.is_immutable):
            head = b"".join(map(bytes, client.chunks(path, reply)))
            return RemoteFile(self.route, path, version[1], version, head)
        if ranged and count and count < version[1]:
            return self._open(path, None)
        return self._downloaded(client.chunks(path, reply), path, version if version[0] else None)

    def _downloaded(self, chunks: Iterable[Any], path: str, version: Hashable) -> RandomAccessFile:
        hasher = hashlib.sha256()

        def hashed(chunk: Any) -> Any:
            hasher.update(chunk)
            return chunk

        file = spooled(chunks if version else map(hashed, chunks), path)
        file.version = version or _ContentVersion(hasher.digest)
        return file

    def _start_of(self, path: str, count: int | None) -> tuple[Any, bool]:
        # Never HEAD, which an address that is signed for GET does not allow.
        client, key = self.route(path)
        try:
            if count is not None:
                return client.call_once(path, "get", key, options={"range": (0, count)}), True
        except Refused as refusal:
            if refusal.status not in (416, 501):  # it is empty, or the server has no ranges
                raise
        return client.call_once(path, "get", key), False

    def version(self, path: str) -> Hashable:
        try:  # of an empty file, not all servers can answer for one byte
            attempt = partial(self._start_of, path, 2)
            version = version_in(gather(self.route(path)[0].retry, [attempt])[0][0].meta)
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
        return CachedListing(self, {}).at(path, soon)


class CachedListing(Store):
    """A served store, as one listing found it. It only reads."""

    def __init__(self, store: RemoteStore, earlier: dict[str, RandomAccessFile]) -> None:
        self._store, self._earlier, self.holds_runs = store, earlier, store.holds_runs
        self._opened: dict[str, RandomAccessFile] = {}
        self._versions: dict[str, Hashable] = {}
        self._listed: dict[str, Hashable] | None = None
        self._denied: Exception | None = None

    def at(self, path: str, soon: str) -> Self:
        self._folder = path.rstrip("/")
        looks = [self._list]
        if not self._store.seems_folder(path):
            looks.append(partial(self._try, path))
        gather(lambda look: look(), looks)
        self.can_list = self._listed is not None
        if self._listed and path in self._opened and not self._opened[path].size:
            del self._opened[path]  # some tools mark a folder with an empty object of its name
            self._versions[path] = None
        wanted = [name for name in self._listed or () if soon and re.fullmatch(soon, name)]
        gather(self._try, [os.path.join(self._folder, name) for name in wanted])
        return self

    def _list(self) -> None:
        try:
            self._listed = self._store.listing(self._folder)
        except NoCredentials:
            raise
        except (PermissionError, InvalidKey) as error:  # its files may be open to us all the same
            self._denied = error.with_traceback(None)

    def _try(self, path: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            file = self._earlier.get(path)
            if file is None or file.version != self.version(path):
                file = self._open_listed(path)
            self._opened[path], self._versions[path] = file, file.version

    def cached_listing(self, path: str, soon: str = "") -> Store:
        return CachedListing(self._store, self._opened).at(path, soon)

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        if path in self._opened:
            file = copy(self._opened[path])  # its `beside` will refer to this, which is no circle
            file.version = self._opened[path].version
            return file
        if self._denied and path.rstrip("/") == self._folder and self.seems_folder(path):
            raise copy(self._denied)
        return gather(self._open_listed, [path])[0]

    def _open_listed(self, path: str) -> RandomAccessFile:
        folder, name = os.path.split(path)
        known: Any = (self._listed or {}).get(name) if folder == self._folder else None
        file = self._store.opened(path, known and known[1])
        if (
            known and not file.is_remote
        ):  # a server that decompresses a file gives it another version
            file.version = known
        return file

    def version(self, path: str) -> Hashable:
        folder, name = os.path.split(path)
        unlisted = isinstance(self._listed, PartialListing) and name < "0"
        if self._listed is not None and folder == self._folder and not unlisted:
            return self._listed.get(name)
        if path not in self._versions:
            try:
                self._versions[path] = self._store.version(path)
            except PermissionError as error:  # S3's word for a missing file, if we may not list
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


def not_served(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file", path)

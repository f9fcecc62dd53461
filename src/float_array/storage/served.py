"""What buckets and web sites have in common: files that a request opens, and lookups that cost."""

import errno
import os
import re
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, Self, TypeVar

from float_array.storage.bytes import Bytes
from float_array.storage.client import Client, Options, Refused, explained
from float_array.storage.downloads import Downloads
from float_array.storage.network import together
from float_array.storage.ranges import RemoteFile, version_in
from float_array.storage.store import Store
from float_array.storage.streams import spooled

T = TypeVar("T")

# The first request for a file is for so much, in the hope that its header is no longer.
_HEAD_BYTES = 64 << 10
_JSON_BYTES = 8 << 20


class Served(Store):
    """A kind defines `route`, and `listing` if it has folders."""

    options: Options = {}  # noqa: RUF012

    def route(self, path: str) -> tuple[Client, str]:
        """The client for a path, and the key there. Raises FileNotFoundError if it has none."""
        raise NotImplementedError

    def listing(self, folder: str) -> dict[str, Hashable] | None:
        """The version of each of `names`, with None for a folder. None if it cannot list."""
        return None

    def using(self, options: Options, download: bool | None) -> Store:
        store = copy(self)
        store.options = dict(options)
        return Downloads(store) if download else store

    def open(self, path: str, mmap: bool) -> Bytes:
        return together(self.opened, [path])[0]

    def opened(self, path: str, size: int | None = None) -> Bytes:
        """In one request, which also tells its size and its version."""
        count = _HEAD_BYTES if size is None else min(max(size >> 8, 8 << 10), 4 * _HEAD_BYTES)
        answer, ranged = self._start_of(path, _JSON_BYTES if path.endswith(".json") else count)
        size, version = answer.meta["size"], version_in(answer.meta)
        if ranged:
            head = bytes(explained(path, answer.bytes))
            return RemoteFile(self.route, path, answer.meta["size"], version, head)
        parts = iter(partial(explained, path, next, answer.stream(1 << 20), b""), b"")
        file = spooled(parts, path)
        file.version = version
        return file

    def _start_of(self, path: str, count: int) -> tuple[Any, bool]:
        # Never HEAD, which an address that is signed for GET does not allow.
        client, key = self.route(path)
        try:
            return client.call(path, "get", key, options={"range": (0, count)}), True
        except Refused as refusal:
            if refusal.status not in (416, 501):  # it is empty, or the server has no ranges
                raise
        return client.call(path, "get", key), False

    def version(self, path: str) -> Hashable:
        try:  # of an empty file, not all servers can answer for one byte
            return together(lambda at: version_in(self._start_of(at, 2)[0].meta), [path])[0]
        except FileNotFoundError:
            return None

    def names(self, folder: str) -> list[str] | None:
        return sorted(together(self.listing, [folder])[0] or ()) or None

    def each(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return together(fn, items)

    def glance(self, path: str, soon: str = "") -> Store:
        return Glance(self, {}).at(path, soon)


class Glance(Store):
    """A served store, as one listing found it. It only reads."""

    def __init__(self, store: Served, earlier: dict[str, Bytes]) -> None:
        self._store, self._earlier = store, earlier
        self._opened: dict[str, Bytes] = {}
        self._versions: dict[str, Hashable] = {}
        self._listed: dict[str, Hashable] | None = None
        self._denied: PermissionError | None = None

    def at(self, path: str, soon: str) -> Self:
        self._folder = path.rstrip("/")
        looks = [self._list]
        if not self._store.seems_folder(path):
            looks.append(partial(self._try, path))
        together(lambda look: look(), looks)
        wanted = [name for name in self._listed or () if soon and re.fullmatch(soon, name)]
        together(self._try, [os.path.join(self._folder, name) for name in wanted])
        return self

    def _list(self) -> None:
        try:
            self._listed = self._store.listing(self._folder)
        except PermissionError as error:  # its files may be open to us all the same
            self._denied = error.with_traceback(None)

    def _try(self, path: str) -> None:
        with suppress(FileNotFoundError, PermissionError):
            file = self._earlier.get(path)
            if file is None or file.version != self.version(path):
                file = self._store.opened(path)
            self._opened[path], self._versions[path] = file, file.version

    def glance(self, path: str, soon: str = "") -> Store:
        return Glance(self._store, self._opened).at(path, soon)

    def open(self, path: str, mmap: bool) -> Bytes:
        if path in self._opened:
            return copy(self._opened[path])  # its `beside` will refer to this, which is no circle
        if self._denied and path.rstrip("/") == self._folder and self.seems_folder(path):
            raise copy(self._denied)
        folder, name = os.path.split(path)
        known: Any = (self._listed or {}).get(name) if folder == self._folder else None
        return together(lambda at: self._store.opened(at, known and known[1]), [path])[0]

    def version(self, path: str) -> Hashable:
        folder, name = os.path.split(path)
        if self._listed is not None and folder == self._folder:
            return self._listed.get(name)
        if path not in self._versions:
            try:
                self._versions[path] = self._store.version(path)
            except PermissionError:  # what S3 says of a missing file, to those who may not list
                if self._listed is not None:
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
        return next(
            (p for p, v in zip(paths, together(self.version, paths), strict=True) if v), None
        )

    def each(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return together(fn, items)


def not_served(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file", path)

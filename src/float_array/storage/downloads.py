"""`download=True`: a store's files, each fetched once into a local cache, and opened there."""

import hashlib
import os
import shutil
from collections.abc import Hashable, Iterable

from float_array._runtime.scope import sheltered
from float_array.storage.bytes import Bytes
from float_array.storage.content import Verbatim
from float_array.storage.local import LOCAL, make_folder
from float_array.storage.store import Store


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


class Downloads(Store):
    """The cache has FOLDER/NAME/VERSION/name, in digests, and only the latest of each."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def open(self, path: str, mmap: bool) -> Bytes:
        return sheltered(self._open, path, mmap)

    def _open(self, path: str, mmap: bool) -> Bytes:
        remote = self._store.open(path, False)
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder, name = os.path.split(path)
        shelf = os.path.join(os.path.abspath(cache), "float-array", _digest(folder))
        make_folder(home := os.path.join(shelf, _digest(name)))
        # A server that gives neither a tag nor a date cannot tell us that nothing has changed.
        told = isinstance(remote.version, tuple) and remote.version[0]
        version = _digest(remote.version if told else os.urandom(8))
        with LOCAL.locked(home):  # so that of many processes, one fetches it
            if not os.path.exists(local := os.path.join(home, version, name)):
                _keep_only(home, [])
                if names := self._store.names(folder):
                    _keep_only(shelf, map(_digest, [name, *names]))
                with LOCAL.draft(os.path.dirname(local)) as draft:
                    draft.write(name, Verbatim(remote))
                    draft.publish(name)
            file = LOCAL.open(local, mmap)
        file.name, file.version = remote.name, remote.version
        return file

    def version(self, path: str) -> Hashable:
        return self._store.version(path)

    def names(self, folder: str) -> list[str] | None:
        return self._store.names(folder)

    def seems_folder(self, path: str) -> bool:
        return self._store.seems_folder(path)

    def guess(self, paths: Iterable[str]) -> str | None:
        return self._store.guess(paths)

    def glance(self, path: str, soon: str = "") -> Store:
        return Downloads(self._store.glance(path, soon))


def _keep_only(folder: str, names: Iterable[str]) -> None:
    for name in set(os.listdir(folder)).difference(names):
        shutil.rmtree(os.path.join(folder, name), ignore_errors=True)

"""A store and a format that are defined outside the library, with as few methods as possible."""

import itertools
import json
import threading
from types import SimpleNamespace

import numpy as np

import float_array as fa
from float_array.formats.registry import Format
from float_array.storage.file import MemoryFile
from float_array.storage.manifest_commit import LockingStore
from float_array.storage.registry import STORES
from float_array.storage.store import Location, Store, Transaction
from float_array.storage.writable import CopyWriter


class Bucket(Store):
    """Supports `load` and `save`. It has no rename, no lock and no positional write."""

    def __init__(self):
        self.objects, self._versions = {}, itertools.count()

    def open(self, path, mmap):
        if (file := self.objects.get(path)) is None:
            raise FileNotFoundError(2, "No such object", path)
        return file

    def version(self, path):
        return getattr(self.objects.get(path), "version", None)

    def names(self, folder):
        start = folder.rstrip("/") + "/"
        below = [path.removeprefix(start) for path in [*self.objects] if path.startswith(start)]
        return sorted({"".join(name.partition("/")[:2]) for name in below}) or None

    def transaction(self, folder, like=()):
        return Uploads(self, folder)

    def put(self, path, content):
        file = MemoryFile(content)
        file.path, file.name, file.version = path, path, next(self._versions)
        self.objects[path] = file

    def remove(self, *paths):
        for path in paths:
            self.objects.pop(path, None)


class LockingBucket(Bucket, LockingStore):
    """Also holds channels, since it has a lock."""

    def __init__(self):
        super().__init__()
        self._lock = threading.RLock()

    def locked(self, folder):
        return self._lock


def register(store, monkeypatch):
    """Make `toy://` lead to `store` during one test, and return the URL of an empty folder."""
    monkeypatch.setitem(STORES, "toy", lambda url: Location(store, url))
    return "toy://bucket/run"


class Uploads(Transaction):
    def __enter__(self):
        self._parts = {}
        return self

    def __exit__(self, *_):
        self._parts.clear()

    def write(self, name, content, advance=lambda _: None):
        parts = self._parts[name] = []
        stream = SimpleNamespace(write=lambda x: parts.append(bytes(x)) or len(x), flush=list)
        content.write(stream, advance)

    def publish(self, *names):
        for name in names:
            self.store.put(self.final(name), b"".join(self._parts[name]))


def read_toy(file):
    lists = json.loads(file.read(4, file.size - 4))
    return fa.WeightMap({name: np.array(*fields) for name, fields in lists.items()})


def write_toy(arrays, metadata):
    lists = {name: (np.asarray(x).tolist(), x.dtype.name) for name, x in arrays.items()}
    return CopyWriter(MemoryFile(b"TOY!" + json.dumps(lists).encode()))


TOY = Format("toy", (".toy",), rb"TOY!", read_toy, write_toy)

"""A store and a format from outside the library. The store has no rename, lock or pwrite."""

import itertools
import json
from types import SimpleNamespace

import numpy as np

import float_array as fa
from float_array.formats.registry import Format
from float_array.storage.file import MemoryFile
from float_array.storage.store import Store, Transaction
from float_array.storage.writable import CopyWriter


class Bucket(Store):
    def __init__(self):
        self.objects, self._versions = {}, itertools.count()

    def open(self, path, mmap):
        if path not in self.objects:
            raise FileNotFoundError(2, "No such object", path)
        return self.objects[path]

    def version(self, path):
        return self.objects[path].version if path in self.objects else None

    def names(self, folder):
        start = folder.rstrip("/") + "/"
        below = [path.removeprefix(start) for path in self.objects if path.startswith(start)]
        return sorted({"".join(name.partition("/")[:2]) for name in below}) or None

    def transaction(self, folder, like=()):
        return Uploads(self, folder)

    def put(self, path, content):
        self.objects[path] = file = MemoryFile(content)
        file.path, file.name, file.version = path, path, next(self._versions)

    def remove(self, *paths):
        for path in paths:
            self.objects.pop(path, None)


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

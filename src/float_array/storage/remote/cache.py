"""The cache on the local disk that `download=True` downloads remote files into."""

import hashlib
import json
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from float_array._runtime.cancel_scope import run_shielded
from float_array.storage.checksums import Checksummed, Checksums
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_file import make_folder
from float_array.storage.local_locks import host_lock
from float_array.storage.local_store import LOCAL
from float_array.storage.store import Store, StoreWrapper
from float_array.storage.writable import CopyWriter
from float_array.system import is_plain_name, long_path

T = TypeVar("T")

_NOTE = "note.json"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


class DownloadCacheStore(StoreWrapper):
    """A wrapper for a remote store that downloads each file once, and opens the local copy.

    A copy is stored as FOLDER/NAME/VERSION/name, where the first three parts are hashes of the
    file's folder, name, and ETag or date. Only the latest content of a file is cached. The file
    FOLDER/NAME/note.json holds the URL and the checksums of the copy.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._prune_token = [None]  # shared by copies of this store, so that only one prunes

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        return run_shielded(self._open, path, mmap)

    def map_concurrent(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return [fn(item) for item in items]  # each download already sends many requests

    def _open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        remote = self.inner.open(path, False)
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        cache, (folder, name) = Path(root, "float-array").absolute(), posixpath.split(path)
        make_folder(entry := long_path(str(cache / _digest(folder) / _digest(name))))
        if not is_plain_name(name):  # such as "NUL" or "C:a" on Windows
            name = "_" + re.sub(r"[^\w.]|\.$", "_", name)
        # Without an ETag or a date, a change cannot be detected, so download the file every time.
        version = _digest(remote.version if isinstance(remote.version, tuple) else os.urandom(8))
        local, note = os.path.join(entry, version, name), Path(entry, _NOTE)
        with host_lock(entry):  # so that only one process downloads the file
            if not _is_intact(local, note):
                self._prune(cache, path)
                for old in os.listdir(entry):
                    shutil.rmtree(os.path.join(entry, old), ignore_errors=True)
                with LOCAL.transaction(os.path.dirname(local)) as transaction:
                    transaction.write(name, content := Checksummed(CopyWriter(remote)))
                    fields = {"url": path, **content.checksums.to_json()}
                    note.write_bytes(json.dumps(fields).encode())
                    transaction.publish(name)
            file = LOCAL.open(local, mmap)
        file.name, file.version = remote.name, remote.version
        return file

    def _prune(self, cache: Path, path: str) -> None:
        """Delete cached files that are gone from the server.

        Only the folder of `path` and its sibling folders are checked, and only on the first call.
        """
        try:
            self._prune_token.pop()
        except IndexError:
            return
        parent, notes = posixpath.dirname(posixpath.dirname(path)), {}
        for note in cache.glob(f"*/*/{_NOTE}"):
            with suppress(OSError, ValueError, KeyError):
                url = json.loads(note.read_bytes())["url"]
                if url != path and posixpath.dirname(posixpath.dirname(url)) == parent:
                    notes[url] = note
        with suppress(OSError):
            versions = self.inner.map_concurrent(self.version, notes)
            for note, version in zip(notes.values(), versions, strict=True):
                if version is None:
                    with suppress(OSError):
                        _remove_entry(Path(long_path(str(note.parent))))


def _remove_entry(entry: Path) -> None:
    """Delete a cached file. If it is in use on Windows, its note stays, for the next attempt."""
    for copy in filter(Path.is_dir, [*entry.iterdir()]):
        shutil.rmtree(copy)
    shutil.rmtree(entry)
    entry.parent.rmdir()


def _is_intact(path: str, note: Path) -> bool:
    """Return whether a cached file exists and matches its checksums. This reads the whole file."""
    try:
        file = LOCAL.open(path, False)
        checksums = Checksums.from_json(json.loads(note.read_bytes()))
        return file.size == checksums.size and not checksums.damaged_parts(file)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False

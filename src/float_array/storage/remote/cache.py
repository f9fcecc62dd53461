"""`download=True`: a store's files, each fetched once into a local cache, and opened there."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from float_array._runtime.cancel_scope import run_shielded
from float_array.storage.checksums import Checksummed, Checksums
from float_array.storage.file import RandomAccessFile
from float_array.storage.local_locks import host_lock
from float_array.storage.local_store import LOCAL, make_folder
from float_array.storage.store import Store, StoreWrapper
from float_array.storage.writable import CopyWriter

T = TypeVar("T")

_NOTE = "note.json"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


class DownloadCacheStore(StoreWrapper):
    """The cache has FOLDER/NAME/VERSION/name, in digests, and only the latest version of each.

    FOLDER/NAME/note.json has the file's URL, and the checksums of its download.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._unpruned = [None]

    def open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        return run_shielded(self._open, path, mmap)

    def map_concurrent(self, fn: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return [fn(item) for item in items]  # each download has many requests out already

    def _open(self, path: str, mmap: bool | None) -> RandomAccessFile:
        remote = self.inner.open(path, False)
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        cache, (folder, name) = Path(root, "float-array").absolute(), os.path.split(path)
        make_folder(home := str(cache / _digest(folder) / _digest(name)))
        # A server that gives neither a tag nor a date cannot tell us that nothing has changed.
        version = _digest(remote.version if isinstance(remote.version, tuple) else os.urandom(8))
        local, note = os.path.join(home, version, name), Path(home, _NOTE)
        with host_lock(home):  # so that of many processes, one fetches it
            if not _is_intact(local, note):
                self._prune(cache, path)
                for old in os.listdir(home):
                    shutil.rmtree(os.path.join(home, old), ignore_errors=True)
                with LOCAL.transaction(os.path.dirname(local)) as draft:
                    draft.write(name, content := Checksummed(CopyWriter(remote)))
                    note.write_text(json.dumps({"url": path, **content.checksums.to_json()}))
                    draft.publish(name)
            file = LOCAL.open(local, mmap)
        file.name, file.version = remote.name, remote.version
        return file

    def _prune(self, cache: Path, path: str) -> None:
        """Remove what the server no longer has, of this folder and of the folders beside it."""
        try:
            self._unpruned.pop()
        except IndexError:
            return
        parent, notes = os.path.dirname(os.path.dirname(path)), {}
        for note in cache.glob(f"*/*/{_NOTE}"):
            with suppress(OSError, ValueError, KeyError):
                url = json.loads(note.read_bytes())["url"]
                if url != path and os.path.dirname(os.path.dirname(url)) == parent:
                    notes[url] = note
        with suppress(OSError):
            for url, version in zip(
                notes, self.inner.map_concurrent(self.version, notes), strict=True
            ):
                if version is None:
                    shutil.rmtree(notes[url].parent, ignore_errors=True)
                    with suppress(OSError):
                        notes[url].parent.parent.rmdir()


def _is_intact(path: str, note: Path) -> bool:
    """Whether a download is there, and passes its checksums. Reads all of it."""
    try:
        file, checksums = (
            LOCAL.open(path, False),
            Checksums.from_json(json.loads(note.read_bytes())),
        )
        return file.size == checksums.size and not checksums.damaged_parts(file)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False

"""Binary file objects, to load from and to save to."""

import io
import os
import threading
from collections.abc import Hashable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

from float_array._runtime.cancel_scope import check_cancelled
from float_array._runtime.messages import printable, quoted
from float_array.errors import DTypeError, FormatError
from float_array.storage.file import FileSlice, MemoryFile, RandomAccessFile
from float_array.storage.local_file import FileHandle, LocalFile
from float_array.storage.mmap import Descriptor
from float_array.storage.store import Store, Transaction
from float_array.storage.writable import FileWriter, ProgressCallback
from float_array.system.files import write_at

_STEP_BYTES = 4 << 20


def spooled(parts: Iterable[bytes], path: str) -> RandomAccessFile:
    """What can be read only once and in order, made fit to read anywhere."""
    file = LocalFile.temporary(None)
    for part in parts:
        check_cancelled()
        write_at(file.descriptor.fd, memoryview(part), file.size)
        file.size += len(part)
    whole = FileSlice(file.completed(mmap=False), 0, file.size)
    whole.path, whole.name = path, printable(path)
    return whole


def _checked(stream: Any, method: str) -> str:
    """What to call it."""
    if isinstance(stream, io.TextIOBase) or not hasattr(stream, method):
        raise DTypeError(
            f"Expected a path, or a file object that is open in binary mode, not "
            f"{type(stream).__name__}. For bytes in memory, use io.BytesIO."
        )
    name = getattr(stream, "name", None)
    return printable(name) if isinstance(name, str) and "?" not in name else "the file object"


def bytes_in(stream: Any) -> RandomAccessFile:
    """From its position on; or from its start if it is at its end, as after a save.

    What its owner could write to through it is copied first.
    """
    if isinstance(stream, bytes | bytearray | memoryview):
        return MemoryFile(bytes(stream))
    name = _checked(stream, "read")
    if not getattr(stream, "seekable", partial(hasattr, stream, "seek"))():
        return spooled(iter(partial(stream.read, _STEP_BYTES), b""), name)
    start = stream.tell()
    stream.seek(0, os.SEEK_END)
    start, end = start if start < stream.tell() else 0, stream.tell()
    whole: RandomAccessFile
    if type(stream) is io.BytesIO:
        whole = MemoryFile(stream.getvalue())  # which shares its memory until it is written to
    elif getattr(stream, "writable", bool)():
        stream.seek(start)
        return spooled(iter(partial(stream.read, _STEP_BYTES), b""), name)
    elif type(getattr(stream, "raw", stream)) is io.FileIO:
        whole = LocalFile(FileHandle(Descriptor(os.dup(stream.fileno()))), name, mmap=False)
    else:
        whole = SeekableFile(stream, end)
    whole.name = name
    return FileSlice(whole, start, end - start)


class SeekableFile(RandomAccessFile):
    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self.size = stream, size
        self._lock, self._process = threading.RLock(), os.getpid()

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        if self._process != os.getpid():
            raise self._lost("shares its position with the process that this one forked from", what)
        with self._lock:
            if getattr(self._stream, "closed", False):
                raise self._lost("was closed", what)
            self._stream.seek(offset)
            while out:
                if not (part := self._stream.read(min(len(out), _STEP_BYTES))):
                    raise self._lost("was cut short", what)
                out[: len(part)], out = part, out[len(part) :]

    def _lost(self, cause: str, what: str) -> FormatError:
        return FormatError(
            f"{quoted(what) if what else 'The rest'} cannot be read, since {self.name} {cause}. "
            "Values are read when they are needed: call materialize().wait() before that."
        )


class StreamStore(Store):
    """Takes one file, under any name. What was written cannot be taken back."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.name = stream, _checked(stream, "write")

    def version(self, path: str) -> Hashable:
        return None

    def names(self, folder: str) -> list[str] | None:
        return None

    def real(self, path: str) -> str:
        return f"file object {id(self.stream)}"

    def remove(self, *paths: str) -> None:
        pass

    def transaction(self, folder: str, like: Iterable[str] = ()) -> Transaction:
        return StreamTransaction(self, self.stream)


class StreamTransaction(Transaction):
    def __init__(self, store: StreamStore, stream: IO[bytes]) -> None:
        super().__init__(store, store.name)
        self._stream = stream

    def __exit__(self, *_: object) -> None:
        pass

    def unused_name(self, name: str, delegated: bool = False) -> str:
        raise FormatError(f"Shards cannot go into {self.folder}. Save to a folder, or as one file.")

    def write(
        self, name: str, content: FileWriter, advance: ProgressCallback = lambda _: None
    ) -> None:
        stream: Any = SimpleNamespace(write=self._write)
        content.write(stream, advance)

    def _write(self, content: Any) -> None:
        view = memoryview(content)
        while view:  # a raw stream may take less. Others may keep what they get, so it is a copy
            count = self._stream.write(part := bytes(view[:_STEP_BYTES]))
            if count is None and isinstance(self._stream, io.RawIOBase):
                raise BlockingIOError(f"{self.folder} would block. Save to one that waits.")
            view = view[len(part) if count is None else count :]

    def publish(self, *names: str) -> None:
        getattr(self._stream, "flush", int)()

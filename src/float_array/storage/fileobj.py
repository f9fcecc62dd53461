"""Adapters that let `load` and `save` use a Python file object in place of a path."""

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
from float_array.system import reopen_for_reading, write_at

_COPY_BYTES = 4 << 20


def spool_to_file(buffers: Iterable[bytes], path: str) -> RandomAccessFile:
    """Copy a stream of bytes into a temporary file, so that it can be read at any offset."""
    file = LocalFile.temporary(None)
    for data in buffers:
        check_cancelled()
        write_at(file.descriptor.fd, memoryview(data), file.size)
        file.size += len(data)
    result = FileSlice(file.completed(mmap=False), 0, file.size)
    result.path, result.name = path, printable(path)
    return result


def _checked_name(stream: Any, method: str) -> str:
    """Check that `stream` is a binary file object with `method`, and return a name for messages."""
    if isinstance(stream, io.TextIOBase) or not hasattr(stream, method):
        raise DTypeError(
            f"Expected a path, or a file object that is open in binary mode, not "
            f"{type(stream).__name__}. For bytes in memory, use io.BytesIO."
        )
    name = getattr(stream, "name", None)
    return printable(name) if isinstance(name, str) and "?" not in name else "the file object"


def open_file_object(stream: Any) -> RandomAccessFile:
    """Return the content of a file object, from its current position, as a `RandomAccessFile`.

    A stream that is at its end, as after a save, is read from its start. A stream that is writable
    or not seekable is copied first.
    """
    if isinstance(stream, bytes | bytearray | memoryview):
        return MemoryFile(bytes(stream))
    name = _checked_name(stream, "read")
    if not getattr(stream, "seekable", partial(hasattr, stream, "seek"))():
        return spool_to_file(iter(partial(stream.read, _COPY_BYTES), b""), name)
    start = stream.tell()
    stream.seek(0, os.SEEK_END)
    start, end = start if start < stream.tell() else 0, stream.tell()
    result: RandomAccessFile
    if type(stream) is io.BytesIO:
        result = MemoryFile(stream.getvalue())  # zero-copy until the stream is written to
    elif getattr(stream, "writable", bool)():
        stream.seek(start)
        return spool_to_file(iter(partial(stream.read, _COPY_BYTES), b""), name)
    elif type(getattr(stream, "raw", stream)) is io.FileIO:
        result = LocalFile(
            FileHandle(Descriptor(reopen_for_reading(stream.fileno()))), name, mmap=False
        )
    else:
        result = SeekableFile(stream, end)
    result.name = name
    return FileSlice(result, start, end - start)


class SeekableFile(RandomAccessFile):
    """Reads a seekable Python file object on demand, from one thread at a time."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self.size = stream, size
        self._lock, self._process = threading.RLock(), os.getpid()

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        if self._process != os.getpid():
            cause = "shares its position with the process that this one forked from"
            raise self._unreadable_error(cause, what)
        with self._lock:
            if getattr(self._stream, "closed", False):
                raise self._unreadable_error("was closed", what)
            self._stream.seek(offset)
            while out:
                if not (data := self._stream.read(min(len(out), _COPY_BYTES))):
                    raise self._unreadable_error("was truncated", what)
                out[: len(data)], out = data, out[len(data) :]

    def _unreadable_error(self, cause: str, what: str) -> FormatError:
        return FormatError(
            f"{quoted(what) if what else 'The data'} cannot be read, since {self.name} {cause}. "
            "Values are read when they are needed: call materialize().wait() to read them first."
        )


class StreamStore(Store):
    """A write-only store that sends one file, whatever its name, to a Python file object."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.name = stream, _checked_name(stream, "write")

    def version(self, path: str) -> Hashable:
        return None

    def names(self, folder: str) -> list[str] | None:
        return None

    def real(self, path: str) -> str:
        return f"file object {id(self.stream)}"

    def remove(self, *paths: str) -> None:
        pass

    def transaction(self, folder: str, like: Iterable[str] = ()) -> Transaction:
        return StreamTransaction(self)


class StreamTransaction(Transaction):
    """Writes straight to a file object, so a failed save cannot take back what it has written."""

    def __init__(self, store: StreamStore) -> None:
        super().__init__(store, store.name)
        self._stream = store.stream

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
        # A raw stream may accept only some of the bytes. Any stream may hold on to the object that
        # it is given, so it gets a copy.
        while view:
            count = self._stream.write(data := bytes(view[:_COPY_BYTES]))
            if count is None and isinstance(self._stream, io.RawIOBase):
                raise BlockingIOError(f"{self.folder} would block. Save to a blocking stream.")
            view = view[len(data) if count is None else count :]

    def publish(self, *names: str) -> None:
        getattr(self._stream, "flush", int)()

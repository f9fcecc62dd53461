"""Reads and memory-maps local files, with a limit on the number of open file descriptors."""

import os
import stat
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from float_array._runtime.messages import printable, quoted
from float_array.base.dtypes import NDArray
from float_array.errors import FormatError
from float_array.storage.file import RandomAccessFile
from float_array.storage.mmap import Descriptor, ProcFd, descriptor_budget, map_bytes
from float_array.system import (
    Permissions,
    copy_permissions,
    hostname,
    is_network_disk,
    large_temp_folder,
    long_path,
    open_file,
    read_into_at,
    real_path,
    sync_folder,
)

_network_disks: dict[int, bool] = {}  # by device

# The handles that have a descriptor and a path, least recently used first.
_recent: OrderedDict[int, weakref.ref["FileHandle"]] = OrderedDict()


class _CheckedFiles(threading.local):
    files: "set[LocalFile] | None" = None


_checked = _CheckedFiles()


@contextmanager
def checking_each_file_once() -> Iterator[None]:
    """Return a context that checks less often whether memory-mapped files were modified.

    Each file is checked at its first use and when the context exits, instead of for each tensor.
    """
    outer, files = _checked.files, set[LocalFile]()
    try:
        _checked.files = files
        yield
    finally:
        _checked.files = outer
    for file in files:
        file.check_unchanged()


class FileHandle:
    """Keeps an opened local file readable without always holding a file descriptor for it.

    When too many files are open, the least recently used one is closed, and is reopened by its path
    when it is needed. In the meantime a memory map preserves its content, in case the path is
    replaced.
    """

    def __init__(self, descriptor: Descriptor, path: str | None = None) -> None:
        """Take over an open file. `path` is where to reopen it if `descriptor` has to be closed.

        With None, the descriptor is never closed early. With "", it may be closed but not reopened.
        """
        self.status, self._path = descriptor.status, path and long_path(os.path.abspath(path))
        self.fallback_mapping: NDArray | None = None
        self._use(descriptor)

    def descriptor(self) -> Descriptor | None:
        """Return a descriptor, which stays open while the caller holds a reference to it.

        Return None if the file was closed and its path no longer leads to the same file.
        """
        descriptor = self._descriptor
        if descriptor is not None:
            with suppress(KeyError):
                _recent.move_to_end(id(self))
        elif (address := self.address()) is not None:
            with suppress(FileNotFoundError):
                found = Descriptor(open_file(address.path, os.O_RDONLY))
                descriptor = self._use(found) if address.is_current(found.fd) else None
        return descriptor

    def address(self) -> ProcFd | None:
        """Return the file's path, device and inode, or None if it was replaced or removed."""
        status = self.status
        address = ProcFd(self._path or "", status.st_dev, status.st_ino, status.st_size)
        return address if address.is_current() else None

    def _use(self, descriptor: Descriptor) -> Descriptor:
        """Hold `descriptor`, and close the least recently used files if too many are open."""
        self._descriptor: Descriptor | None = descriptor
        if self._path is not None:
            _recent[id(self)] = weakref.ref(self, partial(_recent.pop, id(self)))
            with suppress(KeyError):
                for _ in range(len(_recent) - descriptor_budget()):
                    if (oldest := _recent.popitem(last=False)[1]()) is not None:
                        oldest._close()
        return descriptor

    def _close(self) -> None:
        descriptor, size = self._descriptor, self.status.st_size
        # On a network disk, reading the mapping of a deleted file is a bus error.
        if self._path and (device := self.status.st_dev) not in _network_disks:
            _network_disks[device] = is_network_disk(device, self._path)
        is_safe = not self._path or not _network_disks[self.status.st_dev]
        if descriptor and self.fallback_mapping is None and size and is_safe:
            with suppress(OSError):
                self.fallback_mapping = map_bytes(descriptor.fd, size, None)
        self._descriptor = None


class LocalFile(RandomAccessFile):
    """An open local file, whose content stays readable if the file is replaced or removed.

    If the file is modified in place, reads raise FormatError.
    """

    checksums: Any = None
    _is_temporary = False

    def __init__(self, handle: FileHandle, path: str, mmap: bool | None) -> None:
        self._handle, self.path, self.name = handle, path, printable(path)
        self.size, self.version = handle.status.st_size, version_of(handle.status)
        self.mmap = mmap
        self._mapped: NDArray | None = None

    @classmethod
    def open(cls, path: str | os.PathLike[str], mmap: bool | None = True) -> "LocalFile":
        descriptor, path = Descriptor(open_file(path, os.O_RDONLY)), os.fspath(path)
        if not stat.S_ISREG(descriptor.status.st_mode):
            raise FormatError(
                f"{printable(path)} is not a regular file. Copy its content to a file first."
            )
        return cls(FileHandle(descriptor, path), path, mmap)

    @classmethod
    def temporary(cls, folder: str | os.PathLike[str] | None) -> "LocalFile":
        """Create an empty file with no name, which the system deletes when it is last closed."""
        import tempfile  # slow to import

        if folder is None:
            folder = ("TMPDIR" not in os.environ and large_temp_folder()) or tempfile.gettempdir()
        with tempfile.TemporaryFile(dir=long_path(os.fspath(folder))) as file:
            handle = FileHandle(Descriptor(os.dup(file.fileno())))
        temporary = cls(handle, f"a temporary file in {folder} (set TMPDIR to move it)", False)
        temporary._is_temporary = True
        return temporary

    def completed(self, mmap: bool) -> "LocalFile":
        """Return a file for reading this temporary file, once it has been completely written."""
        file = LocalFile(FileHandle(Descriptor(os.dup(self.descriptor.fd)), ""), self.path, mmap)
        file._is_temporary = True  # Windows may still update the mtime, since the file stays open
        return file

    @property
    def descriptor(self) -> Descriptor:
        if (descriptor := self._handle.descriptor()) is None:
            raise FormatError(
                f"{self.name} was replaced or removed after it was opened, and too many files "
                "were open to keep it open. Load it again, or raise the limit with `ulimit -n`."
            )
        return descriptor

    def allow_mapping(self) -> None:
        self.mmap = self.mmap is not False

    def check_unchanged(self) -> None:
        """Raise FormatError if the file was rewritten in place."""
        if (descriptor := self._handle.descriptor()) is not None:
            self._check_unchanged(descriptor, "")

    def use_checksums(self, checksums: Any) -> None:
        self.checksums = checksums

    def pickles_by_reference(self) -> bool:
        return self._handle.address() is not None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the file's location, not its bytes. Unpickling raises if the content is gone."""
        address = ProcFd.of(self.descriptor, self._handle.status)
        arguments = real_path(self.path), hostname(), address
        state = {"checksums": self.checksums, "mmap": self.mmap}
        return _reopen, (*arguments, self._handle.status.st_mtime_ns), state

    def mapped(self, start: int, stop: int) -> NDArray | None:
        if not (self.mmap and self.size):
            return None
        if (checked := _checked.files) is None or self not in checked:
            if (descriptor := self._handle.descriptor()) is not None:
                self._check_unchanged(descriptor, "")
            if self._mapped is None and descriptor is not None:
                self._mapped = map_bytes(descriptor.fd, self.size, self._handle)
            if checked is not None:
                checked.add(self)
        if self._mapped is not None and self.checksums is not None:
            self.checksums.verify(self, start, stop)
        return self._mapped

    def read_into(self, offset: int, out: memoryview, what: str = "") -> None:
        self.read_runs(offset, (0,) if out else (), len(out) or 1, out, what)

    def head(self, count: int) -> bytes:
        """Return the first bytes without verifying checksums, to detect the file's format.

        These bytes may reach into a corrupt tensor, which must not make the other tensors
        unreadable.
        """
        content = bytearray(min(count, self.size))
        self._read(self._handle.descriptor(), "", 0, memoryview(content))
        return bytes(content)

    def read_runs(
        self, offset: int, starts: Iterable[int], run: int, out: memoryview, what: str
    ) -> None:
        descriptor = self._handle.descriptor()
        read = partial(self._read, descriptor, what)
        if self.checksums is not None:
            read = partial(self.checksums.read, self, read)
        for at, start in zip(range(0, len(out), run), starts, strict=True):
            read(offset + start, out[at : at + run])
        if descriptor is not None:  # check last, because a write sets the mtime before the data
            self._check_unchanged(descriptor, what)

    def _read(self, descriptor: Descriptor | None, what: str, offset: int, out: Any) -> None:
        if descriptor is None and (fallback_mapping := self._handle.fallback_mapping) is not None:
            memoryview(out)[:] = fallback_mapping[offset : offset + len(out)].data
            return
        while len(out):
            count = read_into_at((descriptor or self.descriptor).fd, out, offset)
            if not count:
                raise self._changed_error("truncated", what)
            out, offset = out[count:], offset + count

    def _check_unchanged(self, descriptor: Descriptor, what: str) -> None:
        current, original = os.fstat(descriptor.fd), self._handle.status
        changed = (current.st_mtime_ns, current.st_size) != (original.st_mtime_ns, original.st_size)
        if changed and not self._is_temporary:
            how = "truncated" if current.st_size < original.st_size else "rewritten"
            raise self._changed_error(how, what)

    def _changed_error(self, how: str, what: str) -> FormatError:
        return FormatError(
            f"{self.name} was {how} in place after it was opened, so "
            f"{quoted(what) if what else 'the rest of it'} cannot be read. "
            "Load it again, or call materialize().wait() before the file is written to."
        )


def version_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _reopen(path: str, host: str, address: ProcFd, modified: int) -> LocalFile:
    same_host = host == hostname()  # on some mounts, inode numbers differ between hosts
    file = None
    if same_host:
        with suppress(OSError):  # the sender's descriptor works even if the file has been replaced
            file = LocalFile(FileHandle(Descriptor.open(address), path), path, False)
    try:
        file = file or LocalFile.open(path, mmap=False)
    except FileNotFoundError as error:
        error.add_note(f"A worker on {hostname()} needs this file, at the same path.")
        raise
    status = file._handle.status
    replaced = same_host and status.st_ino != address.inode
    if replaced or (status.st_size, status.st_mtime_ns) != (address.size, modified):
        raise FormatError(
            f"{printable(path)} is no longer the file that was loaded, so a worker cannot read it. "
            "Load it again."
        )
    return file


def make_folder(path: str) -> None:
    """Create a folder and its parents, durably."""
    if not os.path.isdir(long_path(path)):
        if (parent := os.path.dirname(path)) != path:  # a drive that does not exist has no parent
            make_folder(parent)
        os.makedirs(long_path(path), exist_ok=True)
        sync_folder(parent)


def create_file(path: str, like: Permissions | None) -> Descriptor:
    """Create an empty file, with the permissions `like` if they are given."""
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    file = Descriptor(open_file(path, flags, 0o666 if like is None else 0o600))
    if like is not None:
        copy_permissions(like, file.fd, path)
    return file.close_in_children()

"""Memory mappings and shared memory on macOS. `posix` and `linux` state each function's contract.

A segment is a temporary file without a name, because an object from `shm_open` cannot be resized,
written to or identified there. macOS has no /proc, so a thread hands out this process's descriptors
over a Unix socket. This file uses only calls that POSIX or Apple document.
"""

import atexit
import errno
import fcntl
import mmap
import os
import re
import socket
import stat
import struct
import threading
import time
import weakref
from contextlib import suppress
from math import inf

from float_array.system.posix import on_fork, open_file, process_exists
from float_array.system.shm.posix import *  # noqa: F403
from float_array.system.shm.posix import (
    FIXED_ADDRESS,
    connect_locally,
    map_file,
    receive_descriptor,
)

HAS_MEMORY_CHANNELS = False
SHARES_DESCRIPTORS = True

_DESCRIPTOR_PATH = re.compile(r"descriptor (\d+) at (.*)")
_SOCKET_NAME = re.compile(r"(\d+)-[0-9a-f]+\.socket")
_REQUEST = struct.Struct("<i?")  # a descriptor's number, and whether to send the descriptor itself
_IDENTITY_BYTES = 64  # enough for a device and an inode as text. A device can be negative.
_CLIENT_SECONDS, _SERVER_SECONDS = 60, 5
_LOCKS_PER_FILE = 1 << 20
_CS_DARWIN_USER_TEMP_DIR = 65537  # see confstr(3)


def map_for_reading(fd: int, size: int) -> int:
    return map_file(None, fd, size, mmap.MAP_PRIVATE)


def map_copy_on_write(fd: int, size: int, offset: int) -> int:
    return map_file(None, fd, size, mmap.MAP_PRIVATE, offset)


def map_shared(fd: int, size: int) -> int:
    return map_file(None, fd, size, mmap.MAP_SHARED)


def make_private(address: int, fd: int, size: int) -> None:
    map_file(address, fd, size, mmap.MAP_PRIVATE | FIXED_ADDRESS)


def is_page_writable(address: int) -> bool | None:
    return None


def has_private_pages(address: int, size: int) -> bool:
    """Return True, since POSIX does not say that a private mapping shows later writes to a file."""
    return True


def page_fault_mark() -> tuple[int, int] | None:
    return None


def create_memory_file() -> int | None:
    return None


def create_memory_path() -> str | None:
    return None


def reopen(fd: int) -> int:
    return os.dup(fd)


def _identity(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _user_temp_folder() -> str:
    """Return the temporary folder that macOS gives each user, or /tmp on other systems.

    In /tmp, another user could take our folder's name first. TMPDIR would not do, because all
    processes must agree on the folder, and a socket's path is limited to 104 bytes.
    """
    try:
        return os.confstr(_CS_DARWIN_USER_TEMP_DIR) or "/tmp"
    except OSError:
        return "/tmp"


_TEMP_FOLDER = _user_temp_folder()


def _private_folder() -> str:
    """Return the folder of this user's sockets and lock file, and create it if needed."""
    folder = os.path.join(_TEMP_FOLDER, f"float-array-{os.geteuid()}")
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        cause = "This must be a folder that only you can access. Remove it"
        raise PermissionError(errno.EACCES, cause, folder)
    return folder


def listen_locally() -> socket.socket:
    folder = _private_folder()
    for name in os.listdir(folder):  # remove the sockets of killed processes
        if (found := _SOCKET_NAME.fullmatch(name)) and not process_exists(int(found[1]), inf):
            with suppress(OSError):
                os.unlink(f"{folder}/{name}")
    path = f"{folder}/{os.getpid()}-{os.urandom(8).hex()}.socket"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    atexit.register(_remove_socket, path, os.getpid())
    listener.listen(socket.SOMAXCONN)
    return listener


def _remove_socket(path: str, pid: int) -> None:
    if pid == os.getpid():  # a forked child inherits its parent's exit handlers
        with suppress(OSError):
            os.unlink(path)


def send_descriptor(connection: socket.socket, fd: int) -> None:
    socket.send_fds(connection, [b"."], [fd])
    connection.settimeout(_CLIENT_SECONDS)
    connection.recv(1)


class _Exports:
    """Serves the descriptors that were passed to `descriptor_path`, while they are open."""

    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self._reset()
        on_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._listener, self._address, self._starting = None, "", threading.RLock()
        self._identities: dict[int, tuple[int, int]] = {}  # by descriptor

    def add(self, fd: int) -> str:
        """Serve a descriptor, and return the address of the socket, or "" if there is none."""
        self._identities[fd] = _identity(fd)
        # Without a socket, as in a sandbox, workers cannot open the path and ask for the values.
        with self._starting, suppress(OSError):
            if not self._address:
                _locks.lock_file()  # see `_ReaderLocks.is_locked`
                listener = self._listener = listen_locally()
                threading.Thread(target=self._serve, args=(listener,), daemon=True).start()
                self._address = listener.getsockname()
        return self._address

    def _serve(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:  # no descriptor is free
                time.sleep(0.01)
                continue
            with connection, suppress(OSError, struct.error):
                connection.settimeout(_SERVER_SECONDS)
                fd, is_wanted = _REQUEST.unpack(connection.recv(_REQUEST.size))
                if (identity := _identity(fd)) != self._identities.get(fd):
                    continue  # the number now belongs to a file that was never exported
                if is_wanted:
                    socket.send_fds(connection, [b"."], [fd])
                else:
                    connection.sendall(b"%d %d" % identity)


def descriptor_path(fd: int) -> str:
    return f"descriptor {fd} at {_exports.add(fd)}"


def _closed_error(path: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, "The process has closed this file", path)


def open_path(path: str, flags: int) -> int:
    if not (found := _DESCRIPTOR_PATH.fullmatch(path)):
        return open_file(path, flags)
    with connect_locally(found[2]) as connection:
        connection.settimeout(_CLIENT_SECONDS)
        connection.sendall(_REQUEST.pack(int(found[1]), True))
        if (fd := receive_descriptor(connection)) is None:
            raise _closed_error(path)
        return fd


def identify_path(path: str) -> tuple[int, int]:
    if not (found := _DESCRIPTOR_PATH.fullmatch(path)):
        return _identity(path)
    with connect_locally(found[2]) as connection:
        connection.settimeout(_CLIENT_SECONDS)
        connection.sendall(_REQUEST.pack(int(found[1]), False))
        if not (reply := connection.recv(_IDENTITY_BYTES)):
            raise _closed_error(path)
    device, inode = map(int, reply.split())
    return device, inode


class _Lock:
    """A reader's lock, which is released when this object is garbage collected."""


class _ReaderLocks:
    """The readers' locks of this process, as byte-range locks in one empty file for each user.

    A segment cannot carry the locks itself. A `flock` would be shared by all its descriptors, which
    are duplicates, and closing any of those would release a byte-range lock. So each segment has a
    range of the lock file, in which each lock of this process takes one byte.
    """

    def __init__(self) -> None:
        self._mutex = threading.RLock()
        # The system deletes old temporary files, so there may be several. None is ever closed.
        self._files: dict[tuple[int, int], int] = {}
        self._held: dict[int, int] = {}  # for each locked byte, the lock file's descriptor
        self._pipe: tuple[int, ...] = ()  # during a fork
        on_fork(
            before=self._before_fork,
            after_in_parent=self._wait_for_child,
            after_in_child=self._lock_in_child,
        )

    def lock_file(self) -> int:
        """Return a descriptor of the current lock file."""
        path = f"{_private_folder()}/readers"
        with self._mutex:
            with suppress(FileNotFoundError, KeyError):
                return self._files[_identity(path)]
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            return self._files.setdefault(_identity(fd), fd)

    @staticmethod
    def _range_of(fd: int) -> range:
        """Return a file's bytes in the lock file. If two files share them, one seems locked."""
        device, inode = _identity(fd)
        start = (inode + device * 0x9E3779B97F) % (1 << 42) * _LOCKS_PER_FILE
        return range(start, start + _LOCKS_PER_FILE)

    def acquire(self, fd: int) -> _Lock:
        lock, lock_file = _Lock(), self.lock_file()
        with self._mutex:
            byte = next(byte for byte in self._range_of(fd) if byte not in self._held)
            self._held[byte] = lock_file
            weakref.finalize(lock, self._release, byte).atexit = False
            fcntl.lockf(lock_file, fcntl.LOCK_SH, 1, byte)
        return lock

    def _release(self, byte: int) -> None:
        fcntl.lockf(self._held[byte], fcntl.LOCK_UN, 1, byte)
        del self._held[byte]

    def is_locked(self, fd: int) -> bool:
        """Return whether any process has locked a file.

        This checks every lock file that was in use since this process first exported a descriptor.
        """
        with suppress(OSError):  # then no reader can open the lock file either
            self.lock_file()
        with self._mutex:
            span = self._range_of(fd)
            if any(byte in span for byte in self._held.copy()):  # the system shows only the others'
                return True
            for lock_file in self._files.values():
                try:
                    fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, len(span), span.start)
                except (BlockingIOError, PermissionError):
                    return True
                finally:
                    fcntl.lockf(lock_file, fcntl.LOCK_UN, len(span), span.start)
        return False

    # A forked child inherits the arrays but not the locks. So it takes the locks again, and its
    # parent waits for that. The mutex is held throughout, so that no lock is added in between.

    def _before_fork(self) -> None:
        self._mutex.acquire()
        self._pipe = os.pipe() if self._held else ()

    def _wait_for_child(self) -> None:
        ends, self._pipe = self._pipe, ()
        try:
            if ends:
                os.close(ends[1])
                with open(ends[0], "rb", buffering=0) as pipe:
                    pipe.read(1)
        finally:
            self._mutex.release()

    def _lock_in_child(self) -> None:
        ends, self._pipe, self._mutex = self._pipe, (), threading.RLock()
        try:
            for byte, lock_file in self._held.copy().items():
                fcntl.lockf(lock_file, fcntl.LOCK_SH, 1, byte)
        finally:
            for fd in ends:
                os.close(fd)


_exports, _locks = _Exports(), _ReaderLocks()


def lock_shared(fd: int) -> object:
    return _locks.acquire(fd)


def has_shared_locks(fd: int) -> bool:
    return _locks.is_locked(fd)

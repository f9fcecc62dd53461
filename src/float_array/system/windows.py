"""The system calls of Windows. `posix` and `linux` state the contract of each function."""

import ctypes
import mmap
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes

assert sys.platform == "win32"

import msvcrt  # noqa: E402

CORES = os.cpu_count() or 1

_GENERIC_READ, _GENERIC_WRITE, _READ_ATTRIBUTES = 0x80000000, 0x40000000, 0x80
_SHARE_READ_WRITE_DELETE = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_WRITE_THROUGH, _ALLOW_FOLDER = 0x80000000, 0x02000000
_FIRST_PIPE_INSTANCE, _PIPE_INBOUND, _REJECT_REMOTE_CLIENTS = 0x80000, 1, 8
_SYNCHRONIZE, _WAIT_TIMEOUT, _DRIVE_REMOTE = 0x100000, 0x102, 4
_ACCESS_DENIED, _SHARING_VIOLATION, _END_OF_FILE, _PIPE_BUSY = 5, 32, 38, 231
_INVALID_HANDLE = wintypes.HANDLE(-1).value

# Network disks can fail larger reads and writes with ERROR_NO_SYSTEM_RESOURCES.
_BYTES_PER_CALL = 16 << 20
# Paths without the prefix \\?\ end at 259 characters. This leaves room for our hidden folders.
_SHORT_PATH = 140
# How long to retry a call that is denied while a virus scanner or an indexer has the file open.
_RETRY_SECONDS = 2.0
_MOVED_ASIDE = re.compile(r"\.(.+)\.float-array-old")


class _Overlapped(ctypes.Structure):
    _fields_ = (
        ("status", ctypes.c_size_t),
        ("count", ctypes.c_size_t),
        ("offset", ctypes.c_uint64),
        ("event", wintypes.HANDLE),
    )


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_POINTER, _DWORD = ctypes.c_void_p, wintypes.DWORD
_kernel32.CreateFileW.argtypes = [
    wintypes.LPCWSTR,
    _DWORD,
    _DWORD,
    _POINTER,
    _DWORD,
    _DWORD,
    _POINTER,
]
_kernel32.CreateNamedPipeW.argtypes = [wintypes.LPCWSTR, *[_DWORD] * 6, _POINTER]
_kernel32.ReadFile.argtypes = [_POINTER, _POINTER, _DWORD, _POINTER, _POINTER]
_kernel32.WriteFile.argtypes = _kernel32.ReadFile.argtypes
_kernel32.WaitForSingleObject.argtypes = [_POINTER, _DWORD]
_kernel32.CloseHandle.argtypes = [_POINTER]
for _function in (_kernel32.CreateFileW, _kernel32.CreateNamedPipeW, _kernel32.OpenProcess):
    _function.restype = wintypes.HANDLE


def _last_error(path: str | None = None) -> OSError:
    code = ctypes.get_last_error()
    return OSError(0, ctypes.FormatError(code).strip(), path, code)


def long_path(path: str) -> str:
    absolute = os.path.abspath(path)
    if len(absolute) <= _SHORT_PATH:
        return path
    if absolute.startswith(("\\\\?\\", "\\\\.\\")):
        return absolute
    return "\\\\?\\UNC" + absolute[1:] if absolute.startswith("\\\\") else "\\\\?\\" + absolute


def _open(path: str, access: int, disposition: int, attributes: int) -> int:
    """Open a file so that others can still rename and delete it, which `os.open` forbids."""
    if "\0" in path:
        raise ValueError("embedded null character")
    handle = _kernel32.CreateFileW(
        long_path(path), access, _SHARE_READ_WRITE_DELETE, None, disposition, attributes, None
    )
    if handle == _INVALID_HANDLE:
        raise _last_error(path)
    return _descriptor_of(handle)


def _descriptor_of(handle: int) -> int:
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        _kernel32.CloseHandle(handle)
        raise


def _open_with_flags(path: str, flags: int, attributes: int) -> int:
    access = (_GENERIC_READ, _GENERIC_WRITE, _GENERIC_READ | _GENERIC_WRITE)[flags & 3]
    creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    return _open(path, access, creation if flags & os.O_CREAT else _OPEN_EXISTING, attributes)


def open_file(path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> int:
    return _open_with_flags(os.fspath(path), flags, _ALLOW_FOLDER if flags == os.O_RDONLY else 0)


def open_for_synced_writes(path: str) -> int:
    return _open_with_flags(path, os.O_WRONLY, _WRITE_THROUGH)


def open_folder(path: str) -> int:
    return _open(path, _READ_ATTRIBUTES, _OPEN_EXISTING, _ALLOW_FOLDER)


def _retry_while_denied(call: Callable[[], None]) -> None:
    deadline, pause = time.monotonic() + _RETRY_SECONDS, 0.001
    while True:
        try:
            return call()
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause := min(2 * pause, 0.1))


def rename(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    _retry_while_denied(
        lambda: os.replace(long_path(os.fspath(source)), long_path(os.fspath(target)))
    )


def replace_file(source: str, target: str) -> None:
    rename(source, target)


def replaced_name(name: str) -> str | None:
    return found[1] if (found := _MOVED_ASIDE.fullmatch(name)) else None


def remove_file(path: str | os.PathLike[str]) -> None:
    _retry_while_denied(lambda: os.unlink(long_path(os.fspath(path))))


def is_writable(path: str) -> bool:
    return os.access(long_path(path), os.W_OK)


def _transfer(call: Callable[..., int], fd: int, content: bytes | memoryview, offset: int) -> int:
    """Call ReadFile or WriteFile at `offset`, and return the number of bytes that it moved."""
    import numpy as np

    buffer, count = np.frombuffer(content, np.uint8), _DWORD()
    size, position = min(len(buffer), _BYTES_PER_CALL), _Overlapped(offset=offset)
    handle = msvcrt.get_osfhandle(fd)
    done = call(handle, buffer.ctypes.data, size, ctypes.byref(count), ctypes.byref(position))
    if not done and ctypes.get_last_error() != _END_OF_FILE:
        raise _last_error()
    return count.value


def read_into_at(fd: int, out: memoryview, offset: int) -> int:
    return _transfer(_kernel32.ReadFile, fd, out, offset)


def read_at(fd: int, count: int, offset: int) -> bytes:
    content, done = memoryview(bytearray(count)), 0
    while done < count and (more := read_into_at(fd, content[done:], offset + done)):
        done += more
    return bytes(content[:done])


def write_at(fd: int, content: bytes | memoryview, offset: int) -> None:
    rest = memoryview(content)
    while rest:
        count = _transfer(_kernel32.WriteFile, fd, rest, offset)
        rest, offset = rest[count:], offset + count


def start_writeback(fd: int, offset: int, count: int) -> None:
    """Do nothing: the cache manager starts writing within a second."""


def sync_file(fd: int) -> None:
    os.fsync(fd)


def sync_folder(path: str) -> None:
    with suppress(PermissionError):
        fd = _open(path, _GENERIC_WRITE, _OPEN_EXISTING, _ALLOW_FOLDER)
        with suppress(OSError):
            os.fsync(fd)
        os.close(fd)


def copy_permissions(status: os.stat_result, fd: int) -> None:
    pass


def try_lock(fd: int) -> bool:
    """Lock a folder by creating a named pipe for it, which ends with the process that holds it.

    Windows has no advisory lock on folders. The pipe takes over the descriptor's number, so that
    closing `fd` releases the lock.
    """
    status = os.fstat(fd)
    name = rf"\\.\pipe\float-array-lock-{status.st_dev:x}-{status.st_ino:x}"
    mode = _PIPE_INBOUND | _FIRST_PIPE_INSTANCE
    handle = _kernel32.CreateNamedPipeW(name, mode, _REJECT_REMOTE_CLIENTS, 1, 0, 0, 0, None)
    if handle == _INVALID_HANDLE:
        if ctypes.get_last_error() in (_ACCESS_DENIED, _PIPE_BUSY):
            return False
        raise _last_error(name)
    pipe = _descriptor_of(handle)
    try:
        os.dup2(pipe, fd, inheritable=False)
    finally:
        os.close(pipe)
    return True


def unlock(fd: int) -> None:
    """Do nothing: there is no fork, so closing the descriptor is enough."""


def lock_unused_byte(fd: int) -> None:
    """Do nothing: SMB sends only the bytes that were written."""


def max_open_files() -> int | None:
    return 8192  # the limit of the C runtime


def is_network_disk(device: int, path: str) -> bool:
    drive = os.path.splitdrive(os.path.realpath(path))[0]
    return bool(_kernel32.GetDriveTypeW(drive + "\\") == _DRIVE_REMOTE)


def is_bucket_mount(device: int) -> bool:
    return False


def send_from_file(socket_fd: int, file_fd: int, offset: int, count: int) -> int:
    return 0


def map_anonymous(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def release_pages(mapping: mmap.mmap, start: int, count: int) -> None:
    pass


def trim_heap() -> None:
    """Do nothing: the heap returns large blocks as they are freed."""


def keep_freed_blocks() -> None:
    """Do nothing: the heap has no such setting."""


def hostname() -> str:
    import socket

    return socket.gethostname()


def on_fork(**hooks: Callable[[], object]) -> None:
    """Do nothing: Windows cannot fork."""


def process_exists(pid: int) -> bool:
    if not (handle := _kernel32.OpenProcess(_SYNCHRONIZE, False, pid)):
        return ctypes.get_last_error() == _ACCESS_DENIED
    try:
        return bool(_kernel32.WaitForSingleObject(handle, 0) == _WAIT_TIMEOUT)
    finally:
        _kernel32.CloseHandle(handle)

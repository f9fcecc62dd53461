r"""The system calls of Windows. `posix` and `linux` state the contract of each function.

Windows does not replace a file that is open or mapped, but it does rename one that was opened with
FILE_SHARE_DELETE, as `open_file` does. So `replace_file` then takes four steps:

1. It moves the new file to `.NAME.float-array-new`.
2. It moves the old file to `.NAME.float-array-old`.
3. It moves the new file to `NAME`.
4. It removes the old file.

Between steps 2 and 3, and only then, both hidden names exist and `NAME` does not. `open_file`,
`stat_file` and `list_folder` then find the old file, so readers always have a complete one, even
after a crash. The next writer moves the old file back.
"""

import ctypes
import errno
import mmap
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import wintypes
from typing import Any, TypeVar, cast

import numpy as np

if not hasattr(ctypes, "WinDLL"):  # tools that import every module skip an ImportError
    raise ImportError("This module needs a Python that was built for Windows.")
assert sys.platform == "win32"  # for mypy

import msvcrt  # noqa: E402

CORES = os.cpu_count() or 1
CAN_SWITCH_SYMLINKS = False  # a symlink needs a privilege, and no rename replaces a folder's link
SIGNAL_POLL_SECONDS: float | None = 0.05  # no signal interrupts a wait for a lock
TERMINATION_SIGNALS: tuple[str, ...] = ("SIGTERM", "SIGBREAK")
CUDA_DRIVER = "nvcuda.dll"

_GENERIC_READ, _GENERIC_WRITE, _READ_ATTRIBUTES = 0x80000000, 0x40000000, 0x80
_SHARE_READ_WRITE_DELETE = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_WRITE_THROUGH, _ALLOW_FOLDER = 0x80000000, 0x02000000
_FIRST_PIPE_INSTANCE, _PIPE_INBOUND, _REJECT_REMOTE_CLIENTS = 0x80000, 1, 8
SYNCHRONIZE, _WAIT_TIMEOUT, _DRIVE_REMOTE = 0x100000, 0x102, 4
_DELETE, _DELETE_ON_CLOSE, _ACCESS_CONTROL_LIST = 0x10000, 0x04000000, 4
_PREFER_MEMORY = 0x100  # FILE_ATTRIBUTE_TEMPORARY
_ACCESS_DENIED, _END_OF_FILE, _INVALID_NAME, _PIPE_BUSY = 5, 38, 123, 231
_COMMITMENT_LIMIT = 1455
_QUERY_PROCESS, _SECONDS_BEFORE_1970 = 0x1000, 11_644_473_600
_INVALID_HANDLE = wintypes.HANDLE(-1).value

# Network disks can fail larger reads and writes with ERROR_NO_SYSTEM_RESOURCES.
_BYTES_PER_CALL = 16 << 20
# Paths without the prefix \\?\ end at 259 characters. This leaves room for our hidden folders.
_SHORT_PATH = 140
# How long to retry a call that is denied while a virus scanner or an indexer has the file open.
_RETRY_SECONDS = 2.0
_LOCK_SECONDS = 30.0  # how long to wait for another writer to replace one file
_REPLACING = re.compile(r"\.(.+)\.float-array-(new|old)")
_REMOVED = re.compile(r"\.float-array-[0-9a-f]{16}\.removed")
# Characters that Windows forbids or gives a meaning, endings that it drops, and its devices.
_SPECIAL_NAME = re.compile(
    r'[\0-\x1f<>:"\\|?*]|[. ]$|^$|^(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[1-9¹²³]) *(\.|$)',
    re.IGNORECASE,
)

T = TypeVar("T")
Permissions = bytes  # a security descriptor that has only an access control list


class _Overlapped(ctypes.Structure):
    _fields_ = (
        ("status", ctypes.c_size_t),
        ("count", ctypes.c_size_t),
        ("offset", ctypes.c_uint64),
        ("event", wintypes.HANDLE),
    )


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_POINTER, _DWORD, _TEXT = ctypes.c_void_p, wintypes.DWORD, wintypes.LPCWSTR


def _checked(result: int | None, *_: object) -> int:
    if result and result != _INVALID_HANDLE:
        return result
    if (code := ctypes.get_last_error()) == _COMMITMENT_LIMIT:  # Python would report EINVAL
        raise OSError(errno.ENOMEM, "The page file is too small (Windows error 1455)")
    raise ctypes.WinError(code)


def declare(name: str, result: Any, *arguments: Any) -> Callable[..., int]:
    """Return a function of kernel32 that raises OSError instead of returning zero or no handle."""
    function: Any = _kernel32[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, _checked
    return cast(Callable[..., int], function)


close_handle = declare("CloseHandle", wintypes.BOOL, _POINTER)
open_process = declare("OpenProcess", _POINTER, _DWORD, wintypes.BOOL, _DWORD)
_create_file = declare(
    "CreateFileW", _POINTER, _TEXT, _DWORD, _DWORD, _POINTER, _DWORD, _DWORD, _POINTER
)
_create_pipe = declare("CreateNamedPipeW", _POINTER, _TEXT, *[_DWORD] * 6, _POINTER)
_process_times = declare("GetProcessTimes", wintypes.BOOL, *[_POINTER] * 5)
_reopen_file = declare("ReOpenFile", _POINTER, _POINTER, *[_DWORD] * 3)
_read_file, _write_file = (
    declare(name, wintypes.BOOL, _POINTER, _POINTER, _DWORD, _POINTER, _POINTER)
    for name in ("ReadFile", "WriteFile")
)
# For these two, zero is a normal result.
_kernel32.WaitForSingleObject.argtypes = [_POINTER, _DWORD]
_kernel32.VirtualUnlock.argtypes = [_POINTER, ctypes.c_size_t]


def _without_prefix(path: str) -> str:
    return re.sub(r"^\\\\\?\\(?:(?=\w:)|UNC(\\))", r"\1\1", path)


def long_path(path: str) -> str:
    absolute = os.path.abspath(plain := _without_prefix(path))
    if len(absolute) <= _SHORT_PATH or not path:
        return plain
    if absolute.startswith(("\\\\?\\", "\\\\.\\")):
        return absolute
    return "\\\\?\\UNC" + absolute[1:] if absolute.startswith("\\\\") else "\\\\?\\" + absolute


def real_path(path: str) -> str:
    try:
        return _without_prefix(os.path.realpath(long_path(path)))
    except OSError:  # some drivers cannot report a file's final path
        folder, name = os.path.split(os.path.abspath(_without_prefix(path)))
        return os.path.join(real_path(folder), name) if name else folder


def is_plain_name(name: str) -> bool:
    return not _SPECIAL_NAME.search(name)


def _hidden_paths(path: str) -> tuple[str, str]:
    """Return where `replace_file` keeps the new and the old file while it replaces `path`."""
    folder, name = os.path.split(path)
    start = os.path.join(folder, f".{name}.float-array-")
    return long_path(start + "new"), long_path(start + "old")


def _on_current_file(call: Callable[[str], T], path: str) -> T:
    """Return `call(path)`, or the result for the old file if that has been moved aside."""
    for _ in range(3):  # a replacement can finish, and the next begin, between any two lookups
        try:
            return call(long_path(path))
        except OSError as error:
            if error.errno != errno.ENOENT and error.winerror != _INVALID_NAME:
                error.filename = path
                raise
        new, old = _hidden_paths(path)
        if os.path.lexists(new):
            with suppress(FileNotFoundError):
                return call(old)
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def stat_file(path: str) -> os.stat_result:
    return _on_current_file(_stat, path)


def _stat(path: str) -> os.stat_result:
    """Return the status that `os.fstat` gives for a path, so that the two can be compared.

    Since Python 3.12, `os.stat` uses another system call, whose device and inode can differ.
    """
    try:
        fd = _open(path, _READ_ATTRIBUTES, _OPEN_EXISTING, _ALLOW_FOLDER)
    except FileNotFoundError:
        raise
    except OSError:  # `os.stat` also handles some files that cannot be opened
        return os.stat(path)
    try:
        return os.fstat(fd)
    finally:
        os.close(fd)


def object_name(purpose: str, status: os.stat_result) -> str:
    """Return a name for a lock on a file or folder, on which all versions of Python agree.

    Python 3.11 reports only the low 32 bits of the device, and the low 64 bits of the inode.
    """
    return f"float-array-{purpose}-{status.st_dev % (1 << 32):x}-{status.st_ino % (1 << 64):x}"


def list_folder(path: str) -> list[str]:
    if not stat.S_ISDIR(stat_file(path).st_mode):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)
    with os.scandir(long_path(path)) as entries:
        names = {x.name + "/" * x.is_dir() for x in entries if not _REMOVED.fullmatch(x.name)}
    hidden = [*filter(None, map(_REPLACING.fullmatch, names))]
    # A listing is not atomic, so it can miss a file that is being replaced. Look that file up.
    listed = {name.lower() for name in names}
    for name in {x[1] for x in hidden if x[1].lower() not in listed}:
        with suppress(FileNotFoundError):
            stat_file(os.path.join(path, name))
            names.add(name)
    return sorted(names - {x[0] for x in hidden})


def _open(path: str, access: int, disposition: int, attributes: int) -> int:
    """Open a file so that others can still rename and delete it, which `os.open` forbids."""
    if "\0" in path:
        raise ValueError("embedded null character")
    try:
        handle = _create_file(
            long_path(path), access, _SHARE_READ_WRITE_DELETE, None, disposition, attributes, None
        )
    except OSError as error:
        error.filename = path
        raise
    return descriptor_of(handle)


def descriptor_of(handle: int) -> int:
    """Return a file descriptor that owns a handle. If that fails, close the handle."""
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        close_handle(handle)
        raise


def create_cached_file(folder: str) -> int:
    """Create a file that is deleted on closing, and is written to disk only if memory is short.

    `tempfile` does not ask for the latter, so Windows would write its files out within seconds.
    """
    path = os.path.join(folder, f"float-array-{os.urandom(8).hex()}.tmp")
    access = _GENERIC_READ | _GENERIC_WRITE | _DELETE
    return _open(path, access, _CREATE_NEW, _DELETE_ON_CLOSE | _PREFER_MEMORY)


def _open_with_flags(path: str, flags: int, attributes: int) -> int:
    access = (_GENERIC_READ, _GENERIC_WRITE, _GENERIC_READ | _GENERIC_WRITE)[flags & 3]
    creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    return _open(path, access, creation if flags & os.O_CREAT else _OPEN_EXISTING, attributes)


def open_file(path: str | os.PathLike[str], flags: int, mode: int = 0o666) -> int:
    if flags == os.O_RDONLY:
        return _on_current_file(
            lambda x: _open_with_flags(x, flags, _ALLOW_FOLDER), os.fspath(path)
        )
    return _open_with_flags(os.fspath(path), flags, 0)


def reopen_for_reading(fd: int) -> int:
    original = msvcrt.get_osfhandle(fd)
    return descriptor_of(_reopen_file(original, _GENERIC_READ, _SHARE_READ_WRITE_DELETE, 0))


def open_for_synced_writes(path: str) -> int:
    return _open_with_flags(path, os.O_WRONLY, _WRITE_THROUGH)


def open_folder(path: str) -> int:
    return _open(path, _READ_ATTRIBUTES, _OPEN_EXISTING, _ALLOW_FOLDER)


def rename(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    paths = long_path(os.fspath(source)), long_path(os.fspath(target))
    deadline, pause = time.monotonic() + _RETRY_SECONDS, 0.001
    while True:
        try:
            return os.replace(*paths)
        except PermissionError:
            if time.monotonic() > deadline or os.path.isdir(paths[1]):
                raise
        time.sleep(pause := min(2 * pause, 0.1))


def replace_file(source: str, target: str) -> None:
    new, old = _hidden_paths(target)
    with _replacement_lock(os.path.dirname(target)):
        _undo_replacement(target)
        try:
            return os.replace(long_path(source), long_path(target))
        except PermissionError:
            if os.path.isdir(long_path(target)):
                raise
        try:
            rename(source, new)
            with suppress(FileNotFoundError), _explaining_denial(target):
                rename(target, old)
            rename(new, target)
        finally:
            # After a success, this only removes the old file. Raising then would make the caller
            # delete files that the new one refers to. The next writer tries again.
            with suppress(OSError):
                _undo_replacement(target)


def _undo_replacement(path: str) -> None:
    """Move the old file back if `replace_file` stopped halfway, and remove its hidden files."""
    new, old = _hidden_paths(path)
    if os.path.lexists(new):
        if os.path.lexists(old) and not os.path.lexists(long_path(path)):
            rename(old, path)
        _remove(new)
    if os.path.lexists(old):
        _remove(old)


@contextmanager
def _replacement_lock(folder: str) -> Iterator[None]:
    """Wait until no other thread or process of this machine is replacing a file in `folder`."""
    status, deadline = _stat(long_path(folder or ".")), time.monotonic() + _LOCK_SECONDS
    while (pipe := _create_lock_pipe("replace", status)) is None:
        if time.monotonic() > deadline:
            cause = "Another process stopped while it replaced a file here. End it, and retry"
            raise TimeoutError(errno.ETIMEDOUT, cause, folder)
        time.sleep(0.002)
    try:
        yield
    finally:
        os.close(pipe)


@contextmanager
def _explaining_denial(path: str) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        cause = "Another program has the file open, or it is protected. Close it there, and retry"
        raise PermissionError(errno.EACCES, cause, path) from error


def remove_file(path: str | os.PathLike[str]) -> None:
    with _replacement_lock(os.path.dirname(path := os.fspath(path))):
        _undo_replacement(path)
        if os.path.isdir(long_path(path)) and not os.path.islink(long_path(path)):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        _remove(path)


def remove_folder(path: str) -> None:
    """Move the files out first, because a file that is in use would keep the folder."""
    with suppress(OSError):
        for entry in [*os.scandir(path)]:
            if entry.is_file(follow_symlinks=False):
                os.rename(entry.path, removed := _removed_path(os.path.dirname(path)))
                _delete_when_possible(removed)
    shutil.rmtree(path, ignore_errors=True)


def _removed_path(folder: str) -> str:
    return long_path(os.path.join(folder, f".float-array-{os.urandom(8).hex()}.removed"))


def _remove(path: str) -> None:
    """Rename a file and then delete it, because an open file can keep its name until it closes."""
    removed = _removed_path(os.path.dirname(path))
    with _explaining_denial(path):
        rename(path, removed)
    _delete_when_possible(removed)


def _delete_when_possible(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:  # it is mapped or read-only. `tidy_folder` tries again
        with suppress(OSError):
            if not os.path.islink(path):
                os.chmod(path, stat.S_IWRITE | stat.S_IREAD)
                os.close(_open(path, _DELETE, _OPEN_EXISTING, _DELETE_ON_CLOSE))


def tidy_folder(path: str) -> None:
    for name in os.listdir(long_path(path)):
        if _REMOVED.fullmatch(name):
            _delete_when_possible(long_path(os.path.join(path, name)))
        elif found := _REPLACING.fullmatch(name):
            with suppress(OSError), _replacement_lock(path):
                _undo_replacement(os.path.join(path, found[1]))


def is_writable(path: str) -> bool:
    return bool(stat_file(path).st_mode & stat.S_IWRITE)


def _transfer(call: Callable[..., int], fd: int, content: bytes | memoryview, offset: int) -> int:
    """Call ReadFile or WriteFile at `offset`, and return the number of bytes that it moved."""
    buffer, count = np.frombuffer(content, np.uint8), _DWORD()
    size, position = min(len(buffer), _BYTES_PER_CALL), _Overlapped(offset=offset)
    handle = msvcrt.get_osfhandle(fd)
    try:
        call(handle, buffer.ctypes.data, size, ctypes.byref(count), ctypes.byref(position))
    except OSError as error:
        if error.winerror != _END_OF_FILE:
            raise
    return count.value


def read_into_at(fd: int, out: memoryview, offset: int) -> int:
    return _transfer(_read_file, fd, out, offset)


def read_at(fd: int, count: int, offset: int) -> bytes:
    content, done = memoryview(bytearray(count)), 0
    while done < count and (more := read_into_at(fd, content[done:], offset + done)):
        done += more
    return bytes(content[:done])


def write_at(fd: int, content: bytes | memoryview, offset: int) -> None:
    rest = memoryview(content)
    while rest:
        count = _transfer(_write_file, fd, rest, offset)
        rest, offset = rest[count:], offset + count


def start_writeback(fd: int, offset: int, count: int) -> None:
    """Do nothing: the cache manager starts writing within a second."""


def sync_file(fd: int) -> None:
    os.fsync(fd)


def sync_folder(path: str) -> None:
    """Flush a folder where the file system allows it, as NTFS does."""
    with suppress(OSError):  # other file systems refuse either call, with various errors
        fd = _open(path, _GENERIC_WRITE, _OPEN_EXISTING, _ALLOW_FOLDER)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def read_permissions(path: str) -> Permissions:
    def read(found: str) -> bytes:
        # An access control list has at most 64 KiB. A file system such as exFAT has none.
        buffer, size = ctypes.create_string_buffer(1 << 17), _DWORD()
        os.stat(found)
        arguments = _ACCESS_CONTROL_LIST, buffer, len(buffer), ctypes.byref(size)
        return buffer.raw[: size.value] if _advapi32.GetFileSecurityW(found, *arguments) else b""

    return _on_current_file(read, path)


def copy_permissions(status: Permissions, fd: int, path: str) -> None:
    if status:
        _advapi32.SetFileSecurityW(long_path(path), _ACCESS_CONTROL_LIST, status)


def _create_lock_pipe(purpose: str, folder: os.stat_result) -> int | None:
    """Create the named pipe that stands for a lock on a folder, or return None if it exists.

    Windows has no advisory locks on folders. A pipe's name is shared by all users of the machine,
    leaves no file behind, and is released when its process dies.
    """
    name = rf"\\.\pipe\{object_name(purpose, folder)}"
    mode = _PIPE_INBOUND | _FIRST_PIPE_INSTANCE
    try:
        return descriptor_of(_create_pipe(name, mode, _REJECT_REMOTE_CLIENTS, 1, 0, 0, 0, None))
    except OSError as error:
        if error.winerror not in (_ACCESS_DENIED, _PIPE_BUSY):
            raise
    return None


def try_lock(fd: int) -> bool:
    if not (status := os.fstat(fd)).st_ino:  # as on WebDAV. All folders would share one lock.
        raise OSError(errno.ENOLCK, "This file system does not identify its folders")
    if (pipe := _create_lock_pipe("lock", status)) is None:
        return False
    try:
        os.dup2(pipe, fd, inheritable=False)  # so that closing `fd` releases the lock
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
    drive = os.path.splitdrive(real_path(path))[0]
    return bool(_kernel32.GetDriveTypeW(drive + "\\") == _DRIVE_REMOTE)


def is_bucket_mount(device: int) -> bool:
    return False


def large_temp_folder() -> str | None:
    return None


def send_from_file(socket_fd: int, file_fd: int, offset: int, count: int) -> int:
    return 0


def map_anonymous(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def release_pages(mapping: mmap.mmap, start: int, count: int) -> None:
    """Call VirtualUnlock, which takes pages that are not locked out of the working set."""
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    _kernel32.VirtualUnlock(address + start, min(count, len(mapping) - start))


def trim_heap() -> None:
    """Do nothing: the heap returns large blocks as they are freed."""


def keep_freed_blocks() -> None:
    """Do nothing: the heap has no such setting."""


def hostname() -> str:
    import socket

    return socket.gethostname()


def on_fork(**hooks: Callable[[], object]) -> None:
    """Do nothing: Windows cannot fork."""


def process_exists(pid: int, since: float) -> bool:
    try:
        handle = open_process(SYNCHRONIZE | _QUERY_PROCESS, False, pid)
    except OSError as error:
        return error.winerror == _ACCESS_DENIED
    try:
        times = [ctypes.c_uint64() for _ in range(4)]  # in units of 100 ns since 1601
        _process_times(handle, *map(ctypes.byref, times))
        started = times[0].value / 1e7 - _SECONDS_BEFORE_1970
        return started <= since and _kernel32.WaitForSingleObject(handle, 0) == _WAIT_TIMEOUT
    finally:
        close_handle(handle)

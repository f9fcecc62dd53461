"""Memory mappings and shared memory on Windows. `posix` and `linux` state each contract.

A segment is a temporary file that Windows deletes when its last handle is closed, and that it keeps
in memory while there is room. Unlike a named section, such a file can grow after it was shared, and
is not charged against the page file. A process opens another's file by duplicating the handle.
"""

import ctypes
import mmap
import os
import re
import socket
import stat
import struct
import sys
import weakref
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

import msvcrt  # noqa: E402

from float_array.system.windows import (  # noqa: E402
    SYNCHRONIZE,
    close_handle,
    create_cached_file,
    declare,
    descriptor_of,
    object_name,
    open_file,
    open_process,
    stat_file,
)

HAS_MEMORY_CHANNELS = False
SHARES_DESCRIPTORS = True
# A copy-on-write view is charged in full against RAM and the page file, even if nothing writes to
# it. So files are mapped read-only, and a copy-on-write view covers only the bytes that it must.
MAPS_READ_ONLY = True
MAX_MAPPED_GAP = mmap.ALLOCATIONGRANULARITY

_PAGE_NO_ACCESS, _PAGE_READ_ONLY, _PAGE_READ_WRITE, _PAGE_WRITE_COPY = 1, 2, 4, 8
_WRITABLE_PAGES = 0xCC  # the last two, and their executable forms
_MAP_COPY, _MAP_WRITE, _MAP_READ = 1, 2, 4
_MEM_RESERVE, _MEM_RELEASE = 0x2000, 0x8000
_DUPLICATE_HANDLES, _SAME_ACCESS = 0x40, 2
_END_OF_FILE_INFO = 6
_NOT_FOUND = 2
_THIS_PROCESS = wintypes.HANDLE(-1)

_DESCRIPTOR_PATH = re.compile(r"handle (\d+) of process (\d+), modified at -?\d+")
_REFERENCE = struct.Struct("<QI")  # a handle, and the ID of its process


class _Region(ctypes.Structure):
    """The C struct MEMORY_BASIC_INFORMATION."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("allocation", ctypes.c_void_p),
        ("first_protection", wintypes.DWORD),
        ("size", ctypes.c_size_t),
        ("state", wintypes.DWORD),
        ("protection", wintypes.DWORD),
        ("kind", wintypes.DWORD),
    )


_POINTER, _SIZE, _DWORD, _BOOL = ctypes.c_void_p, ctypes.c_size_t, wintypes.DWORD, wintypes.BOOL
_duplicate_handle = declare("DuplicateHandle", _BOOL, *[_POINTER] * 4, _DWORD, _BOOL, _DWORD)
_create_section = declare(
    "CreateFileMappingW", _POINTER, _POINTER, _POINTER, *[_DWORD] * 3, _POINTER
)
_map_view = declare("MapViewOfFile", _POINTER, _POINTER, *[_DWORD] * 3, _SIZE)
_unmap_view = declare("UnmapViewOfFile", _BOOL, _POINTER)
_query_memory = declare("VirtualQuery", _SIZE, _POINTER, _POINTER, _SIZE)
_allocate = declare("VirtualAlloc", _POINTER, _POINTER, _SIZE, _DWORD, _DWORD)
_free = declare("VirtualFree", _BOOL, _POINTER, _SIZE, _DWORD)
_set_information = declare("SetFileInformationByHandle", _BOOL, _POINTER, _DWORD, _POINTER, _DWORD)
_create_event = declare("CreateEventW", _POINTER, _POINTER, _BOOL, _BOOL, wintypes.LPCWSTR)
_open_event = declare("OpenEventW", _POINTER, _DWORD, _BOOL, wintypes.LPCWSTR)

# A handle of the file for each view, by address. Without one, closing the last descriptor would ask
# Windows to delete a temporary file that is still mapped. Handles have no practical limit.
_mapped_files: dict[int, int] = {}


def _duplicate(handle: int, process: Any = _THIS_PROCESS) -> int:
    copy = wintypes.HANDLE()
    _duplicate_handle(process, handle, _THIS_PROCESS, ctypes.byref(copy), 0, False, _SAME_ACCESS)
    return copy.value or 0


def _map(fd: int, size: int, offset: int, protection: int, access: int) -> int:
    file = _duplicate(msvcrt.get_osfhandle(fd))
    try:
        section = _create_section(file, None, protection, 0, 0, None)
        try:
            address = _map_view(section, access, *divmod(offset, 1 << 32), size)
        finally:
            close_handle(section)
    except BaseException as error:
        close_handle(file)
        if isinstance(error, OSError):
            error.strerror = f"{str(error.strerror).rstrip('.')} while mapping {size} bytes"
        raise
    _mapped_files[address] = file
    return address


def map_for_reading(fd: int, size: int) -> int:
    return _map(fd, size, 0, _PAGE_READ_ONLY, _MAP_READ)


def map_copy_on_write(fd: int, size: int, offset: int) -> int:
    return _map(fd, size, offset, _PAGE_WRITE_COPY, _MAP_COPY)


def map_shared(fd: int, size: int) -> int:
    return _map(fd, size, 0, _PAGE_READ_WRITE, _MAP_WRITE)


def make_private(address: int, fd: int, size: int) -> None:
    """Do nothing: Windows cannot fork."""


def unmap(address: int, size: int) -> None:
    file = _mapped_files.pop(address)  # first, since another thread may get the same address next
    _unmap_view(address)
    close_handle(file)


def reserve_addresses(size: int) -> Any:
    address = _allocate(None, size, _MEM_RESERVE, _PAGE_NO_ACCESS)
    buffer = (ctypes.c_char * size).from_address(address)
    weakref.finalize(buffer, _free, address, 0, _MEM_RELEASE).atexit = False
    return buffer


def _region_at(address: int) -> _Region:
    _query_memory(address, ctypes.byref(region := _Region()), ctypes.sizeof(region))
    return region


def is_page_writable(address: int) -> bool | None:
    return bool(_region_at(address).protection & _WRITABLE_PAGES)


def has_private_pages(address: int, size: int) -> bool:
    return bool(_region_at(address).first_protection != _PAGE_READ_ONLY)


def page_fault_mark() -> tuple[int, int] | None:
    return None


def create_memory_file() -> int:
    import tempfile  # slow to import

    return create_cached_file(tempfile.gettempdir())


def create_memory_path() -> str | None:
    return None


def set_size(fd: int, size: int) -> None:
    # `os.ftruncate` would write the zeros.
    end = ctypes.c_int64(size)
    _set_information(msvcrt.get_osfhandle(fd), _END_OF_FILE_INFO, ctypes.byref(end), 8)


def may_be_segment(status: os.stat_result) -> bool:
    return True  # a temporary file keeps its name while it is open


def create_ticket() -> int:
    """Return a file of one byte. Duplicates of a handle share their position, and read in turn.

    A pipe would not do, because it has no inode by which a worker could verify it.
    """
    with open(create_memory_file(), "wb", buffering=0) as file:
        file.write(b"\0")
        file.seek(0)
        return os.dup(file.fileno())


def descriptor_path(fd: int) -> str:
    # Workers cache mappings by this path and the inode. FAT and exFAT reuse the inode of a file
    # that was replaced but is still mapped, so the time is needed to tell the two files apart.
    modified = os.fstat(fd).st_mtime_ns
    return f"handle {msvcrt.get_osfhandle(fd)} of process {os.getpid()}, modified at {modified}"


def _open_handle(handle: int, pid: int) -> int:
    """Return a file descriptor for a duplicate of a handle of process `pid`."""
    process = open_process(_DUPLICATE_HANDLES, False, pid)
    try:
        return descriptor_of(_duplicate(handle, process))
    finally:
        close_handle(process)


def open_path(path: str, flags: int) -> int:
    found = _DESCRIPTOR_PATH.fullmatch(path)
    return _open_handle(int(found[1]), int(found[2])) if found else open_file(path, flags)


def identify_path(path: str) -> tuple[int, int]:
    if _DESCRIPTOR_PATH.fullmatch(path):
        fd = open_path(path, os.O_RDONLY)
        try:
            status = os.fstat(fd)
        finally:
            os.close(fd)
    else:
        status = stat_file(path)
    return status.st_dev, status.st_ino


def reopen(fd: int) -> int:
    return os.dup(fd)


class _Lock:
    """A reader's lock: a handle of a named event, which exists while any process has a handle."""

    def __init__(self, name: str) -> None:
        weakref.finalize(self, close_handle, _create_event(None, True, False, name)).atexit = False


def _lock_name(fd: int) -> str:
    return rf"Global\{object_name('readers', os.fstat(fd))}"  # for all login sessions


def lock_shared(fd: int) -> object:
    try:
        return _Lock(_lock_name(fd))
    except PermissionError:  # another user, or an administrator, reads the same file
        if os.fstat(fd).st_file_attributes & stat.FILE_ATTRIBUTE_TEMPORARY:
            raise
        return object()  # only a segment is ever refilled, so other files need no lock


def has_shared_locks(fd: int) -> bool:
    try:
        close_handle(_open_event(SYNCHRONIZE, False, _lock_name(fd)))
    except OSError as error:
        return error.winerror != _NOT_FOUND
    return True


def listen_locally() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)


def connect_locally(address: Any) -> socket.socket:
    connection = socket.create_connection(address)
    # Close with a reset. Otherwise each connection would occupy a port for two more minutes.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH", 1, 0))
    return connection


def send_descriptor(connection: socket.socket, fd: int) -> None:
    connection.sendall(_REFERENCE.pack(msvcrt.get_osfhandle(fd), os.getpid()))
    connection.settimeout(None)  # the handle's number must not be reused before the peer has it
    connection.recv(1)


def receive_descriptor(connection: socket.socket) -> int | None:
    reply = connection.recv(_REFERENCE.size)
    return _open_handle(*_REFERENCE.unpack(reply)) if len(reply) == _REFERENCE.size else None

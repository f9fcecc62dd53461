"""Memory mappings, shared memory, and advice to the allocator."""

import ctypes
import mmap
import os
import resource
import sys
from contextlib import suppress
from functools import cache

import numpy as np

PAGE_BYTES = mmap.PAGESIZE

# Without this flag, Linux refuses a private mapping that is larger than memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
# Linux's MADV_POPULATE_WRITE. It fails where a write would fault, and changes no value.
_POPULATE_WRITE = 23
_FIXED_ADDRESS = 0x10  # MAP_FIXED, which the mmap module lacks
_CLOSE_ON_EXEC = 1
_PAGES_PER_READ = 1 << 16


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def map_copy_on_write(fd: int, size: int) -> int:
    """Map the first `size` bytes of a file privately, and return the address.

    This calls libc because Python's `mmap.mmap` keeps a file descriptor open for each mapping.
    """
    return _map(None, fd, size, mmap.MAP_PRIVATE | _NO_RESERVE)


def map_shared(fd: int, size: int) -> int:
    """Map a file so that writes reach it, fault in all of its pages, and return the address."""
    return _map(None, fd, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))


def make_private(address: int, fd: int, size: int) -> None:
    """Replace a mapping that `map_shared` made with a copy-on-write one at the same address."""
    _map(address, fd, size, mmap.MAP_PRIVATE | _NO_RESERVE | _FIXED_ADDRESS)


def _map(wanted: int | None, fd: int, size: int, flags: int) -> int:
    address: int = _libc().mmap(wanted, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, f"{os.strerror(code)} while mapping {size} bytes")
    return address


def unmap(address: int, size: int) -> None:
    """Remove a mapping that `map_copy_on_write` or `map_shared` made."""
    _libc().munmap(address, size)


def map_anonymous(size: int) -> mmap.mmap:
    """Allocate private memory that returns to the system when it is dropped, unlike malloc's."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def reserve_addresses(size: int) -> mmap.mmap:
    """Reserve read-only address space, which takes no memory until it is read."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)


def map_for_writing(fd: int, size: int) -> mmap.mmap:
    """Map a file so that writes reach it, with all of its pages faulted in beforehand."""
    return mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)


def release_pages(mapping: mmap.mmap, start: int, count: int) -> None:
    """Drop pages of a shared mapping from this process. They stay in the page cache."""
    with suppress(OSError):  # locked pages cannot be dropped
        mapping.madvise(mmap.MADV_DONTNEED, start, count)


def is_page_writable(address: int) -> bool | None:
    """Return whether a write at `address` would succeed, or None if the system cannot tell."""
    return _populate_for_write(address) if _can_probe_pages() else None


def _populate_for_write(address: int) -> bool:
    return not _libc().madvise(address // PAGE_BYTES * PAGE_BYTES, 1, _POPULATE_WRITE)


@cache
def _can_probe_pages() -> bool:
    probe = np.zeros(1)
    return sys.platform == "linux" and _populate_for_write(probe.ctypes.data)


def has_private_pages(address: int, size: int) -> bool:
    """Return whether a copy-on-write mapping has been written to. Return True if it is unknown."""
    first, count = address // PAGE_BYTES, -(-size // PAGE_BYTES)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            for page in range(first, first + count, _PAGES_PER_READ):
                wanted = 8 * min(_PAGES_PER_READ, first + count - page)
                entries = os.pread(table.fileno(), wanted, 8 * page)
                # The top three bits of an entry mean present, swapped and file-backed.
                flags = np.frombuffer(entries, np.uint64) >> 61
                if len(entries) < wanted or ((flags == 0b100) | (flags == 0b010)).any():
                    return True
    except OSError:
        return True
    return False


def page_fault_mark() -> tuple[int, int] | None:
    """Return a value that changes with each page fault of this process, or None if there is none.

    The first write to a page of a copy-on-write mapping is a fault. So `has_private_pages`, which
    is slow, cannot have a new answer while this value stays the same.
    """
    usage = resource.getrusage(resource.RUSAGE_SELF)
    faults = usage.ru_minflt + usage.ru_majflt  # a sandbox may report 0
    return (os.getpid(), faults) if faults and sys.platform == "linux" else None


def create_memory_file() -> int | None:
    """Create an empty, unnamed file in memory. Return None if the system has no such files."""
    # This calls libc because a Python that was built for an old glibc lacks os.memfd_create.
    if not hasattr(_libc(), "memfd_create"):
        return None
    fd: int = _libc().memfd_create(b"float-array", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "shared memory")
    return fd


def trim_heap() -> None:
    """Return freed heap memory to the system. glibc otherwise keeps some for every thread."""
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def keep_freed_blocks() -> None:
    """Make glibc reuse freed allocations of up to 16 MiB, instead of unmapping each one.

    glibc raises its mmap threshold to the size of the largest mapped block that has been freed
    (see mallopt(3)), so this allocates and frees one. It touches no page, and makes a fused
    expression a third faster. Calling `mallopt` would switch that adjustment off for the whole
    process, and would override the user's own setting.
    """
    np.empty(16 << 20, np.uint8)

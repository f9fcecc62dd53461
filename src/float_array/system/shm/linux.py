"""Memory mappings and shared memory on Linux."""

import ctypes
import mmap
import os
import select
import socket
import sys
from functools import cache

import numpy as np

PAGE_BYTES = mmap.PAGESIZE
HAS_ABSTRACT_SOCKETS = HAS_EPOLL = sys.platform == "linux"
# Whether a process can open the file descriptors of another by path. See `descriptor_path`.
HAS_PROC = os.path.isdir("/proc/self/fd")
NONBLOCKING = getattr(os, "O_NONBLOCK", 0)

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


def reserve_addresses(size: int) -> mmap.mmap:
    """Reserve read-only address space, which takes no memory until it is read."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)


def map_for_writing(fd: int, size: int) -> mmap.mmap:
    """Map a file so that writes reach it, with all of its pages faulted in beforehand."""
    return mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)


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
    import resource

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


def descriptor_path(fd: int, pid: int | str = "self") -> str:
    """Return a path that opens the file behind a file descriptor of process `pid`."""
    return f"/proc/{pid}/fd/{fd}"


def lock_shared(fd: int) -> None:
    """Take a shared `flock`, and block while another holder has an exclusive one."""
    import fcntl

    fcntl.flock(fd, fcntl.LOCK_SH)


def copy_contents(source: int, target: int, size: int) -> None:
    """Append the first `size` bytes of one open file to another, inside the kernel."""
    done = 0
    while done < size:
        done += os.sendfile(target, source, done, size - done)


def local_socket() -> socket.socket:
    """Create a socket for talking to processes on this machine."""
    return socket.socket(socket.AF_UNIX)


def listen_locally() -> socket.socket:
    """Listen at a random abstract address, which leaves no file to clean up."""
    listener = local_socket()
    listener.bind(b"\0float-array-" + os.urandom(8).hex().encode())
    listener.listen(socket.SOMAXCONN)
    return listener


def send_descriptor(connection: socket.socket, fd: int) -> None:
    """Send a duplicate of a file descriptor over a local socket."""
    socket.send_fds(connection, [b"."], [fd])


def receive_descriptor(connection: socket.socket) -> int | None:
    """Receive a file descriptor from a local socket. Return None if the peer sent none."""
    _, fds, _, _ = socket.recv_fds(connection, 1, 1)
    if not fds:
        return None
    os.set_inheritable(fds[0], False)
    return fds[0]


def nonblocking_pipe() -> tuple[int, int]:
    """Create a pipe whose ends never block, and return the read end and the write end."""
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


class EdgeWatcher:
    """Lets a process wait for the next write to a pipe, without reading from the pipe."""

    def __init__(self, fd: int) -> None:
        self._epoll = select.epoll(1)
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)
        # An event loop can wait until this descriptor is readable, and then call `wait(0)`.
        self.fd = self._epoll.fileno()

    def wait(self, seconds: float) -> None:
        """Block until the pipe is written to or closed, for at most `seconds`."""
        self._epoll.poll(seconds)
